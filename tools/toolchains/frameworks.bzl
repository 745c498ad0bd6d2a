"""Repositories of the frameworks whose own code the tests run on Ferry."""

load(":common.bzl", "execute", "toolchain_program", "write_stamp")

def _framework_repository_impl(ctx):
    python = toolchain_program(ctx, "python")
    write_stamp(ctx, ctx.read(ctx.attr.lock))

    # pip also writes bytecode, which a test could not save from its sandbox.
    execute(ctx, [
        python,
        "-I",
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--only-binary=:all:",
        "--python-version=" + ctx.attr.python_version,
        "--require-hashes",
        "--requirement=STAMP",
        "--target=site",
    ])

framework_repository = repository_rule(
    doc = """Unpacks a framework into the folder `site`, with what it imports beyond @venv.

    Its declared dependencies are left out, since each framework asks for a torch of its own.
    """,
    implementation = _framework_repository_impl,
    attrs = {
        "lock": attr.label(doc = "A pip requirements file with hashes.", mandatory = True),
        "python_version": attr.string(doc = "The Python to pick wheels for, if not the toolchain's."),
    },
)
