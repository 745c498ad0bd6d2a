"""The targets of @crates. One Cargo run builds them all, build scripts and macros included."""

load("//tools/toolchains:actions.bzl", "TOOLCHAIN_ATTRS", "file_attr")
load("//tools/toolchains:cross.bzl", "CROSS_ATTRS", "run_with_cross_toolchain")
load(":providers.bzl", "LibraryInfo")

def _cargo_build_impl(ctx):
    libraries = ctx.actions.declare_directory("libraries")
    report = ctx.actions.declare_directory("report")
    run_with_cross_toolchain(
        ctx,
        script = ctx.file._script,
        arguments = [file.path for file in [ctx.file.stamp, libraries, report] + ctx.outputs.pointers],
        inputs = depset([ctx.file.stamp]),
        outputs = [libraries, report] + ctx.outputs.pointers,
        mnemonic = "CargoBuild",
        progress_message = "Compiling the third-party crates (a few minutes, once)",
    )
    return [
        DefaultInfo(files = depset([libraries])),
        OutputGroupInfo(report = depset([report])),
    ]

_cargo_build = rule(
    implementation = _cargo_build_impl,
    attrs = TOOLCHAIN_ATTRS | CROSS_ATTRS | {
        "pointers": attr.output_list(),
        "stamp": attr.label(allow_single_file = True),
        "_script": file_attr("//tools/rust/private:build_crates.sh"),
    },
)

def _third_party_crate_impl(ctx):
    return [LibraryInfo(
        crate_name = ctx.attr.crate_name,
        files = depset([ctx.file.libraries, ctx.file.pointer]),
        rlib = ctx.file.pointer,
        search_dirs = depset([ctx.file.libraries.path]),
    )]

_third_party_crate = rule(
    implementation = _third_party_crate_impl,
    attrs = {
        "crate_name": attr.string(),
        "libraries": attr.label(allow_single_file = True),
        "pointer": attr.label(allow_single_file = True),
    },
)

# buildifier: disable=unnamed-macro
def third_party_crates(names):
    """Declares the Cargo build and a public target per crate.

    Args:
      names: the direct dependencies in Cargo.toml.
    """
    crate_names = {name: name.replace("-", "_") for name in names}
    _cargo_build(
        name = "cargo_build",
        pointers = [crate_name + ".pointer" for crate_name in crate_names.values()],
        stamp = "STAMP",
        visibility = ["//visibility:public"],
    )
    for name, crate_name in crate_names.items():
        _third_party_crate(
            name = name,
            crate_name = crate_name,
            libraries = ":cargo_build",
            pointer = crate_name + ".pointer",
            visibility = ["//visibility:public"],
        )
