"""Carrying on without a rank, through both APIs."""

import os
import signal
import time
import warnings

import pytest
import torch
import torch.distributed as dist

import ferry_ep
from ferry_ep import errors
from oracle import Routing, assert_same, pick
from ranks import EVERYWHERE, context, on_ranks
from test_errors import round_trip
from test_low_latency import EXPERTS, Step, new_buffer
from test_normal import layout_of


def query(site, buffer):
    mask = site.put(torch.full((site.ranks,), 7, dtype=torch.int32))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        buffer.low_latency_query_mask_buffer(mask)
    return mask.tolist(), "".join(str(warning.message) for warning in caught)


def recover_as_vllm_does(buffer):
    buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        buffer.low_latency_clean_mask_buffer()


def runner(site, buffer, step):
    """On a GPU, one graph serves before and after a loss."""

    def run():
        step.dispatch(buffer)
        step.combine(buffer)

    run()
    if site.device == "cpu":
        return run
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def check(step, run, seed, masked=()):
    step.fill(seed, masked)
    run()
    step.check()


def interrupted(run):
    try:
        run()
    except errors.PeerError as error:
        return error.peer


@on_ranks(*EVERYWHERE)
def test_a_lost_rank_shows_in_the_mask_and_stays_masked(site):
    buffer, step = new_buffer(site, enable_shrink=True, explicitly_destroy=True), Step(site)
    run = runner(site, buffer, step)
    if site.rank == 2:
        return buffer.destroy()
    assert interrupted(run) == (2 if site.device == "cpu" else None)
    if site.device == "cuda":
        torch.cuda.synchronize()
    mask, warning = query(site, buffer)
    assert mask == [0, 0, 1, 0] and "needs rank 2 on" in warning
    check(step, run, 1, [2])

    recover_as_vllm_does(buffer)
    buffer.low_latency_update_mask_buffer(2, True)
    assert query(site, buffer) == ([0, 0, 1, 0], "")
    check(step, run, 2, [2])
    rows = buffer.dispatch(step.x, **layout_of(buffer, step.ids, EXPERTS))[0]
    assert_same(rows, pick(step.inputs, step.routing.held()))


@on_ranks(*EVERYWHERE)
def test_a_living_rank_is_masked_by_hand_and_taken_back(site):
    buffer, step = new_buffer(site, enable_shrink=True), Step(site)
    run = runner(site, buffer, step)
    dist.barrier()
    ways = [recover_as_vllm_does, lambda buffer: buffer.low_latency_update_mask_buffer(0)]
    for seed, unmask in enumerate(ways):
        buffer.low_latency_update_mask_buffer(0, True)
        assert query(site, buffer)[0] == [1, 0, 0, 0]
        if site.rank == 0:
            with pytest.raises(errors.MaskedError, match="rank 0 has been masked"):
                Step(site).dispatch(buffer)
        else:
            check(step, run, seed, [0])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            unmask(buffer)
        assert query(site, buffer) == ([0] * 4, "")
        check(step, run, seed + 2)
        dist.barrier()


@on_ranks(*EVERYWHERE)
def test_a_group_repeats_its_step_without_the_lost_rank(site):
    with pytest.raises(errors.ArgumentError, match="needs masking, which is off"):
        ferry_ep.Group(needs_majority=True)
    group, routing = ferry_ep.Group(masking=True, needs_majority=True), Routing(site)
    if site.rank == 1:
        return group.close()
    x, (ids, weights) = routing.data("x", 8), routing.own()

    def layer():
        arrived = group.dispatch(site.put(x[site.rank]), ids, weights, 16, per_expert=False)
        output = group.combine(torch.ones_like(arrived.rows), arrived.plan)
        group.synchronize()
        return arrived.rows, output

    with pytest.raises(errors.PeerError, match="needs rank 1") as raised:
        layer()
    with pytest.raises(errors.PeerError):
        group.check()
    assert (raised.value.peer, group.masked) == (1, [])
    assert (group.recover(7 - site.rank), group.masked) == (4, [1])
    routing.mask([1])
    rows, output = layer()
    assert_same(rows, pick(x, routing.held()))
    expert_ranks = [
        {routing.rank_of[id] for id in slots if id >= 0} for slots in routing.lists[site.rank]
    ]
    assert output[:, 0].tolist() == [len(ranks) for ranks in expert_ranks]


@on_ranks("cpu", "cuda")
def test_a_refusal_in_the_call_that_recovers_is_named(site):
    group = ferry_ep.Group(masking=True)
    if site.rank == 1:
        return group.close()
    with pytest.raises(errors.PeerError, match="needs rank 1"):
        round_trip(group, site)
    with pytest.raises(errors.PeerError if site.rank else errors.ArgumentError) as raised:
        round_trip(group, site, alignment=min(site.rank, 1))
    assert group.masked == [1] and (site.rank == 0 or raised.value.peer == 0)


def lose_a_parent(rank, store, pipe):
    os.environ.update(FERRY_DEVICE="cpu", FERRY_TIMEOUT="20")
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    group = ferry_ep.Group()
    if rank == 1:
        if os.fork() == 0:
            pipe.poll(30)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    start = time.monotonic()
    try:
        group.dispatch(torch.ones(1, 1), torch.zeros(1, 1).long(), torch.ones(1, 1), 2)
    except errors.PeerError as error:
        pipe.send((str(error), time.monotonic() - start))


def test_a_forked_child_does_not_hide_the_death_of_its_parent(tmp_path):
    ours, theirs = context.Pipe()
    ranks = [
        context.Process(target=lose_a_parent, args=(rank, tmp_path / "store", theirs))
        for rank in range(2)
    ]
    for rank in ranks:
        rank.start()
    assert ours.poll(60)
    error, seconds = ours.recv()
    ours.send("the child may go")
    assert error.endswith("which has died") and seconds < 2
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0, -signal.SIGKILL]


@on_ranks("cpu_pair")
def test_a_dispatch_that_first_asks_the_arena_for_its_output_still_recovers(site):
    group, x = ferry_ep.Group(masking=True), torch.ones(1, 1024)
    ids = torch.tensor([[site.rank]])

    def dispatch():
        return group.dispatch(x, ids, x[:, :1], 2, per_expert=False, max_rows=512).rows

    assert dispatch().sum() == 1024
    dist.barrier()
    if site.rank == 1:
        return group.close()
    assert interrupted(dispatch) == 1
    assert dispatch().sum() == 1024 and group.masked == [1]
