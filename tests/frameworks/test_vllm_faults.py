"""vLLM's --enable-fault-tolerance and --all2all-timeout-seconds, when a rank stalls or dies."""

from vllm_layers import Layer  # isort: skip

import contextlib
import os
import signal
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ferry_ep import errors
from ranks import PAIRS, on_ranks

TIMEOUT = 5


def tolerant_layer(site):
    """A layer that has served one step, on a buffer with a short timeout."""
    with mock.patch.dict(os.environ, FERRY_TIMEOUT=str(TIMEOUT)):
        dist.barrier()
        layer = Layer(site, "low_latency", fault_tolerance=True)
    serve(layer)
    dist.barrier()
    return layer


def serve(layer, lost_rank=None):
    """A step that succeeds. The experts of a lost rank add nothing to its output."""
    batch = layer.experts.batch(0)
    output = layer(*batch)
    assert not layer.manager.query_fault()
    if lost_rank is not None:
        is_lost = batch.ids // layer.experts.count == lost_rank
        batch = batch._replace(ids=batch.ids.masked_fill(is_lost, -1))
    layer.check(output, batch)


def notice_the_loss_of(layer, rank):
    """vLLM takes an error in the step, or a changed mask after it, for a fault."""
    with contextlib.suppress(errors.FerryError):
        for seed in range(3):
            layer(*layer.experts.batch(seed))
    assert layer.manager.query_fault()
    mask = layer.manager.query_active_mask().tolist()
    assert mask == [int(other == rank) for other in range(layer.site.ranks)]


@on_ranks(*PAIRS, "cpu_nodes")
def test_a_retry_readmits_a_rank_that_stalled(site):
    with tolerant_layer(site) as layer:
        last = site.ranks - 1
        if site.rank != last:
            notice_the_loss_of(layer, last)
        dist.barrier()
        layer.manager.clean_buffers()
        serve(layer)


@on_ranks(*PAIRS, "cpu_nodes")
@pytest.mark.usefixtures("last_case_of_its_ranks")
def test_scaling_down_goes_on_without_a_rank_that_died(site):
    layer, last = tolerant_layer(site), site.ranks - 1
    if site.rank == last:
        # The rank keeps its buffer, and has a moment to report that its part has passed.
        threading.Timer(0.5, lambda: (layer, os.kill(os.getpid(), signal.SIGKILL))).start()
        return
    notice_the_loss_of(layer, last)
    layer.manager.clean_buffers()
    layer.manager.update_mask(last, masked=True)
    serve(layer, lost_rank=last)


@on_ranks(*PAIRS)
@pytest.mark.usefixtures("last_case_of_its_ranks")
def test_the_timeout_of_v2_is_the_one_that_the_flag_gives(site):
    layer = Layer(site, "v2", timeout=TIMEOUT)
    batch = layer.experts.batch(0)
    dist.barrier()
    layer.check(layer(*batch), batch)
    if site.rank == 0:
        start = time.monotonic()
        with pytest.raises(errors.PeerTimeoutError, match="rank 1"):
            # On a GPU, the call after the one that failed raises the error.
            for _ in range(2):
                layer(*batch)
                torch.accelerator.synchronize()
        assert TIMEOUT - 1 < time.monotonic() - start < 4 * TIMEOUT
    dist.barrier()
