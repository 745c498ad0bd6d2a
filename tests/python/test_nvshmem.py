"""The NVSHMEM link in a process with torch, which loads a host library and may start it too."""

import os

import pytest
from torch.distributed import _symmetric_memory as symmetric

import ferry_ep
import ranks
from test_group import check_gradients, layer

ranks.SITES["cuda_apart"] = ranks.Site("cuda", (0, 1))


@pytest.fixture(autouse=True)
def end_job():
    """NVSHMEM lasts as long as its process."""
    yield
    if job := ranks.jobs.pop("cuda_apart", None):
        job.end()


def allocate(site):
    """torch's first tensor starts NVSHMEM. Its rendezvous would need a GPU for each rank."""
    return symmetric.empty(1 << 20, device=site.device).fill_(1 + site.rank)


@pytest.mark.parametrize("first", ["torch", "ferry"])
@ranks.on_ranks("cuda_apart")
def test_torch_and_ferry_share_it_whichever_starts_it(site, first):
    os.environ.update(FERRY_LINK="nvshmem", NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME="lo")
    # Ferry must take the library that torch has loaded.
    os.environ.update(NVSHMEM_HOME="/nowhere")
    symmetric.set_backend("NVSHMEM")
    kept = [allocate(site)] if first == "torch" else []
    group = ferry_ep.Group()
    for _ in range(2):
        check_gradients(site, lambda *inputs: layer(group, *inputs))
        kept.append(allocate(site))
    assert all(tensor.eq(1 + site.rank).all() for tensor in kept)
