"""Groups in a process whose resource limits refuse their memory."""

import subprocess
import sys

# Python ignores SIGXFSZ, but a program that embeds it, or one in Rust, does not.
PROGRAM = """
import re, resource, signal
import ferry_ep, torch.distributed as dist

signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
used = int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
for limit, value in [(resource.RLIMIT_FSIZE, 1 << 20), (resource.RLIMIT_AS, used + (400 << 20))]:
    before = resource.getrlimit(limit)
    resource.setrlimit(limit, (value, before[1]))
    try:
        ferry_ep.Group(device="cpu", staging_bytes=1 << 30).close()
    except ferry_ep.errors.DeviceError as error:
        print(str(error).replace(f" {value} ", " VALUE "))
    resource.setrlimit(limit, before)
ferry_ep.Group(device="cpu").close()
"""


def test_the_limit_is_named_and_the_process_goes_on():
    process = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    files, addresses = process.stdout.splitlines()
    assert "`ulimit -f` limits this process's files to VALUE bytes" in files
    assert "`ulimit -v` limits this process's address space to VALUE bytes" in addresses
