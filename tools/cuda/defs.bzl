"""The CUDA rules. See docs/building.md."""

load("//third_party:wheels/nvshmem.bzl", "NVSHMEM_VERSIONS")
load("//tools/cuda/private:host.bzl", _host_object = "host_object", _host_shared_library = "host_shared_library")
load(
    "//tools/cuda/private:rules.bzl",
    _cuda_library = "cuda_library",
    _cuda_module = "cuda_module",
    _nvshmem_bindgen = "nvshmem_bindgen",
    _nvshmem_modules = "nvshmem_modules",
)
load("//tools/toolchains:scripts.bzl", "script_test")
load("//tools/toolchains:wheels.bzl", "nvshmem_repository_name")

cuda_library = _cuda_library
cuda_module = _cuda_module
host_object = _host_object
host_shared_library = _host_shared_library

# By version, the oldest first.
NVSHMEM_STAMPS = {
    version: "@%s//:STAMP" % nvshmem_repository_name(version)
    for version in sorted(NVSHMEM_VERSIONS, key = lambda version: [int(part) for part in version.split(".")])
}

def nvshmem_modules(name, srcs, calls, **kwargs):
    """Links kernels into one module for each pinned version of NVSHMEM: <name>_<version>.fatbin.

    Args:
      name: the target's name.
      srcs: the kernels' .cu files, which are compiled once for all versions.
      calls: the one .cu file that includes NVSHMEM's headers. Its PTX must fit every architecture.
      **kwargs: `deps` and `copts` as for cuda_module, and attributes common to all rules.
    """
    _nvshmem_modules(
        name = name,
        srcs = srcs,
        calls = calls,
        nvshmem = NVSHMEM_STAMPS.values(),
        outs = ["%s_%s.fatbin" % (name, version) for version in NVSHMEM_STAMPS],
        **kwargs
    )

def nvshmem_bindgen(name, header, **kwargs):
    """Writes <name>.rs from a C++ header that includes NVSHMEM's.

    It reads the oldest pinned version, whose host ABI the later ones of NVSHMEM 3 keep.

    Args:
      name: the target's name.
      header: the .h file.
      **kwargs: `bindgen_flags` as for rust_bindgen, and attributes common to all rules.
    """
    _nvshmem_bindgen(name = name, header = header, nvshmem = NVSHMEM_STAMPS.values()[0], **kwargs)

def cuda_no_spill_test(name, modules, size = "small", **kwargs):
    """A test that fails if a kernel spills registers on sm_90a.

    Args:
      name: the test's name.
      modules: the cuda_module and nvshmem_modules targets to check.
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
