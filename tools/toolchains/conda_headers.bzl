"""A repository of C headers from conda-forge packages."""

load(":common.bzl", "execute")

_BUILD_FILE = """\
HEADERS = glob(["include/**/*.h"])

exports_files(HEADERS)

filegroup(name = "headers", srcs = HEADERS, visibility = ["//visibility:public"])
"""

def _conda_headers_repository_impl(ctx):
    execute(ctx, [ctx.path(ctx.attr._install), ctx.path(ctx.attr.lock), ctx.path("env")])
    ctx.symlink("env/include", "include")
    ctx.file("BUILD.bazel", _BUILD_FILE, executable = False)

conda_headers_repository = repository_rule(
    doc = "Installs the packages of a lock file, and exports each header as `include/<its path>`, and all as `headers`.",
    implementation = _conda_headers_repository_impl,
    attrs = {
        "lock": attr.label(doc = "Lines of `name version build sha256`.", mandatory = True),
        "_install": attr.label(default = "//tools/conda:install"),
    },
)
