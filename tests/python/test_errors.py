"""Failures are typed, quick, and leave no peer waiting. The timeout is a minute."""

import datetime
import os
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import deep_ep
import ferry_ep
from ferry_ep import errors
from oracle import Routing
from ranks import EVERYWHERE, PAIRS, on_ranks
from test_normal import layout_of


def round_trip(group, site, hidden=8, **options):
    ids, weights = Routing(site, tokens=(5,)).own()
    arrived = group.dispatch(site.put(torch.ones(5, hidden)), ids, weights, 16, **options)
    output = group.combine(arrived.rows, arrived.plan)
    group.synchronize()
    assert output[:, 0].tolist() == (ids >= 0).sum(1).tolist()


@on_ranks(*EVERYWHERE)
def test_what_all_ranks_refuse_leaves_the_buffer_usable(site):
    buffer = deep_ep.Buffer(site.group)
    ids, weights = Routing(site, tokens=(5,)).own()
    layout, x = layout_of(buffer, ids, 16), site.put(torch.ones(5, 8))
    for kind, words, call in [
        (AssertionError, "needs the results of get_dispatch_layout", lambda: buffer.dispatch(x)),
        (
            RuntimeError,
            r"\[4, 8\], but \[tokens, hidden\] is \[5, 8\]",
            lambda: buffer.dispatch(x[1:], topk_idx=ids, **layout),
        ),
        (
            AssertionError,
            "topk_weights needs topk_idx",
            lambda: buffer.dispatch(x, topk_weights=weights[:, :1], **layout),
        ),
        (RuntimeError, "it is a list, not a tensor", lambda: buffer.dispatch([1] * 5, **layout)),
        (
            RuntimeError,
            "its dtype is f32, but must be i32 or i64",
            lambda: buffer.get_dispatch_layout(weights, 16),
        ),
        (RuntimeError, "experts is 5000", lambda: buffer.get_dispatch_layout(ids, 5000)),
        (AssertionError, "not from a normal-mode dispatch", lambda: buffer.combine(x, (x,) * 6)),
        (
            AssertionError,
            "without low_latency_mode",
            lambda: buffer.low_latency_dispatch(x, ids, 8, 16),
        ),
        (
            NotImplementedError,
            "support the argument use_mxfp4",
            lambda: buffer.low_latency_dispatch(x, ids, 8, 16, use_mxfp4=True),
        ),
        (AssertionError, "without enable_shrink", buffer.low_latency_clean_mask_buffer),
    ]:
        with pytest.raises(kind, match=words) as raised:
            call()
        assert isinstance(raised.value, errors.ArgumentError)
    rows, _, _, _, handle, _ = buffer.dispatch(x, **layout)
    assert torch.equal(
        buffer.combine(rows, handle)[0][:, 0].int(), layout["is_token_in_rank"].sum(1).int()
    )


@on_ranks("cuda_pair")
def test_a_tensor_on_another_device_is_refused(site):
    with pytest.raises(
        errors.ArgumentError, match="topk_idx: it is on cpu, but the group is on cuda:0"
    ):
        deep_ep.Buffer(site.group).get_dispatch_layout(torch.zeros(1, 1, dtype=torch.int64), 2)


@pytest.mark.parametrize(
    "options",
    [dict(alignment=0), dict(alignment=1 << 20), dict(max_rows=1 << 70)],
    ids=["python", "rust", "schema"],
)
@on_ranks("cpu", "cpu_nodes", "cuda_pair")
def test_a_rank_that_refuses_alone_is_named(site, options):
    group = ferry_ep.Group()
    with pytest.raises(errors.FerryError) as raised:
        round_trip(group, site, **(options if site.rank == 1 else {}))
    dist.barrier()
    assert site.rank == 1 or f"rank 1 on {os.uname().nodename} refused its" in str(raised.value)


@pytest.mark.parametrize(
    "mistake, words",
    [
        ("experts", "num_experts: None is not a number of experts"),
        ("alignment", "alignment: it is 8, but rows are not per expert"),
        ("plan", "the plan: it is another group's"),
    ],
)
@on_ranks("cpu_pair")
def test_a_mistake_under_autograd_reaches_the_peer_and_close_is_quiet(site, mistake, words):
    group, other = ferry_ep.Group(), ferry_ep.Group()
    x, ids = torch.ones(1, 1, requires_grad=True), torch.tensor([[site.rank]])
    foreign = other.dispatch(x, ids, x, 2).plan
    is_wrong = {mistake: site.rank == 1}.get
    with pytest.raises(errors.FerryError, match=["rank 1 on .* refused its", words][site.rank]):
        options = dict(per_expert=False, alignment=8 if is_wrong("alignment") else 1)
        arrived = group.dispatch(x, ids, x, None if is_wrong("experts") else 2, **options)
        group.combine(arrived.rows, foreign if is_wrong("plan") else arrived.plan)
    dist.barrier()
    if site.rank == 0:
        group.close()


@on_ranks("cpu_pair")
def test_a_timeout_of_another_type_is_named_on_all_ranks(site):
    with pytest.raises(errors.FerryError, match="timeout: datetime.timedelta.* is not a number"):
        ferry_ep.Group(timeout=[60, datetime.timedelta(minutes=1)][site.rank])


@on_ranks(*PAIRS)
def test_faults_have_their_types(site):
    group = ferry_ep.Group()
    with pytest.raises(errors.MismatchError, match="rank 0 has 8") as raised:
        round_trip(group, site, hidden=8 + site.rank)
    assert raised.value.peer == 1 - site.rank
    dist.barrier()
    group = ferry_ep.Group()
    with pytest.raises(
        errors.CapacityError if site.rank == 0 else errors.PeerError, match="has room for 1"
    ):
        round_trip(group, site, max_rows=[1, 100][site.rank])
    dist.barrier()
    group = ferry_ep.Group(timeout=[2, 60][site.rank])
    if site.rank == 0:
        with pytest.raises(errors.PeerTimeoutError, match="waited 2s for rank 1"):
            round_trip(group, site)
    dist.barrier()


@on_ranks(*PAIRS)
def test_a_closed_group_is_named_on_both_sides(site):
    group = ferry_ep.Group()
    if site.rank == 1:
        group.close()
    with pytest.raises(
        *[(errors.PeerError,), (errors.ArgumentError,)][site.rank],
        match=["rank 1 on .*, which has closed", "it is closed"][site.rank],
    ):
        round_trip(group, site)


@on_ranks("cpu_pair")
def test_a_rank_with_bad_options_fails_the_set_up_of_all(site):
    for options, words in [
        (dict(device="meta"), "meta is neither"),
        (dict(sms=-1), "sms: -1"),
        (dict(timeout=0), "timeout: it is 0"),
        (dict(timeout=float("nan")), "timeout: it is 0"),
    ]:
        with pytest.raises(errors.ArgumentError if site.rank else errors.SetupError, match=words):
            ferry_ep.Group(**(options if site.rank else {}))


@on_ranks(*PAIRS)
def test_an_id_out_of_range_is_a_warning(site):
    group = ferry_ep.Group()
    with pytest.warns(RuntimeWarning, match="token 0, slot 1 names expert 9, but there are 2"):
        ids = site.put(torch.tensor([[0, 9]]))
        arrived = group.dispatch(ids, ids, ids.float(), 2)
        group.synchronize()
    assert len(arrived.rows) == 2 * (site.rank == 0)


@on_ranks("cpu_pair")
def test_a_warning_that_is_made_an_error_leaves_no_peer_waiting(site):
    group, ids = ferry_ep.Group(), torch.tensor([[9 * site.rank]])
    with (
        warnings.catch_warnings(),
        pytest.raises([errors.PeerError, RuntimeWarning][site.rank]) as raised,
    ):
        warnings.simplefilter("error")
        # The warning comes when the dispatch has been queued, so the peer's next call is refused.
        arrived = group.dispatch(ids, ids, ids.float(), 2)
        group.combine(arrived.rows.float(), arrived.plan)
    dist.barrier()
    assert site.rank == 1 or (raised.value.peer == 1 and "refused" in str(raised.value))


@pytest.mark.parametrize("max_rows", [None, 100], ids=["count", "synchronize"])
@on_ranks(*PAIRS)
def test_a_wait_frees_the_gil_and_answers_ctrl_c(site, max_rows):
    group = ferry_ep.Group()
    round_trip(group, site, max_rows=max_rows)
    if site.rank == 0:
        # The timer's thread needs the GIL to send the signal.
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        start = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            round_trip(group, site, max_rows=max_rows)
        assert time.monotonic() - start < 30
    dist.barrier()
    with pytest.raises(errors.FerryError, match="rank 0 gave up"):
        round_trip(group, site, max_rows=max_rows)
    dist.barrier()


def test_a_token_may_be_marked_for_32_of_33_ranks(monkeypatch):
    monkeypatch.setenv("FERRY_DEVICE", "cpu")
    monkeypatch.setenv("FERRY_ARENA_BYTES", "0")
    monkeypatch.setenv("FERRY_TIMEOUT", "60")
    values, barrier = [None] * 33, threading.Barrier(33, timeout=60)

    def play(rank):
        def allgather(value):
            values[rank] = value
            return (barrier.wait(), list(values), barrier.wait())[1]

        comm = SimpleNamespace(Get_rank=lambda: rank, Get_size=lambda: 33, allgather=allgather)
        buffer, x = deep_ep.Buffer(None, comm=comm), torch.full((2, 1), rank)
        layout = layout_of(buffer, torch.tensor([[-1], [-1]]), 33)
        layout["is_token_in_rank"][1] = True
        with pytest.raises(errors.ArgumentError, match="token 1 has 33 ranks, but may have 32"):
            buffer.dispatch(x, **layout)
        layout["is_token_in_rank"][1, 0] = False
        rows = buffer.dispatch(x, **layout)[0]
        barrier.wait()
        return rows.flatten().tolist()

    with ThreadPoolExecutor(33) as threads:
        assert list(threads.map(play, range(33))) == [[]] + [list(range(33))] * 32


class Communicator:
    """mpi4py's methods. The other rank seems to be there, but never comes to the rendezvous."""

    def Get_rank(self):
        return 0

    def Get_size(self):
        return 2

    def allgather(self, value):
        return [value, value]


@on_ranks("cpu_pair")
def test_the_set_up_answers_ctrl_c(site):
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        ferry_ep.Group(Communicator(), timeout=20)


@on_ranks("cpu_pair")
def test_a_forked_child_leaves_the_group_alone(site):
    group = ferry_ep.Group()
    if (child := os.fork()) == 0:
        del group
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    round_trip(group, site)
