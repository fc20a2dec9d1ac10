import copy

import pytest
import torch
from torch import nn

import pserver
from pserver.torch import Embedding, Optimizer, offload
from pserver_trainer.torch import offloading

from .helpers import Recommender, batch, close, weights

T = torch.tensor
SGD = pserver.SGD(lr=1)


def test_weights_and_sharing_are_kept(client, monkeypatch):
    monkeypatch.setattr(offloading, "_CHUNK_BYTES", 500)
    model = Recommender(torch.float64).eval()
    model.again = nn.ModuleDict({"user": model.user})
    local = copy.deepcopy(model)
    assert offload(model, client, optimizer=SGD, prefix="m/") is model
    assert model.history.table is model.item.table and model.again["user"] is model.user
    assert (model.user.table.name, model.item.num_embeddings, model.user.training) == ("m/user", 50, False)
    assert torch.equal(weights(model.item), local.item.weight)
    assert list(model.state_dict()) == ["head.weight", "head.bias"]
    close(model(*batch(0)), local(*batch(0)), 1e-12)


def test_a_padding_row_that_is_not_zeros_is_kept_and_not_trained(client):
    module = offload(
        nn.Embedding.from_pretrained(torch.ones(2, 1), False, padding_idx=0), client, optimizer=SGD
    )
    (rows := module(T([0, 1]))).sum().backward()
    Optimizer(client, module).step()
    assert rows.tolist() == [[1], [1]] and weights(module).tolist() == [[1], [0]]


def test_frozen_weights_and_bag_options_are_kept(client):
    options = {"mode": "sum", "include_last_offset": True, "padding_idx": 1}
    local, inputs = (
        nn.EmbeddingBag.from_pretrained(torch.randn(4, 2), **options),
        (T([1, 2, 3]), T([0, 2, 3])),
    )
    rows = offload(copy.deepcopy(local), client, optimizer=SGD)(*inputs)
    close(rows, local(*inputs))
    assert not rows.requires_grad


@pytest.mark.parametrize("mode", ["async", "sync", "read"])
def test_a_later_process_keeps_the_trained_rows(shared_cluster, mode, caplog):
    addresses = shared_cluster(2)
    with pserver.connect(addresses) as first:
        module = offload(nn.Embedding(4, 2), first, optimizer=SGD)
        module(T([1])).sum().backward()
        Optimizer(first, module).step()
        trained = weights(module)
    with pserver.connect(addresses, mode=mode) as second:
        rows = offload(nn.Embedding(4, 2), second, optimizer=SGD)(torch.arange(4))
    assert torch.equal(rows, trained) and rows.requires_grad == (mode != "read")
    assert ("keeps its rows" in caplog.text) == (mode != "read")


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


def hooked(model):
    module = nn.Embedding(4, 2)
    module.register_forward_hook(lambda *_: None)
    return module


def tied(model):
    module = nn.Embedding(4, 2)
    module.weight = model["head"].weight
    return module


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda _: nn.Embedding(4, 2, max_norm=1), "max_norm"),
        (lambda _: nn.Embedding(4, 2, scale_grad_by_freq=True), "scale_grad_by_freq"),
        (lambda _: nn.EmbeddingBag(4, 2, mode="max"), "mode='max'"),
        (lambda _: nn.Embedding(4, 2).half(), "torch.float16"),
        (lambda _: nn.Embedding(4, 2, device="meta"), "meta device"),
        (lambda _: Scaled(4, 2), "Scaled with code of its own"),
        (lambda _: nn.utils.parametrizations.weight_norm(nn.Embedding(4, 2)), "ParametrizedEmbedding"),
        (hooked, "hooks"),
        (tied, "shares its weight with 'head.weight'"),
        (lambda model: nn.Embedding.from_pretrained(model["head"].weight.data), "shares its weight"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_anything_changes(client, make, message):
    model = nn.ModuleDict({"good": nn.Embedding(4, 2), "head": nn.Linear(2, 4)})
    model["odd"] = odd = make(model)
    with pytest.raises(ValueError, match=rf"module 'odd' .*{message}.*exclude=\['odd'\]"):
        offload(model, client, optimizer=SGD)
    assert type(model["good"]) is nn.Embedding
    with pytest.raises(pserver.TableNotFound):
        client.table("good")
    offload(model, client, optimizer=SGD, exclude=["odd"])
    assert isinstance(model["good"], Embedding) and model["odd"] is odd


def test_bad_arguments_are_refused(client):
    model = Recommender()
    with pytest.raises(TypeError, match=r"pserver\.Adagrad"):
        offload(model, client, optimizer=torch.optim.SGD)
    with pytest.raises(ValueError, match=r"exclude names \['usr'\]"):
        offload(model, client, optimizer=SGD, exclude="usr")
    with pytest.raises(ValueError, match=r"shares its weight with 'history\.weight'"):
        offload(model, client, optimizer=SGD, exclude="history")
    with pytest.raises(ValueError, match=r"no nn\.Embedding"):
        offload(model.head, client, optimizer=SGD)
