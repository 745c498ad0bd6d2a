"""The host memory that Ferry takes from torch for its outputs."""

import re
from pathlib import Path

import torch

from ferry_ep._torch import allocator


def flags_at(address):
    smaps = Path("/proc/self/smaps").read_text()
    for start, end, flags in re.findall(r"(?ms)^(\w+)-(\w+) .*?^VmFlags:(.*?)$", smaps):
        if int(start, 16) <= address < int(end, 16):
            return flags.split()
    raise AssertionError(f"{address:#x} is not mapped")


def test_a_large_output_asks_for_huge_pages_and_can_still_be_freed():
    tensor = allocator(torch.device("cpu"))((4097, 4099), (4099, 1), torch.float32)
    has_huge_pages = Path("/sys/kernel/mm/transparent_hugepage").exists()
    for offset in (4096, tensor.nbytes - 4096):
        assert ("hg" in flags_at(tensor.data_ptr() + offset)) == has_huge_pages
    tensor.untyped_storage().resize_(0)
    assert tensor.untyped_storage().nbytes() == 0
