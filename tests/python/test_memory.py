"""The memory that groups and buffers take, and how they give it back."""

import contextlib
import copy
import gc
import io
import math
import pathlib
import resource
import time

import pytest
import torch
import torch.distributed as dist

import deep_ep
import ferry_ep
from ferry_ep.errors import ArgumentError, DeviceError
from oracle import Routing, assert_same, pick
from ranks import EVERYWHERE, PAIRS, end_jobs, on_ranks
from test_group import check_gradients, layer
from test_low_latency import Step, new_buffer
from test_normal import check_combine, layout_of

MIB = 1 << 20
# The size of the default arena in these tests.
ARENA = 64 * MIB


@pytest.fixture(scope="module", autouse=True)
def new_processes():
    """What earlier tests have left in their ranks would count as memory, or keep the arena."""
    end_jobs()


def used(site):
    """A figure that rises with a rank's memory: on a GPU its share of all that is in use there."""
    gc.collect()
    if site.device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        dist.barrier()
        free, total = torch.cuda.mem_get_info()
        dist.barrier()
        return (total - free) // site.ranks
    # Each rank maps the memory of its whole node, some of it at several addresses.
    files = {}
    for line in pathlib.Path("/proc/self/maps").read_text().splitlines():
        if "ferry-window" in line:
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            files[line.split()[4]] = end - start
    return sum(files.values()) // site.nodes.count(site.nodes[site.rank])


def assert_used(site, before, least, most):
    """Checks by how much `used` has risen since it was `before`."""
    rise = used(site) - before
    assert least <= rise < most, f"{rise / MIB} MiB are in use, not {least / MIB} to {most / MIB}"


def check_layer(site, group):
    check_gradients(site, lambda *inputs: layer(group, *inputs))


def send(site, buffer, seed=0):
    """A V2 dispatch of 32 tokens, whose rows are large enough to be lent on a GPU."""
    routing = Routing(site, tokens=(32,), seed=seed)
    (ids, weights), x = routing.own(), routing.data("x", 16384)
    rows, _, _, handle, _ = buffer.dispatch(site.put(x[site.rank]), ids, weights, num_experts=16)
    assert_same(rows, pick(x, routing.held()))
    return rows, handle, pick(x, routing.held())


def small_buffer(site):
    return deep_ep.ElasticBuffer(
        site.group, num_max_tokens_per_rank=32, hidden=16384, num_topk=4, explicitly_destroy=True
    )


def warm_baseline(site):
    """`used`, once torch has loaded the kernels that these tests need."""
    buffer = small_buffer(site)
    send(site, buffer)
    buffer.destroy()
    del buffer
    return used(site)


@on_ranks(*PAIRS)
def test_a_buffer_for_each_of_48_layers_takes_little_and_all_give_it_back(site):
    before = warm_baseline(site)
    buffers = [small_buffer(site) for _ in range(48)]
    for seed, buffer in enumerate(buffers[::6]):
        rows = send(site, buffer, seed)[0]
        assert buffer._rank.native.is_lent(rows) == (site.device == "cuda")
    del rows
    held = buffers[-1].memory()
    window = dict(signals=4 * MIB, staging=16 * MIB, eager=8 * MIB, low_latency=0, arena=ARENA)
    assert buffers[-1].num_bytes == 4 * MIB, buffers[-1].num_bytes
    assert held == window | dict(wire=0, heap=0, pinned=0), held
    reported = ARENA + sum(sum(buffer.memory().values()) - ARENA for buffer in buffers)
    assert_used(site, before, reported - 32 * MIB, reported + 32 * MIB)
    for buffer in buffers:
        buffer.suspend()
    assert_used(site, before, -math.inf, 16 * MIB)
    buffers[7].resume()
    send(site, buffers[7])


@on_ranks(*PAIRS)
def test_destroy_gives_the_memory_back_although_handles_and_graphs_live_on(site):
    start, kept, rises = warm_baseline(site), [], []
    for _ in range(4):
        buffer, step, routing = new_buffer(site, explicitly_destroy=True), Step(site), Routing(site)
        (ids, _), x = routing.own(), site.put(routing.data("x", 24)[site.rank])
        handle = buffer.dispatch(x, **layout_of(buffer, ids, 16))[4]
        step.dispatch(buffer)
        step.combine(buffer, zero_copy=True)
        graph = captured(site, lambda buffer=buffer, step=step: step.dispatch(buffer))
        for old_handle, old_step, _ in kept:
            with pytest.raises(ArgumentError, match="closed, so its plans and handles cannot"):
                buffer.combine(x, old_handle)
            with pytest.raises(ArgumentError, match="closed, so its plans and handles cannot"):
                old_step.combine(buffer)
        check_combine(buffer, routing, handle)
        buffer.destroy()
        graph()
        kept.append((handle, step, graph))
        rises.append((used(site) - start) / MIB)
    # The first cycle also loads kernels and sets up CUDA graphs. Each later one leaves the
    # tables of its handle, and on a GPU the tensors of its graph.
    print(f"after each cycle, {rises} MiB were in use")
    assert rises[-1] - rises[0] < 32, rises


@on_ranks(*PAIRS)
def test_lent_tensors_outlive_their_groups_and_keep_only_the_arena(site):
    before, kept = warm_baseline(site), []
    for value in range(4):
        group = ferry_ep.Group()
        kept.append(group.lend(1024, 1024, torch.int32).fill_(value))
        assert group.is_lent(kept[-1])
        group.close()
    assert all((tensor == value).all() for value, tensor in enumerate(kept))
    # The groups have used one arena in turn. On the CPU `used` divides it among the ranks.
    arena = ARENA if site.device == "cuda" else ARENA // site.ranks
    assert_used(site, before, arena - 8 * MIB, arena + 32 * MIB)
    kept.clear()
    assert_used(site, before, -math.inf, 32 * MIB)


def captured(site, work):
    """A function that replays `work` as a CUDA graph. On the CPU it does nothing."""
    if site.device == "cpu":
        return lambda: None
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


@on_ranks(*EVERYWHERE)
def test_a_group_sleeps_and_wakes_with_its_plans(site):
    check_layer(site, ferry_ep.Group())
    before, group, routing = used(site), ferry_ep.Group(), Routing(site)
    x = routing.data("x", 24, torch.float32)
    arrived = group.dispatch(site.put(x[site.rank]), *routing.own(), 16)
    sums = group.combine(arrived.rows, arrived.plan)
    for _ in range(2):
        assert group.is_lent(group.lend(1024, 1024, torch.int32))
        assert_used(site, before, ARENA, math.inf)
        group.suspend()
        assert (
            group.is_suspended
            and sum(group.memory().values()) - group.memory()["pinned"] < 16 * MIB
        )
        assert_used(site, before, -math.inf, 16 * MIB)
        with pytest.raises(ArgumentError, match="the group: it is suspended; resume it first"):
            group.combine(arrived.rows, arrived.plan)
        assert not group.is_lent(group.lend(1024, 1024, torch.int32))
        dist.barrier()
        start = time.monotonic()
        group.resume()
        print(f"resuming took {time.monotonic() - start:.3f} s")
        assert_same(group.combine(arrived.rows, arrived.plan), sums.cpu())
    check_layer(site, group)


@on_ranks("cuda_pair", "cuda_nodes")
def test_a_graph_is_reported_while_suspended_and_valid_afterwards(site):
    buffer, step = new_buffer(site), Step(site)

    def both():
        step.dispatch(buffer)
        step.combine(buffer, zero_copy=True)

    both()
    buffer.suspend()
    buffer.resume()
    replay = captured(site, both)
    for seed in (1, 2):
        buffer.suspend()
        replay()
        torch.cuda.synchronize()
        # Other memory takes the place of the pages that were given back.
        other = torch.full((256 * MIB,), 0xA5, dtype=torch.uint8, device="cuda")
        with pytest.raises(ArgumentError, match="replayed while its group was suspended"):
            buffer.resume()
        step.fill(seed)
        replay()
        step.check()
        assert (other == 0xA5).all()


@on_ranks(*PAIRS)
def test_a_lent_tensor_on_one_rank_refuses_suspend_on_all(site):
    group, other = ferry_ep.Group(), ferry_ep.Group()
    view = group.lend(1024, 1024, torch.int32)[3:, ::2] if site.rank == 1 else None
    with pytest.raises(ArgumentError, match=r"rank 1 still has lent \(zero-copy\) tensors \(1\)"):
        group.suspend()
    check_layer(site, group)
    other.suspend()
    if view is not None and site.device == "cuda":
        view.untyped_storage().resize_(0)
    else:
        del view
    group.suspend()
    assert group.memory()["arena"] == 0


@on_ranks(*PAIRS)
def test_a_buffer_is_refused_for_a_hook_but_not_for_its_own_combine_buffer(site):
    buffer, step = new_buffer(site), Step(site)
    _, hook = step.dispatch(buffer, return_recv_hook=True)
    with pytest.raises(ArgumentError, match="rank 0 has low-latency calls in flight"):
        buffer.suspend()
    hook()
    step.combine(buffer, zero_copy=True)
    buffer.suspend()
    buffer.resume()
    step.combine(buffer, zero_copy=True)
    step.check()


@contextlib.contextmanager
def without_memory(site):
    """Leaves too little memory for a window. On the CPU, a window is a file."""
    if site.device == "cuda":
        filler = torch.empty(
            torch.cuda.mem_get_info()[0] - 32 * MIB, dtype=torch.uint8, device="cuda"
        )
        yield
        del filler
        torch.cuda.empty_cache()
        return
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (56 * MIB, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@on_ranks(*PAIRS)
def test_resume_may_be_tried_again_when_one_rank_is_out_of_memory(site):
    group = ferry_ep.Group()
    group.suspend()
    used(site)
    with without_memory(site) if site.rank == 1 else contextlib.nullcontext():
        dist.barrier()
        with pytest.raises(DeviceError, match="resuming rank|out of memory|`ulimit -f`"):
            group.resume()
    assert group.is_suspended
    dist.barrier()
    group.resume()
    check_layer(site, group)


@on_ranks("cpu_pair")
def test_a_copy_of_a_model_shares_its_group_and_saving_says_what_to_do(site):
    model = torch.nn.Linear(2, 2)
    for held in (small_buffer(site), deep_ep.Buffer(site.group), ferry_ep.Group()):
        model.group = held
        twin = copy.deepcopy(model)
        assert twin.group is held is copy.copy(held) and twin.weight is not model.weight
        with pytest.raises(TypeError, match=rf"pickle a {type(held).__name__}.*state_dict\(\)"):
            torch.save(model, io.BytesIO())
    check_layer(site, twin.group)
    torch.optim.swa_utils.AveragedModel(model)


@on_ranks("cpu_pair")
def test_is_lent_takes_any_view(site):
    group = ferry_ep.Group()
    for tensor, is_lent in ((group.lend(8, 12, torch.float32), True), (torch.empty(8, 12), False)):
        views = (tensor.view(2, 4, 12).permute(2, 0, 1), tensor[7, 11], tensor[0].expand(3, 5, 12))
        assert [group.is_lent(view) for view in views] == [is_lent] * 3


def test_rank_0_logs_the_version_nodes_and_link(capfd):
    class Alone:
        rank, size = (lambda self: 0), (lambda self: 1)

    ferry_ep.Group(Alone(), device="cpu").close()
    line = f"Ferry {ferry_ep.__version__}: ranks=1 nodes=1 link=none device=CPU"
    assert capfd.readouterr().err.count(line) == 1


@on_ranks(*PAIRS)
def test_suspend_frees_a_workspace_unless_the_caller_has_a_view(site):
    buffer = deep_ep.Buffer(site.group, 8 * MIB)
    view = buffer.get_local_buffer_tensor(torch.int32, offset=MIB).fill_(7)
    buffer.suspend()
    buffer.resume()
    assert buffer.memory()["workspace"] == 8 * MIB
    assert buffer.get_local_buffer_tensor(torch.int32, offset=MIB).data_ptr() == view.data_ptr()
    del view
    buffer.suspend()
    assert buffer.memory()["workspace"] == 0
    buffer.resume()
    assert not buffer.get_local_buffer_tensor(torch.int32).any()
