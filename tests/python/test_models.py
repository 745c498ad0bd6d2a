"""A group as a part of a model: how it is copied and saved, and what it says of itself."""

import copy
import io

import pytest
import torch

import deep_ep
import ferry_ep
from ranks import on_ranks
from test_group import check_gradients, layer


@on_ranks("cpu_pair")
def test_a_copy_of_a_model_shares_its_group_and_saving_says_what_to_do(site):
    model, elastic = torch.nn.Linear(2, 2), deep_ep.ElasticBuffer(site.group, num_bytes=2 << 20)
    for held in (elastic, deep_ep.Buffer(site.group), ferry_ep.Group()):
        model.group = held
        twin = copy.deepcopy(model)
        assert twin.group is held is copy.copy(held) and twin.weight is not model.weight
        with pytest.raises(TypeError, match=rf"pickle a {type(held).__name__}.*state_dict\(\)"):
            torch.save(model, io.BytesIO())
    check_gradients(site, lambda *inputs: layer(twin.group, *inputs))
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
