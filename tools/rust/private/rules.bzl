"""The rules that compile a first-party crate: one call of rustc each."""

load("//tools/toolchains:cross.bzl", "to_host")
load(":providers.bzl", "CrateInfo", "LibraryInfo")
load(":rustc.bzl", "RUSTC_ATTRS", "run_on_crate")

_MODE_FLAGS = {
    "dbg": ["-Copt-level=0", "-Cdebuginfo=2"],
    "fastbuild": ["-Copt-level=0"],
    "opt": ["-Copt-level=3", "-Cstrip=symbols"],
}

_ROOT_NAMES = {"bin": ["main.rs"], "test": ["main.rs", "lib.rs"]}

def _crate_root(ctx, crate_type):
    if ctx.file.crate_root:
        return ctx.file.crate_root
    if len(ctx.files.srcs) == 1:
        return ctx.files.srcs[0]
    names = _ROOT_NAMES.get(crate_type, ["lib.rs"]) + [ctx.label.name + ".rs"]
    for name in names:
        matches = [src for src in ctx.files.srcs if src.basename == name]
        if matches:
            return sorted(matches, key = lambda src: len(src.path))[0]
    fail("srcs has none of %s; set crate_root" % ", ".join(names))

def _rustc_env(ctx):
    # Paths become absolute because include! resolves a relative one from the source file.
    targets = depset(ctx.attr.compile_data + ctx.attr.data).to_list()
    env = {}
    for name, value in ctx.attr.rustc_env.items():
        for function in ["$(execpath ", "$(location "]:
            value = value.replace(function, "${pwd}/" + function)
        env[name] = ctx.expand_location(value, targets)
    return env

def _describe_crate(ctx, crate_type):
    name = ctx.attr.crate_name or ctx.label.name.replace("-", "_")
    root = _crate_root(ctx, crate_type)
    folder = "/".join([part for part in [ctx.label.workspace_root, ctx.label.package] if part])
    return CrateInfo(
        compile_data = depset(ctx.files.compile_data),
        deps = ctx.attr.deps,
        edition = ctx.attr.edition,
        features = ctx.attr.crate_features,
        name = name,
        root = root,
        rustc_env = {
            "CARGO_CRATE_NAME": name,
            "CARGO_MANIFEST_DIR": "${pwd}/" + folder,
            "CARGO_PKG_NAME": ctx.label.name,
            "CARGO_PKG_VERSION": ctx.attr.version,
        } | _rustc_env(ctx),
        rustc_flags = ctx.attr.rustc_flags,
        srcs = depset([root] + ctx.files.srcs).to_list(),
        type = crate_type,
    )

def _describe_unit_tests(ctx, tested):
    return CrateInfo(
        compile_data = depset(ctx.files.compile_data, transitive = [tested.compile_data]),
        deps = depset(tested.deps + ctx.attr.deps).to_list(),
        edition = tested.edition,
        features = tested.features + ctx.attr.crate_features,
        name = tested.name,
        root = tested.root,
        rustc_env = tested.rustc_env | _rustc_env(ctx),
        rustc_flags = tested.rustc_flags + ctx.attr.rustc_flags,
        srcs = tested.srcs + ctx.files.srcs,
        type = "test",
    )

def _compile(ctx, crate, file_name):
    output = ctx.actions.declare_file(file_name)

    # The label keeps apart the symbols of two crates with one name, such as a library and its tool.
    arguments = ["-o", output.path, "-Cmetadata=" + str(ctx.label), "-Cembed-bitcode=no"]
    run_on_crate(
        ctx,
        "rustc",
        crate,
        arguments + _MODE_FLAGS[ctx.var["COMPILATION_MODE"]] + crate.rustc_flags,
        outputs = [output],
        mnemonic = "Rustc",
        progress_message = "Compiling Rust %s %%{label}" % crate.type,
    )
    return output

def _runfiles(ctx, others = []):
    targets = ctx.attr.data + ctx.attr.deps + others
    inherited = [target[DefaultInfo].default_runfiles for target in targets]
    return ctx.runfiles(ctx.files.data).merge_all(inherited)

def _run_environment(ctx):
    env = {name: ctx.expand_location(value, ctx.attr.data) for name, value in ctx.attr.env.items()}
    return RunEnvironmentInfo(environment = env)

def _rust_library_impl(ctx):
    crate = _describe_crate(ctx, "rlib")
    rlib = _compile(ctx, crate, "lib%s.rlib" % crate.name)
    libraries = [dep[LibraryInfo] for dep in crate.deps]
    return [
        crate,
        DefaultInfo(files = depset([rlib]), runfiles = _runfiles(ctx)),
        LibraryInfo(
            crate_name = crate.name,
            files = depset([rlib], transitive = [library.files for library in libraries]),
            rlib = rlib,
            search_dirs = depset(
                [rlib.dirname],
                transitive = [library.search_dirs for library in libraries],
            ),
        ),
    ]

def _rust_shared_library_impl(ctx):
    crate = _describe_crate(ctx, "cdylib")
    library = _compile(ctx, crate, "lib%s.so" % crate.name)
    return [crate, DefaultInfo(files = depset([library]), runfiles = _runfiles(ctx))]

def _rust_binary_impl(ctx):
    crate = _describe_crate(ctx, "bin")
    program = _compile(ctx, crate, ctx.label.name)
    return [crate, DefaultInfo(executable = program, runfiles = _runfiles(ctx)), _run_environment(ctx)]

def _rust_test_impl(ctx):
    if ctx.attr.crate:
        crate = _describe_unit_tests(ctx, ctx.attr.crate[CrateInfo])
        runfiles = _runfiles(ctx, [ctx.attr.crate])
    else:
        crate = _describe_crate(ctx, "test")
        runfiles = _runfiles(ctx)
    program = _compile(ctx, crate, ctx.label.name)
    return [crate, DefaultInfo(executable = program, runfiles = runfiles), _run_environment(ctx)]

_ATTRS = RUSTC_ATTRS | {
    "compile_data": attr.label_list(doc = "Files included at compile time.", allow_files = True, cfg = to_host),
    "crate_features": attr.string_list(doc = "Features to enable."),
    "crate_name": attr.string(doc = "By default the target's name, with `_` for `-`."),
    "crate_root": attr.label(
        doc = "By default the only source, or else lib.rs, main.rs or <name>.rs.",
        allow_single_file = [".rs"],
    ),
    "data": attr.label_list(doc = "Files read at run time.", allow_files = True),
    "deps": attr.label_list(doc = "Libraries, ours or from @crates.", providers = [LibraryInfo]),
    "edition": attr.string(default = "2024"),
    "rustc_env": attr.string_dict(doc = "Compile-time variables. $(execpath) is made absolute."),
    "rustc_flags": attr.string_list(doc = "Further flags for rustc and Clippy."),
    "srcs": attr.label_list(allow_files = [".rs"]),
    "version": attr.string(doc = "The value of CARGO_PKG_VERSION.", default = "0.0.0"),
}

_PROGRAM_ATTRS = _ATTRS | {
    "env": attr.string_dict(doc = "Run-time variables, which may use $(rootpath) on `data`."),
}

rust_library = rule(
    doc = "A library for other Rust targets.",
    implementation = _rust_library_impl,
    attrs = _ATTRS,
)

rust_shared_library = rule(
    doc = "A shared object with a C interface, named lib<crate_name>.so.",
    implementation = _rust_shared_library_impl,
    attrs = _ATTRS,
)

rust_binary = rule(
    doc = "A program.",
    implementation = _rust_binary_impl,
    attrs = _PROGRAM_ATTRS,
    executable = True,
)

rust_test = rule(
    doc = "A libtest program, made of `srcs` or of the unit tests of `crate`.",
    implementation = _rust_test_impl,
    attrs = _PROGRAM_ATTRS | {
        "crate": attr.label(doc = "The target whose unit tests to run.", providers = [CrateInfo]),
    },
    test = True,
)
