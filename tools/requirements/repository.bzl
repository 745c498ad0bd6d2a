"""Repositories that say whether this machine has something that a test needs.

Each has the constraint `:available`. Where the thing is missing, no platform satisfies it, so Bazel
reports a test with `target_compatible_with = ["@name//:available"]` as SKIPPED instead of running it.
"""

_BUILD_FILE = """\
package(default_visibility = ["//visibility:public"])

constraint_setting(name = "availability", default_constraint_value = ":{default}")

constraint_value(name = "available", constraint_setting = ":availability")

constraint_value(name = "missing", constraint_setting = ":availability")
"""

def _write_constraint(ctx, is_available):
    default = "available" if is_available else "missing"
    ctx.file("BUILD.bazel", _BUILD_FILE.format(default = default), executable = False)

def _has_gpu(ctx):
    choice = ctx.os.environ.get("FERRY_TEST_GPU", "")
    if choice not in ["", "required", "none"]:
        fail("FERRY_TEST_GPU is %r, but must be `required`, `none` or empty" % choice)
    if choice:
        return choice == "required"
    if ctx.os.environ.get("CUDA_VISIBLE_DEVICES") in ["", "-1"]:
        return False

    # A container may lack nvidia-smi, and the device files may not exist before its first run.
    probe = "compgen -G '/dev/nvidia[0-9]*' || nvidia-smi --list-gpus | grep '^GPU '"
    return ctx.execute(["bash", "-c", probe]).return_code == 0

def _capabilities(ctx):
    """The compute capabilities of this machine's GPUs, such as "9.0", or None if they are not known."""
    listing = ctx.execute(["bash", "-c", "nvidia-smi --query-gpu=compute_cap --format=csv,noheader"])
    return sorted(depset(listing.stdout.strip().splitlines()).to_list()) if listing.return_code == 0 else None

def _gpu_requirement_impl(ctx):
    has_gpu = _has_gpu(ctx)
    _write_constraint(ctx, has_gpu)
    ctx.file("gpus.bzl", "CAPABILITIES = %r\n" % (_capabilities(ctx) if has_gpu else []), executable = False)

gpu_requirement = repository_rule(
    doc = """Looks for an NVIDIA GPU, each time that Bazel's server starts.

    `gpus.bzl` has the CAPABILITIES of those that it finds.

    FERRY_TEST_GPU overrides what it finds: `required` runs the GPU tests, and `none` leaves them out.
    """,
    implementation = _gpu_requirement_impl,
    environ = [
        "CUDA_VISIBLE_DEVICES",
        "FERRY_TEST_GPU",
    ],
    local = True,
)

def _guest_requirement_impl(ctx):
    # Reading the stamp makes Bazel ask again whenever the guest is fetched anew.
    ctx.read(ctx.attr.stamp)
    reason = ctx.path(ctx.attr.stamp).dirname.get_child("unavailable")
    if reason.exists:
        # buildifier: disable=print
        print("The RoCE test is left out, as its guest cannot be downloaded:\n" + ctx.read(reason))
    _write_constraint(ctx, not reason.exists)

guest_requirement = repository_rule(
    doc = "Says whether the packages of a `guest_repository` could be downloaded.",
    implementation = _guest_requirement_impl,
    attrs = {"stamp": attr.label(doc = "That repository's STAMP.", mandatory = True)},
)

# All of this happens in namespaces that end with the command.
_NAMESPACE_PROBE = """\
PATH=/usr/sbin:/usr/bin:/sbin:/bin
unshare --map-root-user --net sh -ec '
  nsenter --version
  ip link add name switch type bridge
  ip link add name port master switch type veth
  ip address add 2001:db8::1/64 dev port nodad
  tc qdisc add dev port root tbf rate 40mbit burst 4k limit 12k'
"""

def _namespace_requirement_impl(ctx):
    probe = ctx.execute(["bash", "-c", _NAMESPACE_PROBE])
    if probe.return_code != 0:
        # buildifier: disable=print
        print("//tests:hosts is left out, as its network namespaces cannot be made:\n" + probe.stderr)
    _write_constraint(ctx, probe.return_code == 0)

namespace_requirement = repository_rule(
    doc = "Says whether this user can make network namespaces on a bridge, with util-linux and iproute2.",
    implementation = _namespace_requirement_impl,
    local = True,
)
