"""`ElasticBuffer` and `EPBuffer`."""

import ctypes
import functools
import itertools
import warnings
import weakref
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import deep_ep
import ferry_ep
from oracle import Routing, add, assert_same, pick
from ranks import EVERYWHERE, PAIRS, on_ranks

MOST, HIDDEN, EXPERTS, TOPK = 70, 136, 16, 6


def new_buffer(site, kind=deep_ep.ElasticBuffer, **options):
    return kind(site.group, num_max_tokens_per_rank=MOST, hidden=HIDDEN, num_topk=TOPK, **options)


def padded(tensor, rows, value=torch.nan):
    return torch.cat([tensor, tensor.new_full((rows - len(tensor), *tensor.shape[1:]), value)])


def sum_groups(terms, key):
    """Sums each group of `(slot, expert_rank, row)` terms into one term, at its last slot."""
    groups = [
        [term for term in terms if key(term[1]) == value]
        for value in {key(term[1]) for term in terms}
    ]
    return sorted(
        ((*group[-1][:2], add([term[2] for term in group], group[0][2])) for group in groups),
        key=lambda term: term[0],
    )


def check_combine(buffer, routing, handle, rows):
    """Each slot has a result. Without expansion, the experts' side sums those of its rank."""
    site, rank = routing.site, routing.site.rank
    results = [data.unflatten(1, (TOPK, -1)) for data in routing.data("result", TOPK * HIDDEN)]
    biases = [routing.data(("bias", index), HIDDEN)[rank] for index in range(2)]
    if handle.do_expand:
        x = pick(results, routing.expanded(handle.expert_alignment)).view(-1, HIDDEN)
    else:
        x = [
            add(slots[ids >= 0], slots[0])
            for slots, ids in zip(pick(results, routing.held()), routing.local_ids(), strict=True)
        ]
        x = torch.stack(x)
    output = buffer.combine(site.put(padded(x, rows)), handle, bias=site.put(*biases))[0]

    expected = torch.empty_like(biases[0])
    for token, slots in enumerate(routing.lists[rank]):
        terms = [
            (slot, routing.rank_of[expert], results[rank][token, slot])
            for slot, expert in enumerate(slots)
            if expert >= 0
        ]
        if buffer.allow_multiple_reduction or not handle.do_expand:
            terms = sum_groups(terms, lambda expert_rank: expert_rank)
        if buffer.allow_multiple_reduction and buffer.num_scaleout_ranks > 1:
            terms = sum_groups(terms, lambda expert_rank: site.nodes[expert_rank])
        expected[token] = add(
            [bias[token] for bias in biases] + [term[2] for term in terms], expected[0]
        )
    assert_same(output, expected)


@on_ranks(*EVERYWHERE)
def test_dispatch_in_every_layout(site):
    buffer = new_buffer(site)
    scaleup = site.nodes.count(0)
    assert (
        buffer.get_logical_domain_size()
        == deep_ep.get_physical_domain_size(site.group)
        == (4 // scaleup, scaleup)
    )
    for seed, (expands, syncs, alignment) in enumerate(itertools.product([0, 1], [1, 0], [1, 8])):
        routing = Routing(site, topk=TOPK, seed=seed)
        (ids, weights), held, counts = routing.own(), routing.held(), routing.counts()
        x, scales = (
            routing.data("x", HIDDEN, torch.float8_e4m3fn),
            routing.data("scales", 3, torch.float32),
        )
        own, load = (
            site.put(x[site.rank], scales[site.rank]),
            site.put(torch.ones(4, dtype=torch.int32)),
        )
        options = dict(
            topk_weights=weights,
            do_expand=expands,
            use_tma_aligned_col_major_sf=expands,
            do_zero_padding=True,
        )
        options.update(async_with_compute_stream=seed % 3 > 0, allocate_on_comm_stream=seed % 3 > 1)
        first = buffer.dispatch(
            own,
            ids,
            num_experts=EXPERTS,
            expert_alignment=alignment,
            do_cpu_sync=syncs,
            do_handle_copy=seed % 2,
            cumulative_local_expert_recv_stats=load,
            previous_event=buffer.capture() if seed % 3 > 1 else None,
            **options,
        )
        handle = first[3]
        again = buffer.dispatch(own, handle=handle, **options)
        assert again[3] is handle and (handle.topk_idx is ids) == (seed % 2 == 0)

        places = routing.expanded(alignment) if expands else held
        most = (
            -(-(4 * MOST * 4 + (alignment - 1) * 4) // alignment) * alignment
            if expands
            else 4 * MOST
        )
        for (rows, arrived), local_ids, local_weights, _, event in (first, again):
            with event:
                assert len(rows) == (len(places) if syncs else most)
            assert arrived.stride() == ((1, -(-len(rows) // 4) * 4) if expands else (3, 1))
            for actual, sent in [(rows, x), (arrived, scales)]:
                # Only without expansion is the tail zeroed.
                tokens = [place and place[:2] for place in places] + [None] * (
                    0 if expands else len(rows) - len(places)
                )
                assert_same(actual[: len(tokens)], pick(sent, tokens))
            assert_same(local_weights[: len(places)], pick(routing.weights, places))
            assert (
                local_ids is None
                if expands
                else torch.equal(local_ids.cpu(), padded(routing.local_ids(), len(rows), -1))
            )

        aligned = [-(-count // alignment) * alignment for count in counts]
        ends = [
            sum(aligned[:index]) + (counts if expands else aligned)[index] for index in range(4)
        ]
        assert load.tolist() == [count + 1 for count in counts]
        assert handle.num_unaligned_recv_tokens_per_expert.tolist() == counts
        assert handle.psum_num_recv_tokens_per_expert.tolist() == ends
        assert handle.num_recv_tokens_per_expert_list == (aligned if syncs else [])
        assert (
            handle.num_recv_tokens
            == (len(held) if syncs else 4 * MOST)
            == len(handle.recv_src_metadata)
        )
        by_index = [
            sum(source % scaleup <= index for source, _ in held) for index in range(scaleup)
        ]
        assert handle.psum_num_recv_tokens_per_scaleup_rank.tolist() == by_index
        for (source, token), metadata in zip(held, handle.recv_src_metadata.tolist(), strict=False):
            slots = [
                places.index((source, token, slot)) if (source, token, slot) in places else -1
                for slot in range(TOPK)
            ]
            assert (metadata[0], metadata[2:]) == (source * MOST + token, slots)
        back = buffer.combine(site.put(torch.zeros(len(rows), 8)), handle, local_weights)[1]
        assert_same(back, torch.where(ids < 0, 0, weights))


@pytest.mark.parametrize("multiple, hybrid", [(True, True), (True, False), (False, True)])
@on_ranks(*EVERYWHERE)
def test_combine_rounds_as_each_mode_promises(site, multiple, hybrid):
    buffer = new_buffer(site, allow_multiple_reduction=multiple, allow_hybrid_mode=hybrid)
    for seed, (expands, syncs) in enumerate(itertools.product([False, True], repeat=2)):
        routing = Routing(site, topk=TOPK, seed=seed)
        ids = routing.own()[0]
        rows, _, weights, handle, _ = buffer.dispatch(
            ids, ids, num_experts=EXPERTS, expert_alignment=4, do_expand=expands, do_cpu_sync=syncs
        )
        assert weights is None
        check_combine(buffer, routing, handle, len(rows))


@on_ranks(*EVERYWHERE)
def test_the_calls_of_torchtitan(site):
    size = deep_ep.ElasticBuffer.get_buffer_size_hint(
        site.group, MOST, HIDDEN, num_topk=TOPK, use_fp8_dispatch=False
    )
    buffer = new_buffer(site, num_bytes=size, deterministic=True, explicitly_destroy=True)
    assert (buffer.num_bytes, size % (2 << 20), buffer.group) == (size, 0, site.group)
    routing, sms = Routing(site, topk=TOPK), buffer.get_theoretical_num_sms(EXPERTS, TOPK)
    (ids, weights), x = routing.own(), routing.data("x", HIDDEN)
    own = site.put(x[site.rank])
    handle = buffer.dispatch(
        own,
        topk_idx=ids,
        topk_weights=weights,
        num_experts=EXPERTS,
        num_max_tokens_per_rank=128,
        num_sms=sms,
    )[3]
    rows = buffer.dispatch(own, handle=handle, num_sms=handle.num_sms, do_cpu_sync=False)[0]
    assert_same(rows, pick(x, routing.held()))
    buffer.barrier(with_cpu_sync=True)
    check_combine(buffer, routing, handle, len(rows))
    for _ in range(2):
        buffer.destroy()


@on_ranks(*EVERYWHERE)
def test_a_deferred_epilogue_returns_the_results_from_its_wait(site):
    buffer, routing = new_buffer(site, deep_ep.EPBuffer), Routing(site, topk=TOPK)
    (ids, weights), x = routing.own(), routing.data("x", HIDDEN)
    options = dict(async_with_compute_stream=True, defer_epilogue=True)
    event = buffer.dispatch(site.put(x[site.rank]), ids, weights, num_experts=EXPERTS, **options)
    rows, _, arrived, handle = event.current_stream_wait()
    assert_same(rows, pick(x, routing.held()))
    assert handle.topk_idx is ids and event.wait() is None
    ones, back = buffer.combine(torch.ones_like(rows), handle, arrived, **options).wait()
    assert ones[:, 0].tolist() == [
        len(set(routing.expert_ranks(token))) for token in range(len(ids))
    ]
    assert_same(back, torch.where(ids < 0, 0, weights))


@pytest.mark.parametrize(
    "multiple, expands", [(False, False), (True, True)], ids=["vllm", "sglang"]
)
@on_ranks("cuda", "cuda_nodes")
def test_a_graph_without_the_host_wait_replays_on_new_data(site, multiple, expands):
    buffer, graph = new_buffer(site, allow_multiple_reduction=multiple), torch.cuda.CUDAGraph()
    ids, weights = Routing(site, topk=TOPK).own()
    x = site.put(torch.zeros(len(ids), HIDDEN).bfloat16())

    def layer():
        rows, _, _, handle, _ = buffer.dispatch(
            x, ids, weights, num_experts=EXPERTS, do_expand=expands, do_cpu_sync=False
        )
        output, _, event = buffer.combine(
            rows, handle, async_with_compute_stream=True, allocate_on_comm_stream=True
        )
        event.current_stream_wait()
        return output, handle.psum_num_recv_tokens_per_scaleup_rank

    layer()
    with torch.cuda.graph(graph):
        output, ends = layer()
    for seed in range(3):
        routing = Routing(site, topk=TOPK, seed=seed)
        ids.copy_(routing.ids[site.rank])
        x.copy_(torch.randint(-20, 20, x.shape))
        graph.replay()
        copies = [
            len((list if expands else set)(routing.expert_ranks(token)))
            for token in range(len(ids))
        ]
        assert torch.equal(output, x * site.put(torch.tensor(copies).bfloat16())[:, None])
        assert ends[-1] == len(routing.held())


def serving_dispatch(site, buffer, expands):
    """A dispatch without the host's wait, with every option that gives it a table to fill."""
    routing = Routing(site, topk=TOPK)
    (ids, weights), load = routing.own(), site.put(torch.zeros(4, dtype=torch.int32))
    x = site.put(
        routing.data("x", HIDDEN, torch.float8_e4m3fn)[site.rank],
        routing.data("scales", 3, torch.float32)[site.rank],
    )
    options = dict(num_experts=EXPERTS, expert_alignment=8, do_expand=expands, do_cpu_sync=False)
    return lambda: buffer.dispatch(
        x, ids, weights, load, use_tma_aligned_col_major_sf=True, do_handle_copy=True, **options
    )


class Operators(TorchDispatchMode):
    """Lists the operators that torch runs."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.names.append(str(operator))
        return operator(*arguments, **keywords or {})


def without_poison(buffer):
    buffer._rank.allocate = ferry_ep._torch.allocator(buffer._rank.device)
    buffer._rank.lend = lambda *_: None
    return buffer


@on_ranks("cpu", "cuda")
def test_a_serving_step_runs_no_operator_of_torch(site):
    for expands, multiple in itertools.product([False, True], repeat=2):
        buffer = without_poison(new_buffer(site, allow_multiple_reduction=multiple))
        dispatch = serving_dispatch(site, buffer, expands)
        results = site.put(torch.zeros(len(dispatch()[2]), HIDDEN).bfloat16())
        with torch.inference_mode(), Operators() as seen:
            buffer.combine(results, dispatch()[3])
        assert [name for name in seen.names if "empty" not in name] == []


def node_types(call):
    """The `CUgraphNodeType` of each node that capturing `call` gives. A kernel's is 0."""
    driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t(64)
    graph, nodes = torch.cuda.CUDAGraph(keep_graph=True), (ctypes.c_void_p * 64)()
    with torch.cuda.graph(graph):
        call()
    raw = ctypes.c_void_p(graph.raw_cuda_graph())
    assert driver.cuGraphGetNodes(raw, nodes, ctypes.byref(count)) == 0
    types = [ctypes.c_int(-1) for _ in range(count.value)]
    for node, kind in zip(nodes, types, strict=False):
        assert driver.cuGraphNodeGetType(ctypes.c_void_p(node), ctypes.byref(kind)) == 0
    return [kind.value for kind in types]


@on_ranks("cuda")
def test_a_fresh_dispatch_is_two_kernels_and_a_combine_is_one(site):
    for expands, multiple in itertools.product([False, True], repeat=2):
        buffer = without_poison(new_buffer(site, allow_multiple_reduction=multiple))
        dispatch = serving_dispatch(site, buffer, expands)
        _, _, weights, handle, _ = dispatch()
        results = site.put(torch.zeros(len(weights), HIDDEN).bfloat16())
        assert node_types(dispatch) == [0, 0]
        assert node_types(functools.partial(buffer.combine, results, handle)) == [0]


@on_ranks(*PAIRS)
def test_statistics_may_have_another_type_or_strides(site):
    buffer, routing = new_buffer(site), Routing(site, topk=TOPK)
    ids = routing.own()[0]
    for load in (site.put(torch.ones(8).long()), site.put(torch.ones(16).int())[::2]):
        buffer.dispatch(ids, ids, None, load, EXPERTS)
        assert load.tolist() == [count + 1 for count in routing.counts()]


@on_ranks(*PAIRS)
def test_a_caller_who_does_not_overlap_gets_the_largest_budget(site):
    buffer, ids = new_buffer(site, prefer_overlap_with_compute=False), Routing(site).own()[0]
    # The two ranks share the GPU, and the CPU counts as one SM.
    most = (
        1
        if site.device == "cpu"
        else torch.cuda.get_device_properties(0).multi_processor_count // 2
    )
    sms = buffer.get_theoretical_num_sms(EXPERTS, TOPK)
    assert sms == max(most + most % 2, 4)
    assert buffer.dispatch(ids, ids, num_experts=EXPERTS)[3].num_sms == sms
    assert buffer.dispatch(ids, ids, num_experts=EXPERTS, num_sms=2)[3].num_sms == 2


@on_ranks("cpu_pair")
def test_a_timeout_that_the_caller_gives_applies(site):
    ids, cpu, gpu = Routing(site).own()[0], "num_cpu_timeout_secs", "num_gpu_timeout_secs"
    for kind, given in [
        (deep_ep.ElasticBuffer, {gpu: 1}),
        (deep_ep.EPBuffer, {cpu: 1}),
        (deep_ep.ElasticBuffer, {cpu: 30, gpu: 1}),
    ]:
        buffer = new_buffer(site, kind, **given if site.rank == 0 else {})
        if site.rank == 0:
            with pytest.raises(ferry_ep.errors.PeerTimeoutError, match="waited 1s for rank 1"):
                buffer.dispatch(ids, ids, num_experts=EXPERTS)
        torch.distributed.barrier()
    for given, seconds in [({}, None), ({gpu: 100}, 100), ({cpu: 1000}, 1000)]:
        assert new_buffer(site, **given)._rank._options.timeout == seconds
    with pytest.raises(ferry_ep.errors.FerryError, match=f"{gpu}: '2' is no positive number"):
        new_buffer(site, **{gpu: "2"})


@on_ranks(*EVERYWHERE)
def test_a_batch_above_the_buffers_maximum_is_served_if_the_host_waits(site):
    routing = Routing(site, tokens=(16, 200, 0, 3), topk=TOPK)
    ids, x = routing.own()[0], routing.data("x", HIDDEN)
    own, sizes = site.put(x[site.rank]), dict(num_max_tokens_per_rank=16, hidden=HIDDEN)
    for kind, options, expands in [
        (deep_ep.ElasticBuffer, sizes, False),
        (deep_ep.EPBuffer, sizes, True),
        (deep_ep.ElasticBuffer, dict(num_bytes=2 << 20), True),
    ]:
        buffer = kind(site.group, **options)
        rows, _, _, handle, _ = buffer.dispatch(own, ids, num_experts=EXPERTS, do_expand=expands)
        places = [place[:2] for place in routing.expanded(1)] if expands else routing.held()
        assert_same(rows, pick(x, places))
        assert_same(buffer.dispatch(own, handle=handle, do_expand=expands)[0], rows)
        most, origins = buffer.num_max_tokens_per_rank, handle.recv_src_metadata[:, :2].tolist()
        assert [(source, id - source * most) for id, source in origins] == routing.held()
        check_combine(buffer, routing, handle, len(rows))
    many = site.put(routing.ids[1])
    with pytest.raises(AssertionError, match="200 tokens, but .* is 70, and without do_cpu_sync"):
        new_buffer(site).dispatch(many, many, num_experts=EXPERTS, do_cpu_sync=False)


@on_ranks(*PAIRS)
def test_a_deferred_combine_reads_its_bias_at_the_wait_and_may_return_float32(site):
    buffer, routing = new_buffer(site, deep_ep.EPBuffer), Routing(site, tokens=(9, 20))
    ids = routing.own()[0]
    x = site.put(torch.full((len(ids), 8), 255).bfloat16())
    rows, _, _, handle, _ = buffer.dispatch(x, ids, num_experts=EXPERTS, do_expand=True)
    sums = (255.0 * (ids >= 0).sum(1, keepdim=True)).expand_as(x)
    for is_wide in (False, True):
        bias, options = torch.full_like(x, torch.nan), dict(use_fp32_output=is_wide)
        event = buffer.combine(
            rows * is_wide, handle, None, bias, 0, 0, None, True, defer_epilogue=True, **options
        )
        bias.fill_(0.25)
        assert_same(event.wait()[0], sums + 0.25 if is_wide else bias)
    for bias, more in [(None, 0), ((x, x), 510)]:
        y = buffer.combine(rows, handle, bias=bias, previous_event=buffer.capture(), **options)[0]
        assert_same(y, sums + more)


@on_ranks("cuda_pair")
def test_an_event_holds_the_inputs_if_they_are_not_to_be_recorded(site):
    with mock.patch.dict("os.environ", EP_AVOID_RECORD_STREAM="1"):
        buffer, routing = new_buffer(site), Routing(site)
    ids, x = routing.own()
    held = weakref.ref(x)
    rows, *_, event = buffer.dispatch(x, ids, num_experts=EXPERTS, async_with_compute_stream=True)
    del x
    assert held() is not None
    event.current_stream_wait(release_handle=True)
    assert held() is None
    assert_same(rows, pick(routing.weights, routing.held()))


@on_ranks("cpu_nodes")
def test_a_service_level_that_the_link_will_not_use_is_named(site):
    with pytest.warns(RuntimeWarning, match="service level 0, not 5. Set NCCL_IB_SL=5"):
        new_buffer(site, deep_ep.EPBuffer, sl_idx=5)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        new_buffer(site)
        with mock.patch.dict("os.environ", NCCL_IB_SL="5"):
            new_buffer(site, sl_idx=5)
