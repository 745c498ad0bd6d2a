"""A repository of unpacked Python wheels, which is how NVIDIA publishes NVCC and NVSHMEM."""

load(":common.bzl", "execute", "toolchain_program", "write_stamp")

def nvshmem_repository_name(version):
    """Returns the name of the repository that holds one version of NVSHMEM."""
    return "nvshmem_" + version.replace(".", "_")

def _wheel_repository_impl(ctx):
    python = toolchain_program(ctx, "python")
    pins = ctx.read(ctx.attr.lock) if ctx.attr.lock else ctx.attr.requirement
    write_stamp(ctx, pins)
    execute(ctx, [python, "-m", "pip", "install"] + [
        "--quiet",
        "--no-compile",
        "--no-deps",
        "--only-binary=:all:",
        "--require-hashes",
        "--requirement=STAMP",
        "--target=.",
    ])

wheel_repository = repository_rule(
    doc = "Unpacks wheels, each checked against its hash, without their dependencies.",
    implementation = _wheel_repository_impl,
    attrs = {
        "lock": attr.label(doc = "A pip requirements file with hashes."),
        "requirement": attr.string(doc = "One line of such a file, in place of `lock`."),
    },
)
