"""What a rule needs to run a script with the pinned toolchain."""

TOOLCHAIN_ATTRS = {
    "_toolchain": attr.label(default = "@toolchain//:STAMP", allow_single_file = True),
    "_toolchain_env": attr.label(default = ":env.sh", allow_single_file = True),
}

def file_attr(label):
    """Returns a private attribute that names one file, by an absolute label."""
    return attr.label(default = label, allow_single_file = True)

def repository_include_flags(ctx):
    """Returns the flags that let a header be included by its path in the target's repository.

    The main repository needs none, because its root is the folder in which actions run.
    """
    return ["-I" + ctx.label.workspace_root] if ctx.label.workspace_root else []

def run_with_toolchain(ctx, script, inputs, env = {}, **kwargs):
    """Registers an action whose script starts with `source "$TOOLCHAIN_ENV"`.

    Args:
      ctx: the context of a rule or aspect that has TOOLCHAIN_ATTRS.
      script: the file to run.
      inputs: a depset of the other files that it reads.
      env: variables for the script.
      **kwargs: passed on to `ctx.actions.run`.
    """
    ctx.actions.run(
        executable = script,
        inputs = depset([ctx.file._toolchain, ctx.file._toolchain_env], transitive = [inputs]),
        env = {
            "TOOLCHAIN_ENV": ctx.file._toolchain_env.path,
            "TOOLCHAIN_STAMP": ctx.file._toolchain.path,
        } | env,
        **kwargs
    )
