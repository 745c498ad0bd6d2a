"""Repositories of Python wheels: NVCC and NVSHMEM, and the packages that the tests use."""

load(":common.bzl", "execute", "toolchain_program", "write_stamp")

_INSTALL_STAMP = [
    "install",
    "--quiet",
    "--no-compile",
    "--no-deps",
    "--only-binary=:all:",
    "--require-hashes",
    "--requirement=STAMP",
]

def nvshmem_repository_name(version):
    """Returns the name of the repository that holds one version of NVSHMEM."""
    return "nvshmem_" + version.replace(".", "_")

def _wheel_repository_impl(ctx):
    python = toolchain_program(ctx, "python")
    pins = ctx.read(ctx.attr.lock) if ctx.attr.lock else ctx.attr.requirement
    write_stamp(ctx, pins)
    execute(ctx, [python, "-m", "pip"] + _INSTALL_STAMP + ["--target=."])

wheel_repository = repository_rule(
    doc = "Unpacks wheels, each checked against its hash, without their dependencies.",
    implementation = _wheel_repository_impl,
    attrs = {
        "lock": attr.label(doc = "A pip requirements file with hashes."),
        "requirement": attr.string(doc = "One line of such a file, in place of `lock`."),
    },
)

def _venv_repository_impl(ctx):
    python = toolchain_program(ctx, "python")
    write_stamp(ctx, ctx.read(ctx.attr.lock))
    execute(ctx, [python, "-I", "-m", "venv", "--without-pip", "env"])
    execute(ctx, [python, "-I", "-m", "pip", "--python=env"] + _INSTALL_STAMP)

    # A sandbox cannot save bytecode, so each process would compile torch anew. Importing compiles
    # the modules in use, which are a small part of those installed.
    execute(ctx, ["env/bin/python", "-I", "-c", "import " + ", ".join(ctx.attr.precompile)])

venv_repository = repository_rule(
    doc = "A virtual environment of the toolchain's Python, in the folder `env`.",
    implementation = _venv_repository_impl,
    attrs = {
        "lock": attr.label(doc = "A pip requirements file with hashes.", mandatory = True),
        "precompile": attr.string_list(doc = "Modules to keep bytecode for.", mandatory = True),
    },
)
