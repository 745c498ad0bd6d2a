"""Dispatch outputs in the arena of 64 MiB stay right, whatever the caller does with them."""

import time

import pytest
import torch

import deep_ep
from ranks import on_ranks
from test_normal import layout_of

MIB = 1 << 20
A_WHILE = 400_000_000


class Sender:
    """Every token goes to both ranks, and a row has 1 KiB of one value."""

    def __init__(self, site, mebibytes=8):
        self.buffer = deep_ep.Buffer(site.group, explicitly_destroy=True)
        self.resize(mebibytes)

    def resize(self, mebibytes):
        self.x = torch.empty(mebibytes * 512, 256, device="cuda")
        self.layout = layout_of(
            self.buffer, torch.arange(2, device="cuda").repeat(len(self.x), 1), 2
        )
        self.layout.pop("previous_event")
        self.handle = self.buffer.dispatch(self.x, **self.layout)[4]

    def send(self, value, beside=False):
        x = torch.full_like(self.x, value)
        options = (
            dict(
                previous_event=self.buffer.capture(),
                async_finish=True,
                allocate_on_comm_stream=True,
            )
            if beside
            else {}
        )
        rows, *_, event = self.buffer.dispatch(x, self.handle, **options)
        with event:
            return rows

    def is_lent(self, tensor):
        return self.buffer._rank.native.is_lent(tensor)


def holds(rows, value):
    return bool((rows == value).all())


@on_ranks("cuda_pair")
def test_outputs_are_lent_on_any_stream_and_outlive_the_buffer(site):
    sender = Sender(site)
    kept = [sender.send(0), sender.send(1, beside=True)]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        kept.append(sender.send(2))
    torch.cuda.synchronize()
    x = (sender.x.view(torch.float8_e4m3fn), torch.full((len(sender.x), 2), 3.0, device="cuda"))
    rows, scales = sender.buffer.dispatch(x, sender.handle)[0]
    kept.append(scales)
    assert all(map(sender.is_lent, [rows, *kept])) and not rows._is_view()
    rows.untyped_storage().resize_(0)
    sender.buffer.destroy()
    del sender
    torch.full((64 * MIB,), 9, device="cuda")
    assert all(holds(rows, value) for value, rows in enumerate(kept))


@pytest.mark.parametrize("beside", [False, True])
@on_ranks("cuda_pair")
def test_a_slow_reader_on_a_side_stream_keeps_its_rows(site, beside):
    sender, side = Sender(site), torch.cuda.Stream()
    rows = sender.send(1, beside)
    assert sender.is_lent(rows)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(A_WHILE)
        copy = rows.clone()
    rows.record_stream(side)
    del rows
    later = [sender.send(2, beside) for _ in range(9)]
    torch.cuda.synchronize()
    assert holds(copy, 1) and all(holds(rows, 2) for rows in later)


@on_ranks("cuda_pair")
def test_no_stream_of_torchs_is_the_one_that_record_stream_would_ignore(site):
    home = Sender(site).buffer._rank.arena._home
    assert home.cuda_stream not in {torch.cuda.Stream().cuda_stream for _ in range(64)}


@on_ranks("cuda_pair")
def test_the_calls_of_a_dropped_buffer_wait_for_a_late_peer(site):
    sender = Sender(site)
    torch.cuda.synchronize()
    time.sleep(3 * site.rank)
    rows = sender.send(7)
    del sender
    assert holds(rows, 7)


@on_ranks("cuda_pair")
def test_a_call_beside_the_stream_neither_waits_for_nor_overwrites_later_work(site):
    sender = Sender(site)
    rows, x = sender.send(1, beside=True), torch.full_like(sender.x, 2)
    early = sender.buffer.capture()
    torch.cuda._sleep(3 * A_WHILE)
    copy = rows.clone()
    del rows
    later = sender.buffer.dispatch(x, sender.handle, previous_event=early, async_finish=True)[0]
    sender.buffer.get_comm_stream().synchronize()
    assert not torch.cuda.current_stream().query()
    assert holds(copy, 1) and holds(later, 2)


@on_ranks("cuda_pair")
def test_a_replay_does_not_touch_what_is_lent_after_its_output_was_dropped(site):
    sender, graph = Sender(site), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rows = sender.send(1)
        total = rows.sum()
    assert not sender.is_lent(rows)
    del rows
    later = [sender.send(2) for _ in range(7)]
    graph.replay()
    assert total == 2 * MIB and sender.is_lent(later[0]) and all(holds(rows, 2) for rows in later)


@on_ranks("cuda_pair")
def test_a_full_arena_is_no_out_of_memory_event(site):
    sender, before = Sender(site), torch.cuda.memory_stats()["num_ooms"]
    torch.cuda.synchronize()
    kept = [sender.send(value) for value in range(12)]
    assert list(map(sender.is_lent, kept)) == [True] * 7 + [False] * 5
    assert all(holds(rows, value) for value, rows in enumerate(kept))
    kept.clear()
    torch.cuda.synchronize()
    assert sender.is_lent(sender.send(0)) and torch.cuda.memory_stats()["num_ooms"] == before


@on_ranks("cuda_pair")
def test_growing_sizes_are_all_lent(site):
    sender = Sender(site)
    for mebibytes in range(2, 62, 4):
        sender.resize(mebibytes)
        torch.cuda.synchronize()
        rows = sender.send(mebibytes)
        assert sender.is_lent(rows) and holds(rows, mebibytes)
        del rows


@on_ranks("cuda_pair")
def test_a_buffer_may_go_during_a_capture_or_inside_another_pool(site):
    senders, graph, pool = (
        [Sender(site), Sender(site)],
        torch.cuda.CUDAGraph(),
        torch.cuda.MemPool(),
    )
    x = torch.zeros(1, device="cuda")
    with torch.cuda.use_mem_pool(pool):
        rows = senders[0].send(1)
        assert senders.pop(0).is_lent(rows)
    with torch.cuda.graph(graph):
        x += 1
        senders.clear()
    graph.replay()
    assert holds(rows, 1) and x == 1


@on_ranks("cuda_pair")
def test_an_allocator_that_would_not_split_the_arena_gets_none(site):
    torch._C._accelerator_setAllocatorSettings("max_split_size_mb:32")
    try:
        sender = Sender(site)
        rows = sender.send(1)
        assert holds(rows, 1) and not sender.is_lent(rows)
    finally:
        torch._C._accelerator_setAllocatorSettings("")


@on_ranks("cuda_pair")
def test_destroying_buffers_gives_their_memory_back(site):
    free = []
    for _ in range(6):
        sender = Sender(site)
        sender.send(0)
        sender.buffer.destroy()
        del sender
        torch.distributed.barrier()
        free.append(torch.cuda.mem_get_info()[0])
        torch.distributed.barrier()
    assert free[-1] > free[1] - 64 * MIB, free
