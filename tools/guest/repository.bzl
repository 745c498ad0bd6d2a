"""A repository with a QEMU guest that has Soft-RoCE, or with the reason why there is none."""

load("//tools/toolchains:common.bzl", "write_stamp")

def _guest_repository_impl(ctx):
    fetch, packages, init = [ctx.path(label) for label in [ctx.attr._fetch, ctx.attr.packages, ctx.attr._init]]
    pins = "".join([ctx.read(path) for path in [fetch, packages, init]])
    result = ctx.execute(["bash", fetch, packages, init], timeout = 1200)
    if result.return_code == 0:
        write_stamp(ctx, pins + ctx.read("versions"))
    else:
        ctx.file("unavailable", result.stderr or "status %d" % result.return_code, executable = False)
        write_stamp(ctx, pins + result.stderr)

guest_repository = repository_rule(
    doc = "Downloads Debian packages. If that fails, the file `unavailable` says why.",
    implementation = _guest_repository_impl,
    attrs = {
        "packages": attr.label(doc = "A name on each line.", mandatory = True),
        "_fetch": attr.label(default = "//tools/guest:fetch.sh"),
        "_init": attr.label(default = "//tools/guest:init.sh"),
    },
)
