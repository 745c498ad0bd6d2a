"""Growing, shrinking and replacing ranks, and finding a slow one, through both APIs.

A rank's process stands in for the new one, with a second group that knows only its invitation.
"""

import re
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

import deep_ep
import ferry_ep
from examples import replace_a_rank
from ferry_ep import errors
from ranks import EVERYWHERE, PAIRS, on_ranks
from test_errors import round_trip
from test_low_latency import EXPERTS, HIDDEN, MOST, Step, new_buffer
from test_masking import check, interrupted, query, runner


def invitation(site, member, inviter, rank):
    texts = [member.invite(rank) if site.rank == inviter else None]
    dist.broadcast_object_list(texts, inviter)
    return texts[0]


def until(is_done):
    for _ in range(1000):
        if is_done():
            return
        time.sleep(0.02)
    raise AssertionError("nobody was admitted")


@on_ranks(*EVERYWHERE)
def test_a_group_starts_with_absent_ranks_grows_and_shrinks(site):
    present, group = dist.new_group([1, 2]), None
    # The first absent rank is on the node of a present one, and so is the last.
    if site.rank in (1, 2):
        group = ferry_ep.Group(present, masking=True, absent={0: 1, 3: 2})
        assert (group.rank, group.ranks, group.masked) == (site.rank, 4, [0, 3])
        assert (group.admit(5), group.first_step) == ([], 0)
    texts = {rank: invitation(site, group, 2, rank) for rank in (0, 3)}
    if group is None:
        group = ferry_ep.Group(texts[site.rank], masking=True)
        assert (group.rank, group.ranks, group.first_step) == (site.rank, 4, 9)
    until(lambda: not group.masked or (group.admit(9) and not group.masked))
    round_trip(group, site)

    with pytest.raises(errors.ArgumentError, match="is not a list of some of the 4 ranks"):
        group.remove([4])
    group.remove([1, 3])
    if site.rank in (1, 3):
        with pytest.raises(errors.MaskedError):
            round_trip(group, site)
    else:
        assert group.masked == [1, 3]
        x, ids = site.put(torch.ones(1, 4), torch.arange(4)[None])
        arrived = group.dispatch(x, ids, x, 4)
        assert group.combine(arrived.rows, arrived.plan).tolist() == [[2] * 4]
    group.close()


@pytest.mark.parametrize("way", ["clean", "update"])
@on_ranks("cpu_nodes", "cuda")
def test_the_mask_calls_admit_a_new_process_and_graphs_stay_valid(site, way):
    buffer, step = new_buffer(site, enable_shrink=True, explicitly_destroy=True), Step(site)
    run = runner(site, buffer, step)
    text = invitation(site, buffer, 3, 0)
    if site.rank == 0:
        buffer.destroy()
        size = deep_ep.Buffer.get_low_latency_rdma_size_hint(MOST, HIDDEN, 4, EXPERTS)
        buffer = deep_ep.Buffer(text, 0, size, low_latency_mode=True, enable_shrink=True)
        assert (buffer.rank, buffer.group_size) == (0, 4)

        def run():
            step.dispatch(buffer)
            step.combine(buffer)
    else:
        interrupted(run)
        assert query(site, buffer)[0] == [1, 0, 0, 0]
        assert query(site, buffer)[0] == [1, 0, 0, 0]
        check(step, run, 1, [0])

        def is_whole():
            if way == "clean":
                buffer.low_latency_clean_mask_buffer()
            else:
                buffer.low_latency_update_mask_buffer(0, False)
            return query(site, buffer)[0] == [0] * 4

        until(is_whole)
    check(step, run, 2)
    dist.barrier()


@on_ranks("cpu_pair")
def test_bad_invitations_and_absent_ranks_are_refused(site):
    with pytest.raises(errors.ArgumentError, match="the invitation: it does not begin with"):
        ferry_ep.Group("localhost:29500")
    with pytest.raises(errors.ArgumentError, match="does not map each absent rank to a rank"):
        ferry_ep.Group(masking=True, absent=[2])
    with pytest.raises(errors.SetupError, match="name rank 7, but the group has 3 ranks"):
        ferry_ep.Group(masking=True, absent={7: 0})
    with pytest.raises(errors.FerryError, match="disagree on the absent ranks"):
        ferry_ep.Group(masking=True, absent={2: site.rank})


@on_ranks("cpu_pair")
def test_a_process_that_cannot_join_is_named_by_its_rank_after_an_absent_one(site):
    words = ["rank 2 could not join its group: sms: -1", "sms: -1"][site.rank]
    with pytest.raises(errors.FerryError, match=words):
        ferry_ep.Group(masking=True, absent={0: 1}, sms=[None, -1][site.rank])


@on_ranks(*PAIRS)
def test_one_call_names_the_straggler(site):
    group = ferry_ep.Group()
    round_trip(group, site)
    group.straggler()
    time.sleep(site.rank)
    round_trip(group, site)
    rank, delay = group.straggler()
    assert rank == 1 and 0.5 < delay < 3
    assert site.rank == 1 or group.waits()[1] >= delay


@on_ranks("cuda_pair")
def test_a_query_of_the_mask_is_queued_and_can_be_captured(site):
    buffer, step = new_buffer(site, enable_shrink=True, explicitly_destroy=True), Step(site)
    mask = site.put(torch.full((2,), 7, dtype=torch.int32))

    def run():
        step.dispatch(buffer)
        step.combine(buffer)
        buffer.low_latency_query_mask_buffer(mask)

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    # Rank 1 begins its step only once rank 0's host has got past the query.
    if site.rank == 1:
        dist.barrier()
    run()
    if site.rank == 0:
        assert not torch.cuda.current_stream().query()
        dist.barrier()
    assert mask.tolist() == [0, 0]
    dist.barrier()
    if site.rank == 1:
        return buffer.destroy()
    graph.replay()
    assert mask.tolist() == [0, 1]
    assert query(site, buffer)[0] == [0, 1] and buffer._rank.native.state().masked == [1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_example_replaces_a_killed_rank(device, monkeypatch):
    monkeypatch.setenv("FERRY_DEVICE", device)
    command = [sys.executable, replace_a_rank.__file__]
    output = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert output.returncode == 0, output.stderr
    assert "rank 1 goes on without [0] from step" in output.stdout
    step = int(re.search(r"rank 2 has admitted \[0\] before step (\d+)", output.stdout)[1])
    assert f"rank 0 has checked every step from {step} to {step + 9}" in output.stdout
    assert f"rank 1 has checked every step from 0 to {step + 9}" in output.stdout
