"""The rules that compile C++ for the host. Only the simulator of the kernels needs them."""

load("//tools/toolchains:actions.bzl", "TOOLCHAIN_ATTRS", "file_attr", "repository_include_flags", "run_with_toolchain")
load(":rules.bzl", "HeadersInfo")

_ATTRS = TOOLCHAIN_ATTRS | {"_compile": file_attr("//tools/cuda/private:host_compile.sh")}

def _host_object_impl(ctx):
    src, object = ctx.file.src, ctx.actions.declare_file(ctx.label.name + ".o")
    run_with_toolchain(
        ctx,
        script = ctx.file._compile,
        arguments = ctx.attr.copts + repository_include_flags(ctx) + ["-I.", "-fPIC", "-c", src.path, "-o", object.path],
        inputs = depset([src] + ctx.files.textual_srcs, transitive = [dep[HeadersInfo].files for dep in ctx.attr.deps]),
        outputs = [object],
        mnemonic = "HostCompile",
        progress_message = "Compiling %{label} for the host",
    )
    return [DefaultInfo(files = depset([object]))]

host_object = rule(
    doc = "Compiles one source to <name>.o, for a host_shared_library.",
    implementation = _host_object_impl,
    attrs = _ATTRS | {
        "copts": attr.string_list(),
        "deps": attr.label_list(doc = "The cuda_library targets whose headers it includes.", providers = [HeadersInfo]),
        "src": attr.label(allow_single_file = [".cc"], mandatory = True),
        "textual_srcs": attr.label_list(doc = "Other files that it includes.", allow_files = True),
    },
)

def _host_shared_library_impl(ctx):
    library = ctx.actions.declare_file("lib%s.so" % ctx.label.name)
    run_with_toolchain(
        ctx,
        script = ctx.file._compile,
        # The machine that runs it may have an older C++ library than the toolchain's.
        arguments = ["-shared", "-static-libstdc++", "-static-libgcc", "-o", library.path] +
                    [object.path for object in ctx.files.objects] + ctx.attr.linkopts,
        inputs = depset(ctx.files.objects),
        outputs = [library],
        mnemonic = "HostLink",
        progress_message = "Linking " + library.short_path,
    )
    return [DefaultInfo(files = depset([library]), runfiles = ctx.runfiles([library]))]

host_shared_library = rule(
    doc = "Links host_object targets to lib<name>.so.",
    implementation = _host_shared_library_impl,
    attrs = _ATTRS | {
        "linkopts": attr.string_list(),
        "objects": attr.label_list(allow_files = [".o"]),
    },
)
