"""Tools that capture a graph are refused by name, and take the model after `onload`."""

import copy

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import pserver
from pserver.torch import Embedding, EmbeddingBag, EmbeddingCollection, offload, onload

from .helpers import Recommender, batch, close, table_of

T = torch.tensor
IDS = T([[1, 2], [3, 3]])
TOOLS = {
    "export": lambda model: torch.export.export(model, (IDS,)).module()(IDS),
    "strict export": lambda model: torch.export.export(model, (IDS,), strict=True).module()(IDS),
    "fullgraph": lambda model: torch.compile(model, fullgraph=True, backend="eager")(IDS),
    "trace": lambda model: torch.jit.trace(model, IDS)(IDS),
    "script": lambda model: torch.jit.script(model)(IDS),
    "fx": lambda model: torch.fx.symbolic_trace(model)(IDS),
    "make_fx": lambda model: make_fx(model)(IDS)(IDS),
    "vmap": lambda model: torch.func.vmap(model)(IDS),
    "grad": lambda model: torch.func.grad(lambda state: torch.func.functional_call(model, state, IDS).sum())(
        dict(model.named_parameters())
    ),
}


@pytest.mark.parametrize("drop_in", [False, True])
@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.filterwarnings("ignore")
def test_a_tool_is_sent_to_onload_and_then_works(client, tool, drop_in):
    torch._dynamo.reset()
    local = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 1))
    remote = offload(copy.deepcopy(local), client, optimizer=pserver.SGD(), drop_in=drop_in)
    with pytest.raises(Exception, match=r"pserver\.torch\.onload"):
        TOOLS[tool](remote)
    close(remote(IDS), local(IDS))
    close(TOOLS[tool](onload(remote)), TOOLS[tool](local))


def test_a_frozen_lookup_of_constant_ids_works_under_vmap(client):
    module = Embedding(table_of(client, weight := torch.randn(4, 2))).requires_grad_(False)
    close(torch.func.vmap(lambda x: x * module(T([1])))(T([1.0, 2.0])), T([[[1.0]], [[2.0]]]) * weight[1])


@pytest.mark.parametrize("drop_in", [False, True])
def test_onload_keeps_sharing_freezing_and_options(client, drop_in):
    local = Recommender().eval()
    local.user.requires_grad_(False).sparse = drop_in
    model = onload(offload(copy.deepcopy(local), client, optimizer=pserver.SGD(), drop_in=drop_in))
    assert (
        repr(model) == repr(local) and model.history.weight is model.item.weight and not model.user.training
    )
    assert [p.requires_grad for p in model.parameters()] == [False, True, True, True]
    assert type(model.user) is nn.Embedding and type(model.history) is nn.EmbeddingBag
    client.close()
    close(copy.deepcopy(model)(*batch(0)), local(*batch(0)), 0)


def test_onload_takes_collections_and_refuses_a_table_without_a_height(client):
    table = table_of(client, torch.randn(5, 2))
    model = EmbeddingCollection({"a": Embedding(table, padding_idx=1), "b": EmbeddingBag(table, "sum")})
    inputs = {"b": (T([1, 2, 3]), T([0, 2])), "a": IDS}
    expected = model(inputs)
    endless = nn.ModuleList([model, Embedding(client.table("endless", height=None, dim=2))])
    with pytest.raises(ValueError, match=r"table 'endless'.*client\.export"):
        onload(endless)
    close(torch.export.export(onload(model), (inputs,)).module()(inputs), expected)
