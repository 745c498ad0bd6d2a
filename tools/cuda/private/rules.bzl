"""The rules that turn CUDA sources into fat binaries. They compile device code only."""

load("@has_gpu//:gpus.bzl", "CAPABILITIES")
load("//tools/toolchains:actions.bzl", "TOOLCHAIN_ATTRS", "file_attr", "repository_include_flags", "run_with_toolchain")

# The cubins, by the PTX that they are assembled from. Making PTX is most of the time, and the
# kernels use nothing newer than Hopper's instructions. A cubin also runs on the later GPUs of its
# major version, so sm_100 serves the B300, which is sm_103.
_SHARED_PTX = {"sm_80": ["sm_80"], "sm_90": ["sm_90a", "sm_100", "sm_120"]}

_ARCHS = [arch for archs in _SHARED_PTX.values() for arch in archs]

# Its PTX fits every architecture.
_OLDEST_ARCH = "sm_80"

_SPILL_CHECKED_ARCH = "sm_90a"

HeadersInfo = provider(
    doc = "What a cuda_library lets its dependents include.",
    fields = {"files": "A depset of its headers and those of its dependencies."},
)

def _headers(files, deps):
    return depset(files, transitive = [dep[HeadersInfo].files for dep in deps])

def _cuda_library_impl(ctx):
    return [
        DefaultInfo(files = depset(ctx.files.hdrs)),
        HeadersInfo(files = _headers(ctx.files.hdrs, ctx.attr.deps)),
    ]

cuda_library = rule(
    doc = "Headers, which are included by their path from the workspace's root.",
    implementation = _cuda_library_impl,
    attrs = {
        "deps": attr.label_list(providers = [HeadersInfo]),
        "hdrs": attr.label_list(allow_files = [".cuh", ".h"]),
    },
)

def _native_archs():
    """The cubins for this machine's GPUs. A GPU that has none runs the PTX that comes with sm_90a."""
    if CAPABILITIES == None:
        return _ARCHS
    by_major = {"10": "sm_100", "12": "sm_120", "8": "sm_80"}
    wanted = [by_major.get(capability.split(".")[0], "sm_90a") for capability in CAPABILITIES]
    return [arch for arch in _ARCHS if arch in wanted]

def _selected_archs(ctx):
    if ctx.var.get("cuda_archs") == "native":
        return _native_archs()
    archs = ctx.var.get("cuda_archs", ",".join(_ARCHS)).replace("sm_100a", "sm_100").split(",")
    for arch in archs:
        if arch not in _ARCHS:
            fail("--define=cuda_archs names '%s'; choose among %s" % (arch, ", ".join(_ARCHS)))
    return archs

def _compile(ctx, src, name, ptx_arch, archs, is_linked_later = False, stamps = {}):
    """Makes PTX, and assembles it for those of `archs` whose cubins are asked for."""
    stem = "%s/%s.%s" % (ctx.label.name, name, ptx_arch.replace("sm_", "compute_"))
    ptx = ctx.actions.declare_file(stem + ".ptx")
    stamps = stamps | {"CUDA_STAMP": ctx.file._cuda}
    run_with_toolchain(
        ctx,
        script = ctx.file._compile,
        arguments = [src.path, ptx_arch, ptx.path] + repository_include_flags(ctx) + ctx.attr.copts + (["-rdc=true"] if is_linked_later else []),
        env = {name: stamp.path for name, stamp in stamps.items()},
        inputs = _headers([src] + stamps.values(), ctx.attr.deps),
        outputs = [ptx],
        mnemonic = "CudaCompile",
        progress_message = "Compiling %s of %%{label} for %s" % (src.basename, ptx_arch),
    )
    return {arch: _assemble(ctx, ptx, "%s.%s" % (stem, arch), arch, is_linked_later) for arch in archs}

def _assemble(ctx, ptx, stem, arch, is_linked_later):
    cubin, report = [ctx.actions.declare_file(stem + extension) for extension in [".cubin", ".ptxas"]]
    run_with_toolchain(
        ctx,
        script = ctx.file._assemble,
        arguments = [ptx.path, arch, cubin.path, report.path] + (["--compile-only"] if is_linked_later else []),
        env = {"CUDA_STAMP": ctx.file._cuda.path},
        inputs = depset([ctx.file._cuda, ptx]),
        outputs = [cubin, report],
        mnemonic = "CudaAssemble",
        progress_message = "Assembling " + cubin.short_path,
    )
    return struct(ptx = ptx, cubin = cubin, report = report)

def _pack(ctx, fatbin, images, flags = []):
    if not images:
        # The loader takes an empty file to mean that the build has left these kernels out.
        ctx.actions.write(fatbin, "")
        return
    run_with_toolchain(
        ctx,
        script = ctx.file._fatbinary,
        arguments = ["-64", "--create=" + fatbin.path] + flags + [
            "--image3=kind=%s,sm=%s,file=%s" % (kind, arch.removeprefix("sm_"), file.path)
            for kind, arch, file in images
        ],
        env = {"CUDA_STAMP": ctx.file._cuda.path},
        inputs = depset([ctx.file._cuda] + [file for _, _, file in images]),
        outputs = [fatbin],
        mnemonic = "CudaFatbin",
        progress_message = "Packing " + fatbin.short_path,
    )

def _cuda_module_impl(ctx):
    # Bazel runs only the actions whose outputs are asked for.
    compiled = {}
    for ptx_arch, sharing in _SHARED_PTX.items():
        compiled |= _compile(ctx, ctx.file.src, ctx.label.name, ptx_arch, sharing)
    archs = _selected_archs(ctx)
    images = [("elf", arch, compiled[arch].cubin) for arch in archs]

    # The driver compiles the newest PTX on a GPU that no cubin fits.
    used = [ptx_arch for ptx_arch, sharing in _SHARED_PTX.items() if any([arch in archs for arch in sharing])]
    images += [("ptx", newest, compiled[_SHARED_PTX[newest][0]].ptx) for newest in used[-1:]]

    fatbin = ctx.actions.declare_file(ctx.label.name + ".fatbin")
    _pack(ctx, fatbin, images)
    return [
        DefaultInfo(files = depset([fatbin])),
        OutputGroupInfo(
            spill_report = depset([compiled[_SPILL_CHECKED_ARCH].report]),
            **{arch: depset([outputs.cubin]) for arch, outputs in compiled.items()}
        ),
    ]

_MODULE_ATTRS = TOOLCHAIN_ATTRS | {
    "copts": attr.string_list(),
    "deps": attr.label_list(providers = [HeadersInfo]),
    "_assemble": file_attr("//tools/cuda/private:assemble.sh"),
    "_compile": file_attr("//tools/cuda/private:compile.sh"),
    "_cuda": file_attr("@cuda//:STAMP"),
    "_fatbinary": file_attr("//tools/cuda/private:fatbinary.sh"),
}

cuda_module = rule(
    doc = "Compiles one source to <name>.fatbin, which the CUDA driver loads as a module.",
    implementation = _cuda_module_impl,
    attrs = _MODULE_ATTRS | {"src": attr.label(allow_single_file = [".cu"], mandatory = True)},
)

def _link(ctx, name, arch, objects, nvshmem):
    cubin = ctx.actions.declare_file("%s/%s.%s.cubin" % (ctx.label.name, name, arch))
    run_with_toolchain(
        ctx,
        script = ctx.file._link,
        arguments = [arch, cubin.path] + [object.path for object in objects],
        env = {"CUDA_STAMP": ctx.file._cuda.path, "NVSHMEM_STAMP": nvshmem.path},
        inputs = depset([ctx.file._cuda, nvshmem] + objects),
        outputs = [cubin],
        mnemonic = "CudaLink",
        progress_message = "Linking " + cubin.short_path,
    )
    return cubin

def _nvshmem_modules_impl(ctx):
    choice = ctx.var.get("nvshmem", "on")
    if choice not in ["on", "off"]:
        fail("--define=nvshmem is '%s', but must be on or off" % choice)
    archs = _selected_archs(ctx) if choice == "on" else []
    kernels = {arch: [] for arch in _ARCHS}
    for src in ctx.files.srcs:
        for ptx_arch, sharing in _SHARED_PTX.items():
            name = src.basename.removesuffix(".cu")
            for arch, object in _compile(ctx, src, name, ptx_arch, sharing, is_linked_later = True).items():
                kernels[arch].append(object)

    cubins = {arch: [] for arch in _ARCHS}
    for fatbin, nvshmem in zip(ctx.outputs.outs, ctx.files.nvshmem):
        name = fatbin.basename.removesuffix(".fatbin")
        calls = _compile(ctx, ctx.file.calls, name, _OLDEST_ARCH, _ARCHS, is_linked_later = True, stamps = {"NVSHMEM_STAMP": nvshmem})
        for arch in _ARCHS:
            objects = [object.cubin for object in kernels[arch] + [calls[arch]]]
            cubins[arch].append(_link(ctx, name, arch, objects, nvshmem))

        # There is no PTX, which could not be loaded without a link step.
        _pack(ctx, fatbin, [("elf", arch, cubins[arch][-1]) for arch in archs], ["--compress-all"])
    return [OutputGroupInfo(
        spill_report = depset([object.report for object in kernels[_SPILL_CHECKED_ARCH]]),
        **{arch: depset(files) for arch, files in cubins.items()}
    )]

nvshmem_modules = rule(
    implementation = _nvshmem_modules_impl,
    attrs = _MODULE_ATTRS | {
        "calls": attr.label(allow_single_file = [".cu"], mandatory = True),
        "nvshmem": attr.label_list(doc = "The STAMP of each version.", allow_files = True),
        "outs": attr.output_list(doc = "The fatbin of each."),
        "srcs": attr.label_list(allow_files = [".cu"]),
        "_link": file_attr("//tools/cuda/private:link.sh"),
    },
)

def _nvshmem_bindgen_impl(ctx):
    generator = ctx.executable._generator
    run_with_toolchain(
        ctx,
        script = ctx.file._bindgen,
        arguments = [generator.path, ctx.file.header.path, "--output=" + ctx.outputs.out.path] + ctx.attr.bindgen_flags,
        env = {"CUDA_STAMP": ctx.file._cuda.path, "NVSHMEM_STAMP": ctx.file.nvshmem.path},
        inputs = depset([generator, ctx.file.header, ctx.file._cuda, ctx.file.nvshmem]),
        outputs = [ctx.outputs.out],
        mnemonic = "RustBindgen",
        progress_message = "Generating bindings for " + ctx.file.header.short_path,
    )

nvshmem_bindgen = rule(
    implementation = _nvshmem_bindgen_impl,
    attrs = TOOLCHAIN_ATTRS | {
        "bindgen_flags": attr.string_list(),
        "header": attr.label(allow_single_file = [".h"], mandatory = True),
        "nvshmem": attr.label(doc = "The STAMP of a version.", allow_single_file = True),
        "_bindgen": file_attr("//tools/cuda/private:bindgen.sh"),
        "_cuda": file_attr("@cuda//:STAMP"),
        "_generator": attr.label(default = "//tools/rust/bindgen", cfg = "target", executable = True),
    },
    outputs = {"out": "%{name}.rs"},
)
