"""The rules that make a release's files. Their bytes depend only on their inputs' contents."""

load("//:version.bzl", "VERSION")
load("//tools/bundle:archive.bzl", "ARCHIVE_ATTRS", "write_archive")
load("//tools/toolchains:actions.bzl", "TOOLCHAIN_ATTRS", "file_attr", "run_with_toolchain")

def _crate_licenses_impl(ctx):
    output = ctx.actions.declare_file("LICENSE-CRATES")
    inputs = [ctx.file._program, ctx.file._crates]
    run_with_toolchain(
        ctx,
        script = ctx.file._exec,
        arguments = ["python"] + [file.path for file in inputs + [output]],
        inputs = depset(inputs),
        outputs = [output],
        mnemonic = "CrateLicenses",
    )
    return [DefaultInfo(files = depset([output]))]

crate_licenses = rule(
    doc = "LICENSE-CRATES, with the licences of all locked crates.",
    implementation = _crate_licenses_impl,
    attrs = TOOLCHAIN_ATTRS | {
        "_crates": file_attr("@crates//:STAMP"),
        "_exec": file_attr("//tools/toolchains:exec.sh"),
        "_program": file_attr("//tools/release:crate_licenses.py"),
    },
)

def _python_wheel_impl(ctx):
    stem = "%s-%s" % (ctx.attr.distribution.replace("-", "_"), VERSION)
    wheel = ctx.actions.declare_file("%s-%s.whl" % (stem, ctx.attr.tag))
    notices = [ctx.file._license] + ctx.files.notices
    files = {"%s.dist-info/licenses/%s" % (stem, file.basename): file for file in notices}
    for module in ctx.files.modules:
        files[module.short_path.partition(module.owner.package + "/")[2]] = module
    for program in ctx.files.programs:
        files["%s.data/scripts/%s" % (stem, program.basename)] = program

    metadata = [
        "Metadata-Version: 2.4",
        "Name: " + ctx.attr.distribution,
        "Version: " + VERSION,
        "Summary: " + ctx.attr.summary,
        "License-Expression: " + ctx.attr.license_expression,
    ] + ["License-File: " + file.basename for file in notices] + [
        "Classifier: Typing :: Typed",
        "Requires-Python: >=3.10",
    ] + ["Requires-Dist: " + requirement for requirement in ctx.attr.requires]
    layout = [
        "Wheel-Version: 1.0",
        "Generator: ferry",
        "Root-Is-Purelib: " + ("true" if ctx.attr.tag.endswith("-none-any") else "false"),
        "Tag: " + ctx.attr.tag,
    ]
    for name, lines in {"METADATA": metadata, "WHEEL": layout}.items():
        file = ctx.actions.declare_file("%s.%s" % (ctx.label.name, name))
        ctx.actions.write(file, "\n".join(lines) + "\n")
        files["%s.dist-info/%s" % (stem, name)] = file

    run_with_toolchain(
        ctx,
        script = ctx.file._pack,
        arguments = [wheel.dirname] + ["%s=%s" % (name, file.path) for name, file in files.items()],
        inputs = depset(files.values()),
        outputs = [wheel],
        mnemonic = "PythonWheel",
        progress_message = "Packing %{label}",
    )
    return [DefaultInfo(files = depset([wheel]))]

python_wheel = rule(
    doc = "A wheel of Ferry's version, under the file name that pip expects.",
    implementation = _python_wheel_impl,
    attrs = TOOLCHAIN_ATTRS | {
        "distribution": attr.string(doc = "The name that pip knows it by.", mandatory = True),
        "license_expression": attr.string(default = "Apache-2.0"),
        "modules": attr.label_list(doc = "Files, placed by their paths in their Bazel package."),
        "notices": attr.label_list(doc = "Licence files besides LICENSE.", allow_files = True),
        "programs": attr.label_list(doc = "Executables to put on PATH."),
        "requires": attr.string_list(doc = "Requirements, as pip writes them."),
        "summary": attr.string(mandatory = True),
        "tag": attr.string(doc = "The Python, ABI and platform that it fits.", mandatory = True),
        "_license": file_attr("//:LICENSE"),
        "_pack": file_attr("//tools/release:pack_wheel.sh"),
    },
)

def _tarball_impl(ctx):
    output = ctx.actions.declare_file(ctx.attr.folder + ".tar.gz")
    write_archive(ctx, output, {file.basename: file for file in ctx.files.srcs})
    return [DefaultInfo(files = depset([output]))]

tarball = rule(
    doc = "<folder>.tar.gz, which unpacks to that folder with `srcs` in it.",
    implementation = _tarball_impl,
    attrs = ARCHIVE_ATTRS | {
        "folder": attr.string(mandatory = True),
        "srcs": attr.label_list(allow_files = True),
    },
)

def _release_impl(ctx):
    folder = ctx.actions.declare_directory(ctx.label.name)
    ctx.actions.run_shell(
        command = 'cp -t "$@" && cd "$1" && sha256sum -- * >SHA256SUMS',
        arguments = [folder.path] + [file.path for file in ctx.files.srcs],
        env = {"LC_ALL": "C", "PATH": "/usr/bin:/bin"},
        inputs = ctx.files.srcs,
        outputs = [folder],
        mnemonic = "Release",
    )
    return [DefaultInfo(files = depset([folder]))]

release = rule(
    doc = "The folder <name>, with `srcs` and their checksums in it and nothing else.",
    implementation = _release_impl,
    attrs = {"srcs": attr.label_list()},
)
