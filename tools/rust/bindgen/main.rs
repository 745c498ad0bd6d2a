//! The generator behind `rust_bindgen`: the bindgen library under a subset of bindgen-cli's flags.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bindgen::callbacks::{DeriveInfo, ParseCallbacks, TypeKind};
use bindgen::{Builder, Formatter};
use clap::Parser;

/// Each flag means what it does to bindgen-cli.
#[derive(Parser)]
struct Flags {
    header: String,
    #[arg(long)]
    output: PathBuf,
    #[arg(long)]
    allowlist_file: Vec<String>,
    #[arg(long)]
    allowlist_type: Vec<String>,
    #[arg(long)]
    allowlist_var: Vec<String>,
    #[arg(long)]
    no_prepend_enum_name: bool,
    #[arg(long, value_parser = StructDerives::parse)]
    with_derive_custom_struct: Vec<StructDerives>,
    #[arg(long)]
    with_derive_default: bool,
    #[arg(long)]
    with_derive_partialeq: bool,
    #[arg(last = true)]
    clang_flags: Vec<String>,
}

/// Further derives for one struct, or for all of them.
#[derive(Clone, Debug)]
struct StructDerives {
    name: Option<String>,
    derives: Vec<String>,
}

impl StructDerives {
    fn parse(flag: &str) -> Result<Self> {
        let (pattern, derives) = flag.rsplit_once('=').context("expected PATTERN=DERIVE,...")?;
        let name = (pattern != ".*").then(|| pattern.to_owned());
        ensure!(
            name.iter().flat_map(|name| name.chars()).all(|c| c.is_alphanumeric() || c == '_'),
            "the pattern must be `.*` or the name of a struct"
        );
        Ok(Self { name, derives: derives.split(',').map(str::to_owned).collect() })
    }
}

impl ParseCallbacks for StructDerives {
    fn add_derives(&self, info: &DeriveInfo<'_>) -> Vec<String> {
        let named = self.name.as_ref().is_none_or(|name| name == info.name);
        if named && info.kind == TypeKind::Struct { self.derives.clone() } else { Vec::new() }
    }
}

fn main() -> Result<()> {
    let flags = Flags::parse();
    let mut builder = Builder::default()
        .header(&flags.header)
        .clang_args(&flags.clang_flags)
        .formatter(Formatter::Prettyplease)
        .prepend_enum_name(!flags.no_prepend_enum_name)
        .derive_default(flags.with_derive_default)
        .derive_partialeq(flags.with_derive_partialeq);
    builder = flags.allowlist_file.iter().fold(builder, Builder::allowlist_file);
    builder = flags.allowlist_type.iter().fold(builder, Builder::allowlist_type);
    builder = flags.allowlist_var.iter().fold(builder, Builder::allowlist_var);
    for derives in flags.with_derive_custom_struct {
        builder = builder.parse_callbacks(Box::new(derives));
    }

    let bindings = builder.generate().with_context(|| format!("reading {}", flags.header))?;
    bindings
        .write_to_file(&flags.output)
        .with_context(|| format!("writing {}", flags.output.display()))
}
