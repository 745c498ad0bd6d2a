"""`HybridEPBuffer` against plain torch, through the calls that Megatron-LM and torchtitan make."""

import inspect
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import deep_ep
from deep_ep.hybrid_ep_buffer import indices_to_map
from ferry_ep import _native, errors
from oracle import Routing, add, assert_same, pick, reals
from ranks import EVERYWHERE, PAIRS, on_ranks
from test_elastic import Operators, without_poison

HIDDEN, EXPERTS, TOPK, PAD = 24, 16, 4, 8


def new_buffer(site, experts=EXPERTS, tokens=70, **options):
    return deep_ep.HybridEPBuffer(site.group, HIDDEN, tokens, experts // site.ranks, **options)


class Layer:
    """A routing in its dense form, and what each call along it must return on this rank."""

    def __init__(self, site, pad=PAD, room=None, **options):
        self.site, self.routing = site, Routing(site, **{"topk": TOPK, **options})
        routing, self.pad = self.routing, pad
        self.x = routing.data("x", HIDDEN)
        # Every expert has a probability, also those that a token does not go to.
        self.probs = routing.data("probs", routing.experts, torch.float32)
        self.map = (routing.ids[site.rank][:, :, None] == torch.arange(routing.experts)).any(1)
        wanted = [self.rows_of(rank) for rank in range(site.ranks)]
        # By rank, the source, token and expert of each row that is kept, or `None` for padding.
        self.kept = [rows[:room] for rows in wanted]
        self.rows = self.kept[site.rank]
        self.drops = [room is not None and any(rows[room:]) for rows in wanted]

    def rows_of(self, rank):
        rows = []
        for expert in range(self.routing.experts):
            if self.routing.rank_of[expert] == rank:
                rows += [(*token, expert) for token in self.routing.reaching([expert])]
                rows += [None] * (-len(rows) % self.pad)
        return rows

    def own(self, per_rank):
        return self.site.put(per_rank[self.site.rank])

    def arguments(self):
        dense = dict(routing_map=self.site.put(self.map), probs=self.own(self.probs))
        return dict(hidden=self.own(self.x), pad_multiple=self.pad, **dense)

    def counts(self):
        return [sum(1 for row in self.rows if row and row[2] == id) for id in self.routing.local]

    def check_rows(self, actual, per_rank):
        """The rows past the last expert's padding are unspecified."""
        if per_rank[0].itemsize == 1:
            actual, per_rank = actual.view(torch.uint8), [x.view(torch.uint8) for x in per_rank]
        assert_same(
            actual[: len(self.rows)], pick(per_rank, [row and row[:2] for row in self.rows])
        )

    def check_probs(self, actual, per_rank):
        assert_same(
            actual[: len(self.rows)], pick(per_rank, self.rows) if self.rows else actual[:0]
        )
        assert not actual[len(self.rows) :].any()

    def check_dispatch(self, outputs):
        rows, probs, _, padded, handle = outputs
        self.check_rows(rows, self.x)
        self.check_probs(probs, self.probs)
        assert_same(padded, torch.tensor([count + -count % self.pad for count in self.counts()]))
        assert_same(handle[-1], torch.tensor([self.drops[self.site.rank]]).int())
        assert_same(handle[3], torch.tensor([len(self.routing.held())]).int())
        assert_same(handle[7], torch.tensor(self.counts()).int())

    def results(self, rank, rows):
        """What the experts of `rank` return. Rows without a token are NaN, and must not count."""
        results = reals(("results", self.routing.seed, rank), rows, HIDDEN)
        values = reals(("values", self.routing.seed, rank), rows, dtype=torch.float32)
        unused = [row for row in range(rows) if not any(self.kept[rank][row : row + 1])]
        results[unused], values[unused] = torch.nan, torch.nan
        return results, values

    def check_combine(self, outputs, rows=None):
        """Sums are rounded on each expert rank, then on each node, and then here."""
        site, sums = self.site, torch.zeros_like(self.x[self.site.rank])
        dense, terms = torch.zeros_like(self.probs[site.rank]), [{} for _ in sums]
        for rank, kept in enumerate(self.kept):
            results, values = self.results(rank, len(kept) if rows is None else rows)
            for row, place in enumerate(kept):
                if place and place[0] == site.rank:
                    dense[place[1:]] = values[row]
                    on_node = terms[place[1]].setdefault(site.nodes[rank], {})
                    on_node.setdefault(rank, []).append(results[row])
        for like, nodes in zip(sums, terms, strict=True):
            by_node = [[add(rows, like) for rows in ranks.values()] for ranks in nodes.values()]
            like.copy_(add([add(partials, like) for partials in by_node], like))
        assert_same(outputs[0], sums)
        assert_same(outputs[1], dense)

    def round_trip(self, buffer, outputs, rows=None):
        """Checks a dispatch's `outputs`, and then the calls of a backward pass along its handle."""
        self.check_dispatch(outputs)
        handle, count = outputs[-1], len(outputs[0])
        assert count == (len(self.rows) if rows is None else rows)
        results, values = self.site.put(*self.results(self.site.rank, count))
        combined = buffer.combine_with_unpermute(hidden=results, probs=values, handle=handle)
        self.check_combine(combined, rows)
        alone = buffer.combine_with_unpermute(hidden=results, handle=handle, pad_multiple=self.pad)
        assert_same(alone[0], combined[0])
        gradient = self.routing.data("gradient", HIDDEN)
        again = buffer.dispatch_with_permute(
            hidden=self.own(gradient), handle=handle, num_permuted_tokens=torch.tensor(count)
        )
        self.check_rows(again[0], gradient)
        assert (alone[1], *again[1:4]) == (None,) * 4


@on_ranks(*EVERYWHERE)
def test_exact_sizes_forwards_and_backwards(site):
    buffer = new_buffer(site)
    for seed, pad in enumerate([PAD, 1]):
        layer = Layer(site, pad, seed=seed)
        arguments = layer.arguments() | dict(pad_multiple=pad if pad > 1 else None)
        outputs = buffer.dispatch_with_permute(**arguments)
        assert outputs[3].device.type == "cpu" and outputs[2] is None
        assert site.device == "cpu" or outputs[3].is_pinned()
        layer.round_trip(buffer, outputs)


@on_ranks(*EVERYWHERE)
def test_rows_beyond_the_room_are_dropped_and_flagged(site):
    buffer, seen = new_buffer(site), []
    # Most tokens go to the first half of the ranks.
    for room, non_blocking in [(0, True), (96, True), (400, True), (96, False)]:
        layer = Layer(site, room=room, among=10)
        outputs = buffer.dispatch_with_permute(
            **layer.arguments(), num_permuted_tokens=room, non_blocking=non_blocking
        )
        assert outputs[3].device.type == (site.device if non_blocking else "cpu")
        assert outputs[-1][-1].device.type == site.device
        layer.round_trip(buffer, outputs, room)
        seen.append(sum(layer.drops))
    assert seen == [3, 2, 0, 2]


@on_ranks("cpu", "cpu_nodes", "cuda")
def test_ids_give_the_bits_of_their_map(site):
    buffer, layer = new_buffer(site), Layer(site, topk=7)
    ids, arguments = layer.routing.own()[0], layer.arguments()
    by_slot = arguments["probs"].gather(1, ids.clamp(min=0))
    del arguments["routing_map"]
    for more in [
        dict(topk_idx=ids.short()),
        dict(topk_idx=ids.flip(1), topk_weights=by_slot.flip(1), probs=None),
        dict(topk_idx=torch.cat([ids, ids], 1).int()),
    ]:
        outputs = buffer.dispatch_with_permute(**arguments | more, num_of_experts=EXPERTS)
        assert outputs[-1][9].topk == more["topk_idx"].shape[1]
        layer.round_trip(buffer, outputs)


@on_ranks("cpu", "cpu_nodes", "cuda")
def test_fp8_rows_and_new_probs_follow_a_handle(site):
    buffer, layer = new_buffer(site, use_fp8=True), Layer(site)
    layer.x = layer.routing.data("x", HIDDEN, torch.float8_e4m3fn)
    scales = layer.routing.data("scales", 3, torch.float32)
    outputs = buffer.dispatch_with_permute(**layer.arguments(), scaling_factor=layer.own(scales))
    layer.check_dispatch(outputs)
    layer.check_rows(outputs[2], scales)

    probs, ids = layer.routing.data("other", EXPERTS, torch.float32), layer.routing.own()[0]
    by_slot = dict(topk_idx=ids, topk_weights=layer.own(probs).gather(1, ids.clamp(min=0)))
    # A handle whose tensors went through autograd's hooks has copies of them.
    handle = tuple(it.clone() if torch.is_tensor(it) else it for it in outputs[-1])
    for given in [dict(probs=layer.own(probs)), by_slot]:
        again = buffer.dispatch_with_permute(
            hidden=layer.own(layer.x), scaling_factor=layer.own(scales), handle=handle, **given
        )
        layer.check_rows(again[0], layer.x)
        layer.check_probs(again[1], probs)
        layer.check_rows(again[2], scales)


def test_indices_to_map():
    ids, weights = torch.tensor([[2, -1, 2], [0, 3, -1]]), torch.tensor([[1, 2, 4], [8, 16, 32]])
    routing_map, probs = indices_to_map(ids.short(), weights.bfloat16(), 2, 4)
    assert_same(routing_map, torch.tensor([[0, 0, 1, 0], [1, 0, 0, 1]]).bool())
    assert_same(probs, torch.tensor([[0, 0, 5, 0], [8, 0, 0, 16]]).float())
    assert indices_to_map(ids, None, 2, 4)[1] is None
    with pytest.raises(errors.ArgumentError, match="has 2 tokens, but num_of_tokens is 3"):
        indices_to_map(ids, weights, 3, 4)


@on_ranks(*PAIRS)
def test_a_map_gets_no_more_slots_than_it_can_need(site):
    def slots(experts, routing_map):
        hidden = site.put(torch.ones(3, HIDDEN))
        outputs = buffer.dispatch_with_permute(
            hidden=hidden, routing_map=routing_map, num_of_experts_per_rank=experts // 2
        )
        copies = buffer.combine_with_unpermute(hidden=outputs[0], handle=outputs[-1])[0]
        assert_same(copies[:, 0], routing_map.sum(1).float())
        return outputs[-1][9].topk

    buffer, ids = new_buffer(site), site.put(torch.tensor([[0, 9], [3, 15], [8, 1]]))
    routing_map = indices_to_map(ids, None, 3, 64)[0]
    assert (slots(64, routing_map), slots(64, routing_map.clone())) == (2, 32)
    routing_map[0, 32:62] = True
    assert slots(64, routing_map) == 32
    assert slots(16, routing_map[:, :16]) == 16


@on_ranks(*EVERYWHERE)
def test_a_token_with_more_than_32_experts_is_named_on_every_rank(site):
    buffer, routing_map = new_buffer(site, experts=64), torch.zeros(3, 64, dtype=torch.bool)
    routing_map[2, : 32 + (site.rank == 1)] = True
    words = "on rank 1, token 2 has 33 experts, but a token may have at most 32"
    with pytest.raises(errors.FerryError, match=words) as raised:
        buffer.dispatch_with_permute(
            hidden=site.put(torch.ones(3, HIDDEN)), routing_map=site.put(routing_map)
        )
    dist.barrier()
    assert isinstance(raised.value, errors.ArgumentError if site.rank == 1 else errors.PeerError)


@on_ranks(*PAIRS)
def test_a_rank_has_room_for_its_peers_batches(site):
    """Megatron-LM gives the constructor each rank's own first batch."""
    buffer = new_buffer(site, experts=2, tokens=(600, 0)[site.rank])
    config = buffer.configurer.buffer_config
    assert buffer.group is site.group
    assert (config.hidden_dim, config.num_of_experts_per_rank) == (HIDDEN, 1)
    for tokens, most in [((600, 0), 640), ((700, 700), 704)]:
        _, _, _, counts, handle = buffer.dispatch_with_permute(
            hidden=site.put(torch.ones(tokens[site.rank], 1)),
            routing_map=site.put(torch.ones(tokens[site.rank], 2).bool()),
            num_permuted_tokens=2000,
            non_blocking=True,
        )
        assert (counts.tolist(), handle[-1].item()) == ([sum(tokens)], 0)
        assert config.max_num_of_tokens_per_rank == most


@on_ranks("cpu_pair")
def test_tuning_arguments_limit_the_sms(site):
    sms = dict(num_sms_dispatch_api=6, num_sms_combine_api=4, num_sms_preprocessing_api=3)
    buffer = new_buffer(site, **sms, num_blocks_permute=10, num_blocks_unpermute=20)
    for is_fused, expected in [(False, [3, 6, 4]), (True, [3, 16, 24])]:
        with (
            mock.patch.object(_native, "gather_routing", wraps=_native.gather_routing) as gather,
            mock.patch.object(_native, "Plan", wraps=_native.Plan) as plan,
            mock.patch.object(_native, "combine_probs", wraps=_native.combine_probs) as combine,
        ):
            rows, probs, _, _, handle = buffer.dispatch_with_permute(
                **Layer(site).arguments(), fuse_permute_dispatch=is_fused
            )
            buffer.combine_with_unpermute(
                hidden=rows, probs=probs, handle=handle, fuse_unpermute_combine=is_fused
            )
        assert [call.call_args.args[1][1] for call in (gather, plan, combine)] == expected


def test_megatron_finds_what_it_probes_for():
    import hybrid_ep_cpp

    assert hasattr(hybrid_ep_cpp.HybridEpConfigInstance(), "topk")
    for method, name in [
        (deep_ep.HybridEPBuffer.__init__, "enable_custom_allgather"),
        (deep_ep.HybridEPBuffer.dispatch_with_permute, "fuse_permute_dispatch"),
    ]:
        assert name in inspect.signature(method).parameters


@on_ranks("cpu_pair", "cpu_nodes")
def test_bad_arguments_are_named_and_the_buffer_goes_on(site):
    buffer, layer = new_buffer(site), Layer(site, tokens=(5,))
    good = layer.arguments()
    rows, probs, _, _, handle = buffer.dispatch_with_permute(**good)
    ids, again = layer.routing.own()[0], dict(handle=handle, routing_map=None)
    for words, changes in [
        ("needs routing_map or topk_idx", dict(routing_map=None)),
        ("its dtype is torch.uint8, not bool", dict(routing_map=good["routing_map"].byte())),
        (r"has 16 experts, but \d ranks with 3 each", dict(num_of_experts_per_rank=3)),
        ("num_of_experts is 15, but", dict(num_of_experts=15)),
        ("has 5 tokens, but hidden has 4", dict(hidden=good["hidden"][:4])),
        ("probs: its dtype is f64", dict(probs=good["probs"].double())),
        (r"probs: its shape is \[5, 3\]", dict(probs=good["probs"][:, :3])),
        ("probs: it is a list", dict(probs=[])),
        ("they need topk_idx", dict(probs=None, topk_weights=ids.float())),
        ("top-k is 36", dict(routing_map=None, topk_idx=ids.repeat(1, 9))),
        ("needs num_permuted_tokens", dict(non_blocking=True)),
        ("12, which is no multiple", dict(non_blocking=True, num_permuted_tokens=12)),
        ("num_permuted_tokens is -1", dict(num_permuted_tokens=-1)),
        ("pad_multiple: 1.5 is not an integer", dict(pad_multiple=1.5)),
        ("hidden cannot be torch.bfloat16", dict(use_fp8=True)),
        ("needs scaling_factor", dict(use_fp8=True, hidden=good["hidden"].byte())),
        ("pad_multiple is 4, but the handle's is 8", again | dict(pad_multiple=4)),
        ("num_permuted_tokens is 999, but the handle's", again | dict(num_permuted_tokens=999)),
        ("4 tokens, but the handle has 5", again | dict(hidden=good["hidden"][:4])),
    ]:
        with pytest.raises(errors.ArgumentError, match=words):
            buffer.dispatch_with_permute(**good | changes)
    for words, changes in [
        ("handle: it must be one", dict(handle=None)),
        ("hidden: its shape is", dict(hidden=rows[1:])),
        ("probs: its shape is", dict(probs=probs[1:])),
        ("probs: its dtype is", dict(probs=probs.double())),
    ]:
        with pytest.raises(errors.ArgumentError, match=words):
            buffer.combine_with_unpermute(**dict(hidden=rows, handle=handle) | changes)
    with pytest.raises(errors.UnsupportedError, match="only dispatch_with_permute"):
        buffer.dispatch(**good)
    with pytest.raises(errors.FerryError, match="num_sms_combine_api is 0"):
        new_buffer(site, num_sms_combine_api=site.rank)
    layer.round_trip(buffer, buffer.dispatch_with_permute(**good))


def training_step(buffer, arguments, results, values, gradient):
    """The four calls of a layer's forward and backward pass, with fixed sizes."""
    outputs = buffer.dispatch_with_permute(
        **arguments, num_permuted_tokens=len(results), non_blocking=True
    )
    handle = outputs[-1]
    buffer.combine_with_unpermute(hidden=results, handle=handle)
    again = buffer.dispatch_with_permute(hidden=gradient, handle=handle)[0]
    return (
        outputs,
        again,
        buffer.combine_with_unpermute(hidden=results, probs=values, handle=handle),
    )


@on_ranks(*PAIRS)
def test_a_training_step_runs_no_operator_of_torch(site):
    buffer, layer = without_poison(new_buffer(site)), Layer(site, room=96)
    arguments, results = layer.arguments(), site.put(*layer.results(site.rank, 96))
    with Operators() as seen:
        training_step(buffer, arguments, *results, arguments["hidden"])
    assert [name for name in seen.names if "empty" not in name] == []


@on_ranks("cuda", "cuda_nodes")
def test_a_graph_replays_on_new_routing_with_and_without_overflow(site):
    buffer, graph, room = new_buffer(site), torch.cuda.CUDAGraph(), 160
    layer, seen = Layer(site, room=room), []
    arguments, results = layer.arguments(), site.put(*layer.results(site.rank, room))
    gradient = layer.own(layer.x)
    training_step(buffer, arguments, *results, gradient)
    with torch.cuda.graph(graph):
        outputs, again, combined = training_step(buffer, arguments, *results, gradient)
    for seed, among in enumerate([None, 5, None]):
        layer = Layer(site, room=room, seed=seed, among=among)
        gradients = layer.routing.data("gradient", HIDDEN)
        for name in ("hidden", "routing_map", "probs"):
            arguments[name].copy_(layer.arguments()[name])
        new = (*layer.results(site.rank, room), gradients[site.rank])
        for tensor, values in zip((*results, gradient), new, strict=True):
            tensor.copy_(values)
        graph.replay()
        layer.check_dispatch(outputs)
        layer.check_rows(again, gradients)
        layer.check_combine(combined, room)
        seen.append(sum(layer.drops))
    assert seen == [0, 1, 0]


class Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(context, x, probs, routing_map, buffer, handles):
        rows, weights, _, _, handle = buffer.dispatch_with_permute(
            hidden=x,
            routing_map=routing_map,
            probs=probs,
            num_permuted_tokens=96,
            non_blocking=True,
        )
        context.buffer, context.handle = buffer, handle
        handles.append(handle)
        return rows, weights

    @staticmethod
    def backward(context, rows, weights):
        sums = context.buffer.combine_with_unpermute(
            hidden=rows, probs=weights, handle=context.handle
        )
        return *sums, None, None, None


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(context, rows, buffer, handle):
        context.buffer, context.handle = buffer, handle
        return buffer.combine_with_unpermute(hidden=rows, handle=handle)[0]

    @staticmethod
    def backward(context, gradient):
        rows = context.buffer.dispatch_with_permute(hidden=gradient, handle=context.handle)[0]
        return rows, None, None


@on_ranks(*PAIRS)
def test_gradients_with_a_graph_for_each_pass(site):
    """On a GPU, as Megatron-LM's graphs of a layer: the backward one follows the other's handle."""

    def experts(x, probs, routing_map):
        handles = []
        rows, weights = Dispatch.apply(x, probs, routing_map, buffer, handles)
        return Combine.apply(rows * weights[:, None], buffer, handles[0])

    def inputs(layer):
        # Small integers make every sum exact.
        x, probs = (it[site.rank].float().clamp(-4, 4).round() for it in (layer.x, layer.probs))
        return *(it.requires_grad_() for it in site.put(x, probs)), site.put(layer.map)

    buffer, shapes, seen = new_buffer(site), dict(pad=1, room=96, tokens=(30, 17)), []
    if site.device == "cuda":
        experts = torch.cuda.make_graphed_callables(experts, inputs(Layer(site, **shapes)))
    for seed, among in enumerate([None, 8, None]):
        layer = Layer(site, **shapes, seed=seed, among=among)
        x, probs, routing_map = inputs(layer)
        is_kept = torch.zeros_like(layer.map)
        for row in sum(layer.kept, []):
            if row[0] == site.rank:
                is_kept[row[1:]] = True
        actual = experts(x, probs, routing_map)
        expected = x * (probs * site.put(is_kept)).sum(1, keepdim=True)
        assert torch.equal(actual, expected)
        gradients = [torch.autograd.grad(y.sum(), (x, probs)) for y in (actual, expected)]
        assert all(map(torch.equal, *gradients))
        seen.append(any(layer.drops))
    assert seen == [False, True, False]


@on_ranks("cuda_pair")
def test_a_graph_refuses_a_dispatch_that_waits(site):
    buffer, arguments = new_buffer(site), Layer(site).arguments()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        arguments["hidden"].add_(1)
        with pytest.raises(errors.ArgumentError, match="only with non_blocking or a handle"):
            buffer.dispatch_with_permute(**arguments)
