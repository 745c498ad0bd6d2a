"""Runs Python with the pinned packages of @venv, as a pytest suite or by hand."""

load("//tools/toolchains:actions.bzl", "TOOLCHAIN_ATTRS", "file_attr")
load("//tools/toolchains:scripts.bzl", "shell_quote")

PytestInfo = provider(
    doc = "How to run a suite with another machine's Python.",
    fields = {
        "command": "The command line, to be run in the workspace's root.",
        "files": "A depset of the workspace's files that it reads.",
        "imports": "The folders for PYTHONPATH, from the workspace's root.",
    },
)

# The toolchain stays in the environment because torch.compile needs a C++ compiler.
_SCRIPT = """\
#!/bin/bash
root=${{TEST_SRCDIR:-$(readlink -f "$0").runfiles}}/{workspace}
caller_path=$PATH
TOOLCHAIN_STAMP=$root/{toolchain}
source "$root/{env}"
export PATH=$(repository_of "$root/{venv}")/env/bin:$TOOLCHAIN/bin:$caller_path
export PYTHONPATH={imports}${{PYTHONPATH:+:$PYTHONPATH}}
cd "${{BUILD_WORKING_DIRECTORY:-.}}"
exec {command} "$@"
"""

def _start_script(ctx, name, command, files):
    script = ctx.actions.declare_file(name)
    imports = ["$root/" + shell_quote(folder) for folder in ctx.attr.imports]
    imports += ['$(repository_of "$root/%s")/site' % stamp.short_path for stamp in ctx.files.packages]
    ctx.actions.write(script, is_executable = True, content = _SCRIPT.format(
        command = " ".join([shell_quote(word) for word in command]),
        env = ctx.file._toolchain_env.short_path,
        imports = ":".join(imports),
        toolchain = ctx.file._toolchain.short_path,
        venv = ctx.file.venv.short_path,
        workspace = ctx.workspace_name,
    ))
    pins = [ctx.file._toolchain, ctx.file._toolchain_env, ctx.file.venv] + ctx.files.packages
    return DefaultInfo(executable = script, runfiles = ctx.runfiles(files + pins))

def _python_interpreter_impl(ctx):
    return [_start_script(ctx, ctx.label.name, ["python"], ctx.files.data)]

def _pytest_test_impl(ctx):
    command = ["bash", ctx.file._run_pytest.short_path, ctx.attr.folder]
    if ctx.attr.marker:
        command = ["env", "PYTEST_ADDOPTS=-m " + shell_quote(ctx.attr.marker)] + command
    files = ctx.files.data + [ctx.file._run_pytest, ctx.file._settings]
    env = {name: ctx.expand_location(value, ctx.attr.data) for name, value in ctx.attr.env.items()}
    return [
        # Without a suffix, the script would hide a folder that is named as the test is.
        _start_script(ctx, ctx.label.name + ".sh", command, files),
        PytestInfo(command = command, files = depset(files), imports = ctx.attr.imports),
        RunEnvironmentInfo(environment = env),
    ]

_ATTRS = TOOLCHAIN_ATTRS | {
    "data": attr.label_list(doc = "Modules, and the files that they read.", allow_files = True),
    "imports": attr.string_list(doc = "Folders for PYTHONPATH, from the workspace's root."),
    "packages": attr.label_list(
        doc = "The STAMP of each `framework_repository` to put on PYTHONPATH.",
        allow_files = True,
    ),
    "venv": attr.label(
        doc = "The STAMP of the `venv_repository` whose Python runs.",
        allow_single_file = True,
        default = "@venv//:STAMP",
    ),
}

python_interpreter = rule(
    doc = "A `python` command that stays in the caller's folder.",
    implementation = _python_interpreter_impl,
    attrs = _ATTRS,
    executable = True,
)

pytest_test = rule(
    doc = "Runs pytest on the part of `data` that lies in one folder.",
    implementation = _pytest_test_impl,
    attrs = _ATTRS | {
        "env": attr.string_dict(doc = "Run-time variables, which may use $(rootpath) on `data`."),
        "folder": attr.string(doc = "Its path from the workspace's root.", mandatory = True),
        "marker": attr.string(doc = "Runs the cases that pytest's `-m` selects with it."),
        "_run_pytest": file_attr("//tools/python:run_pytest.sh"),
        "_settings": file_attr("//:pyproject.toml"),
    },
    test = True,
)
