"""Building for aarch64 on x86-64. Only Rust is compiled again, as kernels and generated sources fit both."""

load(":actions.bzl", "run_with_toolchain")

_CPU = str(Label(":cpu"))

cpu_setting = rule(
    doc = "The processor that Rust is compiled for.",
    implementation = lambda ctx: [],
    build_setting = config.string(),
)

to_host = transition(implementation = lambda settings, attr: {_CPU: "x86_64"}, inputs = [], outputs = [_CPU])
_to_aarch64 = transition(implementation = lambda settings, attr: {_CPU: "aarch64"}, inputs = [], outputs = [_CPU])

def _for_aarch64_impl(ctx):
    runfiles = ctx.runfiles().merge_all([src[DefaultInfo].default_runfiles for src in ctx.attr.srcs])
    return [DefaultInfo(files = depset(ctx.files.srcs), runfiles = runfiles)]

for_aarch64 = rule(
    doc = "A filegroup whose `srcs` are built for aarch64.",
    implementation = _for_aarch64_impl,
    attrs = {"srcs": attr.label_list(cfg = _to_aarch64)},
)

def by_cpu(text):
    """Returns a `select` of `text` with the processor's name in place of its `%s`."""
    return select({Label(":is_aarch64"): text % "aarch64", "//conditions:default": text % "x86_64"})

CROSS_ATTRS = {"_cross": attr.label(doc = "Empty unless the target is for aarch64.", default = ":cross_toolchain")}

def cross_rustc_flags(ctx):
    """Returns the flags that make rustc compile and link for the target's processor."""
    if not ctx.files._cross:
        return []
    return ["--target=aarch64-unknown-linux-gnu", "-Lnative=" + ctx.files._cross[2].dirname]

def run_with_cross_toolchain(ctx, inputs, **kwargs):
    """`run_with_toolchain`, with the compilers for the target's processor.

    Args:
      ctx: the context of a rule or aspect that has TOOLCHAIN_ATTRS and CROSS_ATTRS.
      inputs: a depset of the files that the script reads.
      **kwargs: passed on to `run_with_toolchain`.
    """
    files = ctx.files._cross
    env = {"AARCH64_STAMP": files[0].path, "TOOLCHAIN_ENV": files[1].path} if files else {}
    run_with_toolchain(ctx, inputs = depset(files, transitive = [inputs]), env = env, **kwargs)
