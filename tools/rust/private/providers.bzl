"""What Rust targets tell their dependents and the aspects."""

LibraryInfo = provider(
    doc = "A compiled library that other crates can depend on.",
    fields = {
        "crate_name": "The name that dependents know it by.",
        "files": "A depset of the compiled files of this library and all that it depends on.",
        "rlib": "The library, or a third-party crate's pointer file (see build_crates.sh).",
        "search_dirs": "A depset of the folders that hold `files`.",
    },
)

CrateInfo = provider(
    doc = "How a first-party crate is compiled.",
    fields = {
        "compile_data": "A depset of the files that it includes at compile time.",
        "deps": "The targets that it depends on directly.",
        "edition": "The Rust edition.",
        "features": "The enabled features.",
        "name": "The crate's name.",
        "root": "The file that rustc starts from.",
        "rustc_env": "Compile-time variables. `${pwd}` stands for the execution root.",
        "rustc_flags": "Further flags for rustc.",
        "srcs": "All source files.",
        "type": "One of `rlib`, `cdylib`, `bin` and `test`.",
    },
)
