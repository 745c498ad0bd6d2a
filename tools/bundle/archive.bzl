"""What a rule needs to write a reproducible .tar.gz."""

load("//tools/toolchains:actions.bzl", "TOOLCHAIN_ATTRS", "file_attr", "run_with_toolchain")

ARCHIVE_ATTRS = TOOLCHAIN_ATTRS | {
    "_archive": file_attr("//tools/bundle:archive.py"),
    "_exec": file_attr("//tools/toolchains:exec.sh"),
}

def write_archive(ctx, output, files, links = {}):
    """Registers an action that packs files in a folder named as the archive is.

    Args:
      ctx: the context of a rule that has ARCHIVE_ATTRS.
      output: the .tar.gz.
      files: a dict from a path in that folder to the file to put there.
      links: a dict from a path in that folder to the target of a symbolic link.
    """
    manifest = ctx.actions.declare_file(ctx.label.name + ".manifest.json")
    ctx.actions.write(manifest, json.encode({
        "files": {name: file.path for name, file in files.items()},
        "links": links,
        "root": output.basename.removesuffix(".tar.gz"),
    }))
    run_with_toolchain(
        ctx,
        script = ctx.file._exec,
        arguments = ["python", ctx.file._archive.path, manifest.path, output.path],
        inputs = depset([ctx.file._archive, manifest] + files.values()),
        outputs = [output],
        mnemonic = "Archive",
        progress_message = "Packing %{label}",
    )
