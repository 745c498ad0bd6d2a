"""Runs a Bash or Python script with the pinned toolchain, as a test or under `bazel run`.

Bazel's own sh_test and py_test resolve toolchains, and would download rule sets to do so.
"""

load(":actions.bzl", "TOOLCHAIN_ATTRS")

# CALLER_PATH is for a script that runs the user's own programs, such as Bazel.
_LAUNCHER = """\
#!/bin/bash
export TOOLCHAIN_STAMP=$PWD/{stamp} TOOLCHAIN_ENV=$PWD/{env} CALLER_PATH=$PATH
source "$TOOLCHAIN_ENV"
{commands}
"""

def shell_quote(word):
    """Returns `word` as one word of a Bash command."""
    return "'" + word.replace("'", "'\\''") + "'"

def toolchain_launcher(ctx, commands, runfiles):
    """Writes an executable that runs commands in its runfiles folder, with the toolchain on PATH.

    Args:
      ctx: the context of a rule that has TOOLCHAIN_ATTRS.
      commands: lines of Bash.
      runfiles: the files that they read.

    Returns:
      The rule's DefaultInfo.
    """
    launcher = ctx.actions.declare_file(ctx.label.name)
    ctx.actions.write(launcher, is_executable = True, content = _LAUNCHER.format(
        commands = "\n".join(commands),
        env = ctx.file._toolchain_env.short_path,
        stamp = ctx.file._toolchain.short_path,
    ))
    toolchain = ctx.runfiles([ctx.file._toolchain, ctx.file._toolchain_env])
    return DefaultInfo(executable = launcher, runfiles = runfiles.merge(toolchain))

def _script_impl(ctx):
    interpreter = "python -B" if ctx.file.src.extension == "py" else "bash"
    runfiles = ctx.runfiles([ctx.file.src] + ctx.files.data)
    runfiles = runfiles.merge_all([data[DefaultInfo].default_runfiles for data in ctx.attr.data])
    command = 'exec %s %s "$@"' % (interpreter, shell_quote(ctx.file.src.short_path))
    return [toolchain_launcher(ctx, [command], runfiles)]

_ATTRS = TOOLCHAIN_ATTRS | {
    "data": attr.label_list(doc = "Files that `args` can name by $(rootpath).", allow_files = True),
    "src": attr.label(doc = "The script.", allow_single_file = [".py", ".sh"], mandatory = True),
}

script_binary = rule(
    doc = "A script for `bazel run`.",
    implementation = _script_impl,
    attrs = _ATTRS,
    executable = True,
)

script_test = rule(
    doc = "A test that passes if its script exits with status 0.",
    implementation = _script_impl,
    attrs = _ATTRS,
    test = True,
)
