"""The rules that turn CUDA sources into fat binaries. They compile device code only."""

load("//tools/toolchains:actions.bzl", "TOOLCHAIN_ATTRS", "file_attr", "repository_include_flags", "run_with_toolchain")

_ARCHS = ["sm_80", "sm_90a", "sm_100a"]

# Its PTX is kept, for the driver to compile on a GPU that no cubin fits.
_PORTABLE_ARCH = "sm_80"

_SPILL_CHECKED_ARCH = "sm_90a"

_HeadersInfo = provider(
    doc = "What a cuda_library lets its dependents include.",
    fields = {"files": "A depset of its headers and those of its dependencies."},
)

def _headers(files, deps):
    return depset(files, transitive = [dep[_HeadersInfo].files for dep in deps])

def _cuda_library_impl(ctx):
    return [
        DefaultInfo(files = depset(ctx.files.hdrs)),
        _HeadersInfo(files = _headers(ctx.files.hdrs, ctx.attr.deps)),
    ]

cuda_library = rule(
    doc = "Headers, which are included by their path from the workspace's root.",
    implementation = _cuda_library_impl,
    attrs = {
        "deps": attr.label_list(providers = [_HeadersInfo]),
        "hdrs": attr.label_list(allow_files = [".cuh", ".h"]),
    },
)

def _selected_archs(ctx):
    archs = ctx.var.get("cuda_archs", ",".join(_ARCHS)).split(",")
    for arch in archs:
        if arch not in _ARCHS:
            fail("--define=cuda_archs names '%s'; choose among %s" % (arch, ", ".join(_ARCHS)))
    return archs

def _compile(ctx, arch):
    ptx, cubin, report = [
        ctx.actions.declare_file("%s.%s.%s" % (ctx.label.name, arch, extension))
        for extension in ["ptx", "cubin", "ptxas"]
    ]
    stamps = {"CUDA_STAMP": ctx.file._cuda}
    if ctx.file.nvshmem:
        stamps["NVSHMEM_STAMP"] = ctx.file.nvshmem
    flags = repository_include_flags(ctx) + ctx.attr.copts
    run_with_toolchain(
        ctx,
        script = ctx.file._compile,
        arguments = [ctx.file.src.path, arch, ptx.path.removesuffix(".ptx")] + flags,
        env = {name: stamp.path for name, stamp in stamps.items()},
        inputs = _headers([ctx.file.src] + stamps.values(), ctx.attr.deps),
        outputs = [ptx, cubin, report],
        mnemonic = "CudaCompile",
        progress_message = "Compiling %{label} for " + arch,
    )
    return struct(ptx = ptx, cubin = cubin, report = report)

def _cuda_module_impl(ctx):
    # Bazel runs only the actions whose outputs are asked for.
    compiled = {arch: _compile(ctx, arch) for arch in _ARCHS}
    archs = _selected_archs(ctx)
    images = [("elf", arch, compiled[arch].cubin) for arch in archs]

    # PTX that calls NVSHMEM cannot be loaded without a link step.
    if _PORTABLE_ARCH in archs and not ctx.file.nvshmem:
        images.append(("ptx", _PORTABLE_ARCH, compiled[_PORTABLE_ARCH].ptx))

    fatbin = ctx.actions.declare_file(ctx.label.name + ".fatbin")
    files = [file for _, _, file in images]
    run_with_toolchain(
        ctx,
        script = ctx.file._fatbinary,
        arguments = ["-64", "--create=" + fatbin.path] + [
            "--image3=kind=%s,sm=%s,file=%s" % (kind, arch.removeprefix("sm_"), file.path)
            for kind, arch, file in images
        ],
        env = {"CUDA_STAMP": ctx.file._cuda.path},
        inputs = depset([ctx.file._cuda] + files),
        outputs = [fatbin],
        mnemonic = "CudaFatbin",
        progress_message = "Packing %{label}",
    )
    return [
        DefaultInfo(files = depset([fatbin])),
        OutputGroupInfo(
            spill_report = depset([compiled[_SPILL_CHECKED_ARCH].report]),
            **{arch: depset([outputs.cubin]) for arch, outputs in compiled.items()}
        ),
    ]

cuda_module = rule(
    implementation = _cuda_module_impl,
    attrs = TOOLCHAIN_ATTRS | {
        "copts": attr.string_list(),
        "deps": attr.label_list(providers = [_HeadersInfo]),
        "nvshmem": attr.label(doc = "The STAMP of a version of NVSHMEM.", allow_single_file = True),
        "src": attr.label(allow_single_file = [".cu"], mandatory = True),
        "_compile": file_attr("//tools/cuda/private:compile.sh"),
        "_cuda": file_attr("@cuda//:STAMP"),
        "_fatbinary": file_attr("//tools/cuda/private:fatbinary.sh"),
    },
)
