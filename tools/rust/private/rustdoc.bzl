"""A crate's documentation, and the examples in it as a test."""

load("//tools/toolchains:scripts.bzl", "shell_quote", "toolchain_launcher")
load(":providers.bzl", "CrateInfo", "LibraryInfo")
load(":rustc.bzl", "RUSTC_ATTRS", "crate_arguments", "crate_inputs", "dependency_arguments", "run_on_crate")

def _rust_doc_impl(ctx):
    folder = ctx.actions.declare_directory(ctx.label.name + ".rustdoc")
    run_on_crate(
        ctx,
        "rustdoc",
        ctx.attr.crate[CrateInfo],
        ["--out-dir=" + folder.path, "-Dwarnings"] + ctx.attr.rustdoc_flags,
        outputs = [folder],
        mnemonic = "Rustdoc",
        progress_message = "Documenting %{label}",
    )
    return [DefaultInfo(files = depset([folder]))]

rust_doc = rule(
    doc = "HTML documentation in the folder <name>.rustdoc. A broken link is an error.",
    implementation = _rust_doc_impl,
    attrs = RUSTC_ATTRS | {
        "crate": attr.label(mandatory = True, providers = [CrateInfo]),
        "rustdoc_flags": attr.string_list(),
    },
)

def _rust_doc_test_impl(ctx):
    crate = ctx.attr.crate[CrateInfo]
    deps = [ctx.attr.crate] + [dep for dep in ctx.attr.deps if dep not in crate.deps]
    inputs = depset(
        [ctx.file._rustc],
        transitive = [crate_inputs(crate)] + [dep[LibraryInfo].files for dep in deps],
    )

    # rustdoc compiles the examples while the test runs. Laying the runfiles out as they were at
    # build time lets it use the crate's command line and variables unchanged.
    commands = ['runfiles=$PWD; cd "$(mktemp -d -p "$TEST_TMPDIR")"']
    for file in inputs.to_list():
        commands.append('mkdir -p {folder}; ln -s "$runfiles"/{runfile} {path}'.format(
            folder = shell_quote(file.dirname or "."),
            path = shell_quote(file.path),
            runfile = shell_quote(file.short_path),
        ))
    command = [ctx.file._rustc.path, "rustdoc", "--test"]
    command += crate_arguments(crate) + dependency_arguments(deps)
    commands.append("exec " + " ".join([shell_quote(word) for word in command]) + ' "${@/#/--test-args=}"')
    return [toolchain_launcher(ctx, commands, ctx.runfiles(transitive_files = inputs))]

rust_doc_test = rule(
    doc = "Compiles and runs the examples in a library's documentation.",
    implementation = _rust_doc_test_impl,
    attrs = RUSTC_ATTRS | {
        "crate": attr.label(mandatory = True, providers = [CrateInfo, LibraryInfo]),
        "deps": attr.label_list(doc = "Libraries that only the examples use.", providers = [LibraryInfo]),
    },
    test = True,
)
