"""What every rank sends and must get, in plain loops on the CPU. It shares no code with Ferry."""

import zlib

import torch


def generator(*key):
    return torch.Generator("cpu").manual_seed(zlib.crc32(repr(key).encode()))


def reals(key, *shape, dtype=torch.bfloat16):
    """Random values whose sizes differ widely, so that the order of a sum shows in its bits."""
    options = dict(generator=generator(key), device="cpu", dtype=torch.float32)
    normal = torch.randn(*shape, **options)
    span = 2 if dtype == torch.float16 else 12
    return (normal * (span * (2 * torch.rand(*shape, **options) - 1)).exp2()).to(dtype)


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), (
        actual.shape,
        expected.shape,
        actual.dtype,
        expected.dtype,
    )
    actual, expected = (
        t.detach().cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
        for t in (actual, expected)
    )
    assert torch.equal(actual, expected), (
        f"bytes {(actual != expected).nonzero()[:4].tolist()} differ"
    )


def add(terms, like):
    """One step of a sum: in order, in float32, and rounded once."""
    total = torch.zeros_like(like, dtype=torch.float32)
    for term in terms:
        total += term.float()
    return total.to(like.dtype)


class Routing:
    """All ranks' ids and weights. One slot in eight is unused, and so is all of token 3."""

    def __init__(self, site, tokens=(37, 0, 70, 9), experts=16, topk=4, seed=0, among=None):
        self.site, self.experts, self.topk, self.seed = site, experts, topk, seed
        self.tokens = [tokens[rank % len(tokens)] for rank in range(site.ranks)]
        self.rank_of = [
            rank for rank in range(site.ranks) for _ in range(rank, experts, site.ranks)
        ]
        self.local = [expert for expert in range(experts) if self.rank_of[expert] == site.rank]
        self.ids, self.weights = [], []
        for rank, count in enumerate(self.tokens):
            options = dict(generator=generator(seed, rank), device="cpu", dtype=torch.float32)
            weights, ids = torch.rand(count, among or experts, **options).topk(topk)
            ids[torch.rand(count, topk, **options) < 0.125] = -1
            ids[3:4] = -1
            self.ids.append(ids)
            self.weights.append(weights)
        self.lists = [ids.tolist() for ids in self.ids]

    def mask(self, ranks):
        """Expects nothing of those ranks or their experts. The ids to send are unchanged."""
        for rank, tokens in enumerate(self.lists):
            for slots in tokens:
                slots[:] = [-1 if {rank, self.rank_of[id]} & set(ranks) else id for id in slots]

    def own(self, id_type=torch.int64):
        return self.site.put(self.ids[self.site.rank].to(id_type), self.weights[self.site.rank])

    def data(self, name, columns, dtype=torch.bfloat16):
        """Each rank's rows. Elements of one byte are arbitrary bits."""
        if dtype.itemsize == 1:
            options = dict(dtype=torch.uint8, device="cpu")
            return [
                torch.randint(
                    256, (count, columns), generator=generator(name, self.seed, rank), **options
                ).view(dtype)
                for rank, count in enumerate(self.tokens)
            ]
        return [
            reals((name, self.seed, rank), count, columns, dtype=dtype)
            for rank, count in enumerate(self.tokens)
        ]

    def reaching(self, experts):
        """The sources and places of the tokens that name one of `experts`, in order."""
        return [
            (source, token)
            for source, ids in enumerate(self.lists)
            for token, slots in enumerate(ids)
            if set(slots) & set(experts)
        ]

    def held(self):
        return self.reaching(self.local)

    def expert_ranks(self, token):
        """The rank of each routed slot's expert, for one of this rank's tokens."""
        return [self.rank_of[expert] for expert in self.lists[self.site.rank][token] if expert >= 0]

    def counts(self):
        return [len(self.reaching([expert])) for expert in self.local]

    def local_ids(self):
        ids = pick(self.ids, self.held())
        return torch.where(
            torch.isin(ids, torch.tensor(self.local, device="cpu")), ids - self.local[0], -1
        )

    def expanded(self, alignment):
        """For each row, its source, token and slot, or `None` for padding."""
        rows = []
        for expert in self.local:
            rows += [
                (*at, self.lists[at[0]][at[1]].index(expert)) for at in self.reaching([expert])
            ]
            rows += [None] * (-len(rows) % alignment)
        return rows


def pick(per_rank, places):
    """`per_rank[source][token, ...]` for each place, or zeros for `None`."""
    first = next((place for place in places if place), (0, 0))
    result = per_rank[0].new_zeros((len(places), *per_rank[0].shape[len(first) - 1 :]))
    for row, place in enumerate(places):
        if place:
            result[row] = per_rank[place[0]][place[1:]]
    return result
