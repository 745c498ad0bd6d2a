"""The CUDA rules. See docs/building.md."""

load("//third_party:wheels/nvshmem.bzl", "NVSHMEM_VERSIONS")
load("//tools/cuda/private:rules.bzl", _cuda_library = "cuda_library", _cuda_module = "cuda_module")
load("//tools/toolchains:scripts.bzl", "script_test")
load("//tools/toolchains:wheels.bzl", "nvshmem_repository_name")

cuda_library = _cuda_library

def cuda_module(name, src, deps = [], copts = [], nvshmem = None, **kwargs):
    """Compiles one source to <name>.fatbin, which the CUDA driver loads as a module.

    Args:
      name: the target's name.
      src: the .cu file.
      deps: the cuda_library targets whose headers it includes.
      copts: further flags for nvcc.
      nvshmem: the version of NVSHMEM to link the device code with, if any.
      **kwargs: attributes common to all rules.
    """
    if nvshmem and nvshmem not in NVSHMEM_VERSIONS:
        fail("NVSHMEM %s is not pinned; choose among %s" % (nvshmem, ", ".join(NVSHMEM_VERSIONS)))
    _cuda_module(
        name = name,
        src = src,
        copts = copts,
        nvshmem = "@%s//:STAMP" % nvshmem_repository_name(nvshmem) if nvshmem else None,
        deps = deps,
        **kwargs
    )

def cuda_no_spill_test(name, modules, size = "small", **kwargs):
    """A test that fails if a kernel spills registers on sm_90a.

    Args:
      name: the test's name.
      modules: the cuda_module targets to check.
      size: the test's size.
      **kwargs: attributes common to all tests.
    """
    reports = name + "_reports"
    native.filegroup(name = reports, testonly = True, srcs = modules, output_group = "spill_report")
    script_test(
        name = name,
        size = size,
        src = Label("//tools/cuda/private:check_spills.py"),
        args = ["$(rootpaths :%s)" % reports],
        data = [reports],
        **kwargs
    )
