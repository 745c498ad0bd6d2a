"""A repository of C headers from conda-forge packages."""

load(":common.bzl", "execute")

def _conda_headers_repository_impl(ctx):
    execute(ctx, [ctx.path(ctx.attr._install), ctx.path(ctx.attr.lock), ctx.path("env")])
    ctx.symlink("env/include", "include")
    ctx.file("BUILD.bazel", 'exports_files(glob(["include/**/*.h"]))\n', executable = False)

conda_headers_repository = repository_rule(
    doc = "Installs the packages of a lock file, and exports each header as `include/<its path>`.",
    implementation = _conda_headers_repository_impl,
    attrs = {
        "lock": attr.label(doc = "Lines of `name version build sha256`.", mandatory = True),
        "_install": attr.label(default = "//tools/conda:install"),
    },
)
