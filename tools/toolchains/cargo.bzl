"""A repository of third-party crates, vendored from a Cargo.lock."""

load(":common.bzl", "execute", "toolchain_program", "write_stamp")

_BUILD_FILE = """\
load("{rules}", "third_party_crates")

third_party_crates(names = {names})

"""

def _cargo_repository_impl(ctx):
    cargo = toolchain_program(ctx, "cargo")
    environment = {"RUSTC": str(toolchain_program(ctx, "rustc"))}
    manifest = ctx.read(ctx.attr.manifest)
    lock = ctx.read(ctx.attr.lock)
    ctx.file("Cargo.toml", manifest, executable = False)
    ctx.file("Cargo.lock", lock, executable = False)
    ctx.file("lib.rs", "", executable = False)

    execute(ctx, [cargo, "vendor", "--quiet", "--locked", "--versioned-dirs"], environment)
    metadata = execute(ctx, [cargo, "metadata", "--no-deps", "--format-version=1"], environment)
    dependencies = json.decode(metadata)["packages"][0]["dependencies"]

    # Comments stay out of the stamp, so that editing one does not rebuild every crate.
    settings = [line for line in manifest.splitlines(True) if not line.startswith("#")]
    write_stamp(ctx, "".join(settings) + lock, _BUILD_FILE.format(
        rules = Label("//tools/rust/private:crates.bzl"),
        names = [dependency["name"] for dependency in dependencies],
    ))

cargo_repository = repository_rule(
    doc = "Vendors the locked crates, and declares a target for each direct dependency.",
    implementation = _cargo_repository_impl,
    attrs = {
        "lock": attr.label(doc = "Cargo.lock.", mandatory = True),
        "manifest": attr.label(doc = "Cargo.toml.", mandatory = True),
    },
)
