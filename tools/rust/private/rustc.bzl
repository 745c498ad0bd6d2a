"""The command line that rustc, Clippy and rustdoc share."""

load("//tools/toolchains:actions.bzl", "TOOLCHAIN_ATTRS", "file_attr")
load("//tools/toolchains:cross.bzl", "CROSS_ATTRS", "cross_rustc_flags", "run_with_cross_toolchain")
load(":providers.bzl", "LibraryInfo")

RUSTC_ATTRS = TOOLCHAIN_ATTRS | CROSS_ATTRS | {"_rustc": file_attr("//tools/rust/private:rustc.sh")}

def crate_arguments(crate):
    """Describes a crate and its dependencies to the compiler.

    Args:
      crate: a CrateInfo.

    Returns:
      Arguments for rustc.sh.
    """
    arguments = [crate.root.path, "--crate-name=" + crate.name, "--edition=" + crate.edition]
    arguments.append("--test" if crate.type == "test" else "--crate-type=" + crate.type)
    arguments += ['--cfg=feature="%s"' % feature for feature in crate.features]
    arguments += ["--set-env=%s=%s" % variable for variable in crate.rustc_env.items()]
    return arguments + dependency_arguments(crate.deps)

def dependency_arguments(deps):
    """Makes libraries available to the compiler.

    Args:
      deps: targets that have a LibraryInfo.

    Returns:
      Arguments for rustc.sh.
    """
    libraries = [dep[LibraryInfo] for dep in deps]
    arguments = []
    for library in libraries:
        flag = "--extern-pointer" if library.rlib.extension == "pointer" else "--extern"
        arguments.append("%s=%s=%s" % (flag, library.crate_name, library.rlib.path))
    search_dirs = depset(transitive = [library.search_dirs for library in libraries])
    return arguments + ["-Ldependency=" + folder for folder in search_dirs.to_list()]

def crate_inputs(crate):
    """Returns a depset of the files that compiling a crate reads."""
    libraries = [dep[LibraryInfo].files for dep in crate.deps]
    return depset(crate.srcs, transitive = [crate.compile_data] + libraries)

def run_on_crate(ctx, program, crate, arguments, **kwargs):
    """Registers an action that runs one of the compiler's front ends on a crate.

    Args:
      ctx: the context of a rule or aspect that has RUSTC_ATTRS.
      program: `rustc`, `clippy-driver` or `rustdoc`.
      crate: a CrateInfo.
      arguments: what to pass besides the description of the crate.
      **kwargs: passed on to `ctx.actions.run`.
    """
    run_with_cross_toolchain(
        ctx,
        script = ctx.file._rustc,
        arguments = [program] + crate_arguments(crate) + cross_rustc_flags(ctx) + arguments,
        inputs = crate_inputs(crate),
        **kwargs
    )
