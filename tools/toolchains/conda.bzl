"""A repository of conda-forge packages: the Rust, C++ and Python toolchains."""

load(":common.bzl", "execute", "write_stamp")

def _conda_repository_impl(ctx):
    pins = ctx.read(ctx.attr.lock)
    execute(ctx, [ctx.path(ctx.attr._install), ctx.path(ctx.attr.lock), ctx.path("env")])

    # This gcc gives every output an RPATH into the environment, which would tie binaries to the
    # machine that built them. The folder is still needed at link time.
    compilers = ctx.path("env/lib/gcc")
    for target in compilers.readdir() if compilers.exists else []:
        for specs in [version.get_child("specs") for version in target.readdir()]:
            if specs.exists:
                execute(ctx, ["sed", "-i", "s/!static:-rpath /!static:-rpath-link /", specs])

    write_stamp(ctx, pins)

conda_repository = repository_rule(
    doc = "Installs the packages of a lock file in the folder `env`.",
    implementation = _conda_repository_impl,
    attrs = {
        "lock": attr.label(doc = "Lines of `name version build sha256`.", mandatory = True),
        "_install": attr.label(default = "//tools/conda:install"),
    },
)
