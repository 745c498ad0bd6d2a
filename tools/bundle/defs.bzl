"""Packs tests and programs for a machine that has a GPU and no Bazel."""

load("//tools/python:defs.bzl", "PytestInfo")
load("//tools/toolchains:actions.bzl", "file_attr")
load("//tools/toolchains:scripts.bzl", "shell_quote")
load(":archive.bzl", "ARCHIVE_ATTRS", "write_archive")

def _executable(target):
    return target[DefaultInfo].files_to_run.executable

def _run_test_command(test):
    env = test[RunEnvironmentInfo].environment if RunEnvironmentInfo in test else {}
    words = ["//%s:%s" % (test.label.package, test.label.name)]
    words += ["%s=%s" % variable for variable in env.items()]
    if PytestInfo in test:
        function = "run_pytest"
        words = [":".join(test[PytestInfo].imports)] + words + test[PytestInfo].command
    else:
        function = "run_libtest"
        words.append("./" + _executable(test).short_path)
    return "%s %s\n" % (function, " ".join([shell_quote(word) for word in words]))

def _files(target):
    if PytestInfo in target:
        return target[PytestInfo].files.to_list()
    if not _executable(target):
        fail("%s is not a program" % target.label)
    return [_executable(target)] + target[DefaultInfo].default_runfiles.files.to_list()

def _test_bundle_impl(ctx):
    test_list = ctx.actions.declare_file(ctx.label.name + ".tests.sh")
    ctx.actions.write(test_list, "".join([_run_test_command(test) for test in ctx.attr.tests]))

    files = {
        ".bundle/tally.sh": ctx.file._tally,
        ".bundle/tests.sh": test_list,
        "run-tests": ctx.file._run_tests,
    }
    for target in ctx.attr.tests + ctx.attr.binaries:
        for file in _files(target):
            if file.short_path.startswith("../"):
                fail("%s needs %s, which is outside the workspace" % (target.label, file.short_path))
            files[file.short_path] = file

    programs = [_executable(binary) for binary in ctx.attr.binaries]
    links = {"bin/" + program.basename: "../" + program.short_path for program in programs}
    write_archive(ctx, ctx.outputs.archive, files, links)

_test_bundle = rule(
    implementation = _test_bundle_impl,
    attrs = ARCHIVE_ATTRS | {
        "binaries": attr.label_list(),
        "tests": attr.label_list(),
        "_run_tests": file_attr("//tools/bundle:run-tests"),
        "_tally": file_attr("//tools/bundle:tally.sh"),
    },
    outputs = {"archive": "%{name}.tar.gz"},
)

def test_bundle(name, tests, binaries = [], **kwargs):
    """Makes <name>.tar.gz, which unpacks to the folder <name> with the script `run-tests` in it.

    Programs and their data lie at their rootpaths. A test keeps its `env`, but not its `args`.

    Args:
      name: the target's name.
      tests: rust_test and pytest_test targets. Python and its packages are not packed.
      binaries: other programs, each of which also gets a link in the folder `bin`.
      **kwargs: attributes common to all rules.
    """
    _test_bundle(name = name, testonly = True, binaries = binaries, tests = tests, **kwargs)
