"""Helpers for the repository rules.

A toolchain has tens of thousands of files, too many to link into every sandbox. So each repository
exports one file, STAMP, which holds its pins. An action declares STAMP as an input, and finds the
repository by resolving that symbolic link. Cache keys thus follow the pins and hold no local path.
"""

def execute(ctx, arguments, environment = {}):
    """Runs a command in the repository's folder, and fails with its output if it does.

    Args:
      ctx: the repository context.
      arguments: the command line.
      environment: variables to add to the environment.

    Returns:
      What the command wrote to its standard output.
    """
    result = ctx.execute(arguments, environment = environment, timeout = 3600)
    if result.return_code != 0:
        fail("fetching @%s: %s failed:\n%s%s" % (ctx.name, arguments[0], result.stdout, result.stderr))
    return result.stdout

def toolchain_program(ctx, name):
    """Returns the path of a program in @toolchain, fetching that repository if need be."""
    return ctx.path(Label("@toolchain//:STAMP")).dirname.get_child("env", "bin", name)

def write_stamp(ctx, pins, build_file = ""):
    """Writes STAMP, and a BUILD file of the text `build_file` that also exports it."""
    ctx.file("STAMP", pins, executable = False)
    ctx.file("BUILD.bazel", build_file + 'exports_files(["STAMP"])\n', executable = False)
