"""Targets for the test cases that need a GPU."""

load("//tools/python:defs.bzl", "pytest_test")
load("//tools/toolchains:scripts.bzl", "shell_quote")

# Two tests that shared a GPU would run out of its memory, and upset each other's timing.
_NEEDS_GPU = {
    "size": "enormous",
    "tags": [
        "exclusive",
        "gpu",
    ],
    "target_compatible_with": ["@has_gpu//:available"],
}

def _ignored_cases_test_impl(ctx):
    suite = ctx.attr.suite[DefaultInfo]
    lines = ["#!/bin/bash"]
    for stamp in ctx.files.nvshmem:
        folder = '$(dirname "$(readlink -f %s)")' % shell_quote(stamp.short_path)
        lines.append('export NVSHMEM_HOME="%s/nvidia/nvshmem"' % folder)
    lines.append('exec %s --ignored "$@"\n' % shell_quote(suite.files_to_run.executable.short_path))
    script = ctx.actions.declare_file(ctx.label.name)
    ctx.actions.write(script, "\n".join(lines), is_executable = True)
    runfiles = ctx.runfiles(ctx.files.nvshmem).merge(suite.default_runfiles)
    return [DefaultInfo(executable = script, runfiles = runfiles), ctx.attr.suite[RunEnvironmentInfo]]

_ignored_cases_test = rule(
    implementation = _ignored_cases_test_impl,
    attrs = {
        "nvshmem": attr.label(allow_single_file = True),
        "suite": attr.label(mandatory = True, providers = [RunEnvironmentInfo]),
    },
    test = True,
)

def gpu_rust_test(name, suite, nvshmem = None, **kwargs):
    """Runs the cases of a `rust_test` that are marked `#[ignore]`, without compiling it again.

    Bazel leaves the target out on a machine without a GPU.

    Args:
      name: the target's name.
      suite: the `rust_test`. Its `data` and `env` apply, but not its `args`.
      nvshmem: the STAMP of the version of NVSHMEM that NVSHMEM_HOME is to name, if any.
      **kwargs: attributes common to all tests.
    """
    _ignored_cases_test(name = name, nvshmem = nvshmem, suite = suite, **(_NEEDS_GPU | kwargs))

def cpu_and_gpu_pytest_tests(name, tags = [], **kwargs):
    """Makes two `pytest_test` targets of one folder.

    <name>_gpu has the cases that are marked `gpu`, and Bazel leaves it out on a machine without a
    GPU. <name> has the others.

    Args:
      name: the name of the target that needs no GPU.
      tags: tags for both targets.
      **kwargs: the attributes of `pytest_test`.
    """
    pytest_test(name = name, tags = tags, **kwargs)
    needs_gpu = _NEEDS_GPU | {"tags": _NEEDS_GPU["tags"] + tags}
    pytest_test(name = name + "_gpu", marker = "gpu", **(kwargs | needs_gpu))
