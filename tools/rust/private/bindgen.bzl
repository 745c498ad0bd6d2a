"""Rust declarations generated from a C header."""

load("//tools/toolchains:actions.bzl", "TOOLCHAIN_ATTRS", "file_attr", "repository_include_flags", "run_with_toolchain")

def _rust_bindgen_impl(ctx):
    generator = ctx.executable._generator
    header = ctx.file.header
    arguments = [generator.path, header.path, "--output=" + ctx.outputs.out.path]
    clang_flags = repository_include_flags(ctx) + ["-I."] + ctx.attr.clang_flags
    run_with_toolchain(
        ctx,
        script = ctx.file._exec,
        arguments = arguments + ctx.attr.bindgen_flags + ["--"] + clang_flags,
        inputs = depset([generator, header] + ctx.files.cc_lib),
        outputs = [ctx.outputs.out],
        mnemonic = "RustBindgen",
        progress_message = "Generating bindings for " + header.short_path,
    )

rust_bindgen = rule(
    doc = "Writes <name>.rs from a header.",
    implementation = _rust_bindgen_impl,
    attrs = TOOLCHAIN_ATTRS | {
        "bindgen_flags": attr.string_list(doc = "Those of bindgen's flags that the generator has."),
        "cc_lib": attr.label(doc = "The headers that `header` includes.", allow_files = [".h"]),
        "clang_flags": attr.string_list(),
        "header": attr.label(allow_single_file = [".h"], mandatory = True),
        "_exec": file_attr("//tools/toolchains:exec.sh"),
        # Bindings are made in the host's configuration, and a second one would build every crate again.
        "_generator": attr.label(default = "//tools/rust/bindgen", cfg = "target", executable = True),
    },
    outputs = {"out": "%{name}.rs"},
)
