"""Describes each first-party crate for generate.py."""

load("//tools/rust/private:providers.bzl", "CrateInfo", "LibraryInfo")

def _crate_description_impl(target, ctx):
    if CrateInfo not in target:
        return []
    crate = target[CrateInfo]
    description = ctx.actions.declare_file(ctx.label.name + ".crate.json")
    ctx.actions.write(description, json.encode({
        # A third-party crate has no label here, and is looked up by its name.
        "deps": {
            dep[LibraryInfo].crate_name: str(dep.label) if CrateInfo in dep else None
            for dep in crate.deps
        },
        "edition": crate.edition,
        "env": crate.rustc_env,
        "features": crate.features,
        "generated": not crate.root.is_source,
        "label": str(target.label),
        "name": crate.name,
        "root": crate.root.path,
        "test": crate.type == "test",
    }))

    # An editor follows include!, so generated Rust must exist. Kernels need not.
    sources = [file for file in crate.srcs + crate.compile_data.to_list() if file.extension == "rs"]
    tested = getattr(ctx.rule.attr, "crate", None)
    visited = ctx.rule.attr.deps + ([tested] if tested else [])
    inherited = [dep[OutputGroupInfo].crate_descriptions for dep in visited if CrateInfo in dep]
    return [OutputGroupInfo(crate_descriptions = depset([description] + sources, transitive = inherited))]

crate_description = aspect(
    implementation = _crate_description_impl,
    attr_aspects = ["crate", "deps"],
)
