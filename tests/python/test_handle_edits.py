"""V2's calls with a handle that the caller has changed."""

import itertools

import pytest
import torch

from ferry_ep.errors import ArgumentError
from oracle import Routing, add, assert_same, generator, reals
from ranks import EVERYWHERE, PAIRS, on_ranks
from test_elastic import EXPERTS, HIDDEN, TOPK, new_buffer, sum_groups

# The rows of the `x` that an edited handle points into.
ROWS = 23


def new_handle(buffer, routing, **options):
    ids, options = routing.own()[0], dict(dict(do_expand=True, do_cpu_sync=False), **options)
    return buffer.dispatch(ids, ids, num_experts=EXPERTS, **options)[3]


def chosen_rows(routing, rank, source, token, is_once):
    """The row that `rank` gives each slot. With one rounding, only its own slots may have one."""
    options = dict(generator=generator("rows", routing.seed, rank, source, token), device="cpu")
    rows = torch.randint(-5, ROWS, (TOPK,), **options).tolist()
    is_own = [id >= 0 and routing.rank_of[id] == rank for id in routing.lists[source][token]]
    return [row if own or not is_once else -1 for row, own in zip(rows, is_own, strict=True)]


def edited_table(routing, is_once):
    rank = routing.site.rank
    rows = [chosen_rows(routing, rank, *place, is_once) for place in routing.held()]
    return routing.site.put(torch.tensor(rows, dtype=torch.int32))


def expected_results(buffer, routing, x, weights):
    site, is_once = routing.site, not buffer.allow_multiple_reduction
    sums = x[0].new_zeros(routing.tokens[site.rank], HIDDEN)
    returned = torch.zeros(len(sums), TOPK)
    for token, slots in enumerate(routing.lists[site.rank]):
        terms = {}
        for slot, expert in enumerate(slots):
            if expert < 0:
                continue
            rank = routing.rank_of[expert]
            rows = chosen_rows(routing, rank, site.rank, token, is_once)
            returned[token, slot] = weights[rank][rows[slot]] if rows[slot] >= 0 else 0
            summed = [x[rank][row] for row in ([rows[slot]] if is_once else rows) if row >= 0]
            terms[slot if is_once else rank] = (slot, rank, add(summed, sums[0]))
        terms = sorted(terms.values(), key=lambda term: term[0])
        if not is_once and buffer.num_scaleout_ranks > 1:
            terms = sum_groups(terms, lambda rank: site.nodes[rank])
        sums[token] = add([term[2] for term in terms], sums[0])
    return sums, returned


def all_inputs(site):
    x = [reals(("x", rank), ROWS, HIDDEN) for rank in range(site.ranks)]
    return x, [reals(("w", rank), ROWS, dtype=torch.float32) for rank in range(site.ranks)]


@pytest.mark.parametrize("multiple", [True, False])
@on_ranks(*EVERYWHERE)
def test_combine_follows_the_rows_in_the_metadata(site, multiple):
    buffer, (x, weights) = new_buffer(site, allow_multiple_reduction=multiple), all_inputs(site)
    for seed, (syncs, replaces) in enumerate(itertools.product([False, True], repeat=2)):
        routing = Routing(site, topk=TOPK, seed=seed)
        handle = new_handle(buffer, routing, do_cpu_sync=syncs)
        own = site.put(x[site.rank], weights[site.rank])
        event, table = buffer.capture(), edited_table(routing, not multiple)
        if replaces:
            handle.recv_src_metadata = handle.recv_src_metadata.clone()
        # Like a kernel of the caller's, `data` writes without torch's counting it.
        handle.recv_src_metadata.data[: len(table), 2:] = table
        handle.recv_src_metadata.data[len(table) :] = 1 << 30
        sums, returned, _ = buffer.combine(
            own[0], handle, own[1], previous_event=event if seed % 2 else None
        )
        expected = expected_results(buffer, routing, x, weights)
        assert_same(sums, expected[0])
        assert_same(returned, expected[1])


@pytest.mark.parametrize("multiple", [True, False])
@on_ranks(*PAIRS)
def test_reading_or_copying_a_handles_tensors_changes_nothing(site, multiple):
    buffer = new_buffer(site, allow_multiple_reduction=multiple)
    ids, weights = Routing(site, topk=TOPK, tokens=(9, 20)).own()
    ids[:, 1] = ids[:, 0]
    for expands in (False, True):
        options = dict(do_expand=expands, topk_weights=weights)
        rows, _, arrived, handle, _ = buffer.dispatch(weights, ids, num_experts=EXPERTS, **options)
        before = buffer.combine(rows, handle, arrived)[:2]
        for name in ("recv_src_metadata", "topk_idx", "psum_num_recv_tokens_per_scaleup_rank"):
            setattr(handle, name, getattr(handle, name).clone())
        for actual, expected in zip(buffer.combine(rows, handle, arrived)[:2], before, strict=True):
            assert_same(actual, expected)
        assert_same(buffer.dispatch(weights, handle=handle, **options)[0], rows)


@on_ranks(*PAIRS)
def test_ids_may_be_overwritten_and_a_handles_tensors_offloaded_or_dropped(site):
    buffer, routing = new_buffer(site), Routing(site, topk=TOPK, tokens=(9, 20))
    for expands in (False, True):
        ids, x = (tensor.clone() for tensor in routing.own())
        options = dict(num_experts=EXPERTS, do_expand=expands, do_handle_copy=False)
        rows, _, _, handle, _ = buffer.dispatch(x, ids, **options)
        sums = buffer.combine(rows, handle)[0]
        ids.copy_((ids + 5) % EXPERTS)
        assert handle.topk_idx is ids
        assert_same(buffer.combine(rows, handle)[0], sums)
        assert_same(buffer.dispatch(x, handle=handle, do_expand=expands)[0], rows)

        handle.topk_idx = routing.own()[0]
        for change in (lambda tensor: tensor.to("cpu", torch.int64), lambda _: None):
            for name in ("recv_src_metadata", "topk_idx", "psum_num_recv_tokens_per_scaleup_rank"):
                setattr(handle, name, change(getattr(handle, name)))
            assert_same(buffer.combine(rows, handle)[0], sums)
            assert_same(buffer.dispatch(x, handle=handle, do_expand=expands)[0], rows)


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
@on_ranks(*PAIRS)
def test_an_edit_that_cannot_be_followed_is_refused(site, mode):
    buffer = new_buffer(site, allow_multiple_reduction=False)
    routing = Routing(site, topk=TOPK, tokens=(9, 20))
    x, ids = site.put(torch.ones(1000, HIDDEN)), routing.own()[0]

    def write(name, index, value):
        return lambda handle: getattr(handle, name).__setitem__(index, value)

    def replace(name, value):
        return lambda handle: setattr(handle, name, value)

    metadata, ends = "recv_src_metadata", "psum_num_recv_tokens_per_scaleup_rank"
    with getattr(torch, mode)():
        for edit, words in [
            (write(metadata, (1, 3), 1000), r"metadata\[1, 3\] is 1000, but x has 1000 rows"),
            (write(metadata, (2, 0), 999), r"metadata\[2, 0\] is 999, but .* columns 2 and up"),
            (write(metadata, (2, 1), 7), r"metadata\[2, 1\] is 7"),
            (write(metadata, (slice(None), slice(2, None)), 0), "only a slot that had a row"),
            (replace(metadata, x), r"it is \[1000, 136\] of torch.float32, but must be \[140, 8\]"),
            (replace(metadata, []), "it is a list, not a tensor"),
            (write("topk_idx", (3, 2), 5), r"handle.topk_idx\[3, 2\] is 5"),
            (replace("topk_idx", (ids + 1) % EXPERTS), r"handle.topk_idx\[0, 0\] is"),
            (replace("topk_idx", ids[1:]), "handle.topk_idx: it is"),
            (write(ends, 1, 0), r"scaleup_rank\[1\] is 0"),
            (replace("num_experts", 32), "num_experts was 16, and is now 32"),
            (replace("num_max_tokens_per_rank", 1), "per_rank was 70, and is now 1"),
            (replace("do_expand", False), "do_expand was True, and is now False"),
            (replace("channel_linked_list", x), "channel_linked_list was None"),
        ]:
            handle = new_handle(buffer, routing)
            edit(handle)
            with pytest.raises(ArgumentError, match=words):
                buffer.combine(x, handle)

        for name in ("num_expanded_tokens", "expert_alignment"):
            setattr(handle := new_handle(buffer, routing), name, 7)
            with pytest.raises(ArgumentError, match=f"handle.{name} was .*, and is now 7"):
                buffer.dispatch(ids, handle=handle, do_expand=True)

        handle = new_handle(buffer, routing)
        rows = handle.recv_src_metadata[:, 2:]
        with pytest.raises(ArgumentError, match="but x has 1 rows"):
            buffer.combine(x[:1], handle)
        rows.clamp_(max=0)
        with pytest.raises(ArgumentError, match="only a combine with do_expand follows an edit"):
            buffer.dispatch(ids, handle=handle, do_expand=True)
        assert buffer.combine(x[:1], handle)[0][:, 0].tolist() == (ids >= 0).sum(1).tolist()


@on_ranks("cuda")
def test_a_graph_follows_the_edits_that_it_makes(site):
    buffer, graph, (x, weights) = new_buffer(site), torch.cuda.CUDAGraph(), all_inputs(site)
    ids, own = Routing(site, topk=TOPK).own()[0], site.put(x[site.rank], weights[site.rank])
    table = site.put(torch.zeros(4 * buffer.num_max_tokens_per_rank, TOPK, dtype=torch.int32))

    def step():
        options = dict(num_experts=EXPERTS, do_expand=True, do_cpu_sync=False)
        handle = buffer.dispatch(ids, ids, **options)[3]
        handle.recv_src_metadata[:, 2:] = table
        return buffer.combine(own[0], handle, own[1])[:2]

    step()
    with torch.cuda.graph(graph):
        results = step()
    for seed in range(2):
        routing = Routing(site, topk=TOPK, seed=seed)
        ids.copy_(routing.ids[site.rank])
        table[: len(routing.held())] = edited_table(routing, False)
        graph.replay()
        # A rank without tokens has no result to wait for, and would drop its buffer too early.
        torch.cuda.synchronize()
        expected = expected_results(buffer, routing, x, weights)
        assert_same(results[0], expected[0])
        assert_same(results[1], expected[1])
