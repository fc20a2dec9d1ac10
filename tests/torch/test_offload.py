import copy

import pytest
import torch
from torch import nn

import pserver
from pserver.torch import Embedding, Optimizer, offload
from pserver_trainer.torch import rows as row_chunks

from .helpers import Recommender, batch, close, weights

T = torch.tensor
SGD = pserver.SGD(lr=1)


def test_weights_and_sharing_are_kept(client, monkeypatch):
    monkeypatch.setattr(row_chunks, "_CHUNK_BYTES", 500)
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


@pytest.mark.parametrize("drop_in", [False, True])
def test_patterns_choose_modules_optimizers_and_options(client, drop_in):
    names = ["user", "item[1]", "item1", "item2", "place"]
    model = nn.ModuleDict({name: nn.Embedding(4, 2) for name in names})
    local = copy.deepcopy(model)
    offload(
        model,
        client,
        include=["item*", "user"],
        exclude="item[1]",
        optimizer={"item1": pserver.Adam(), "*": SGD},
        options={"*2": {"height": None, "wire_dtype": "float16"}, "*": {"height": 4, "tag": "mine"}},
        init=pserver.Uniform(1, 2),
        drop_in=drop_in,
    )
    assert client.tables() == ["item1", "item2", "user"]
    tables = [model[name].table for name in client.tables()]
    assert [(t.optimizer, t.height, t.tag) for t in tables] == [
        (pserver.Adam(), 4, "mine"),
        (SGD, None, "mine"),
        (SGD, 4, "mine"),
    ]
    close(model["item2"](T([3])), local["item2"](T([3])).half().float())
    assert (model["item2"](T([2**40])) >= 1).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"include": "usr*"}, r"include names \['usr\*'\]"),
        ({"optimizer": {"user": SGD}}, "'item' matches none of the patterns in optimizer"),
        ({"options": {"usr": {}}}, "options names"),
        ({"options": {"user": {"dim": 3}}}, r"options\['user'\] has 'dim'"),
        ({"options": {"item": {"height": 7}}}, "has 50 rows"),
        ({"options": {"placement": "hash"}}, "expected a dict such as"),
        ({"weight_limit": -1}, "weight_limit is -1"),
    ],
)
def test_bad_patterns_and_options_are_refused_before_any_table_is_made(client, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        offload(Recommender(), client, **{"optimizer": SGD} | arguments)
    assert client.tables() == []


def test_a_module_on_the_meta_device_takes_the_rows_of_init(client):
    init = pserver.Normal(seed=3)
    module = offload(nn.Embedding(5, 2, padding_idx=1, device="meta"), client, optimizer=SGD, init=init)
    assert module(torch.arange(5)).any(1).tolist() == [True, False, True, True, True]


@pytest.mark.parametrize(("first", "second"), [(7.0, 0.0), (0.0, 7.0)])
def test_rows_that_another_model_has_put_there_are_kept(client, caplog, first, second):
    models = [nn.Embedding.from_pretrained(torch.full((4, 1), value)) for value in (first, second)]
    module, _ = (offload(model, client, optimizer=SGD) for model in models)
    assert module(T([2])).item() == first and "has been filled already" in caplog.text


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_an_upload_that_was_cut_off_is_finished_by_the_next(shared_cluster, monkeypatch, mode):
    monkeypatch.setattr(row_chunks, "_CHUNK_BYTES", 36)
    addresses, local, assign = shared_cluster(2), nn.Embedding(10, 1), pserver.Table.assign

    def die_late(table, ids, values):
        if ids[0] == 9 and values[0] == local.weight[9]:
            raise KeyboardInterrupt
        assign(table, ids, values)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pserver.Table, "assign", lambda t, i, v: die_late(t, i, T(v)))
        with pserver.connect(addresses, mode=mode) as client:
            offload(copy.deepcopy(local), client, optimizer=SGD)
    with pserver.connect(addresses, mode=mode) as client:
        assert torch.equal(weights(offload(copy.deepcopy(local), client, optimizer=SGD)), local.weight)


def test_without_drop_in_a_stock_loop_is_warned_once_that_it_trains_no_table(client):
    model = offload(Recommender(), client, optimizer=SGD)
    with pytest.warns(UserWarning, match="gradients pile up.*drop_in=True") as warned:
        for step in range(5):
            model(*batch(step)).backward()
    assert len(warned) == 3
    with pytest.warns(UserWarning, match="leaves out the rows.*drop_in=True"):
        model.state_dict()
