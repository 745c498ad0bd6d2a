"""Clippy, as an aspect over the targets that are built anyway."""

load(":providers.bzl", "CrateInfo")
load(":rustc.bzl", "RUSTC_ATTRS", "run_on_crate")

def _rust_clippy_aspect_impl(target, ctx):
    if CrateInfo not in target or "no_clippy" in ctx.rule.attr.tags:
        return []
    crate = target[CrateInfo]
    metadata = ctx.actions.declare_file(ctx.label.name + ".clippy.rmeta")
    arguments = ["--emit=metadata=" + metadata.path, "-Cmetadata=" + str(ctx.label), "-Dwarnings"]
    run_on_crate(
        ctx,
        "clippy-driver",
        crate,
        arguments + crate.rustc_flags,
        outputs = [metadata],
        mnemonic = "Clippy",
        progress_message = "Linting %{label}",
    )
    return [OutputGroupInfo(clippy_checks = depset([metadata]))]

rust_clippy_aspect = aspect(
    doc = "Fails on any warning of Clippy or rustc. The tag `no_clippy` exempts a target.",
    implementation = _rust_clippy_aspect_impl,
    attrs = RUSTC_ATTRS,
)
