"""Tables in 16 bits, on the disk tier and with RowwiseAdam, through each of the adapter's ways to make one."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn

import pserver
from pserver.torch import Embedding, EmbeddingBag, EmbeddingCollection, Optimizer, offload, onload
from pserver_trainer.torch import rows as row_chunks

from .drop_in.twins import drop_in, sgd
from .helpers import Recommender, batch, close, table_of, weights

T = torch.tensor
RULE = pserver.RowwiseAdam(lr=0.125)


@pytest.fixture(params=["bfloat16", "float16"])
def storage(request):
    return request.param


def stored_as(storage, **more):
    return {"*": {"storage_dtype": storage, **more}}


def rounded(values, storage):
    return values.detach().to(getattr(torch, storage)).to(values.dtype)


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0, 0.99)])
@pytest.mark.parametrize("way", ["module", "bag", "collection", "offload", "drop-in"])
def test_every_way_to_train_gives_the_bits_of_plain_pushes(client, storage, way, betas):
    rule, local = pserver.RowwiseAdam(lr=0.125, betas=betas), nn.Embedding(12, 4)
    first = local.weight.detach().clone()
    steps = [(torch.randperm(12)[:5], torch.randn(5, 4)) for _ in range(4)]

    # The rounding depends on the table's name, so the two tables take turns under one.
    table = table_of(client, first, "weight", rule, storage_dtype=storage)
    for step, (ids, gradient) in enumerate(steps):
        client.push({table: (ids.numpy(), gradient.numpy())}, lr=rule.lr / 2**step)
    expected = T(table.to_dense())
    client.drop_table("weight")

    if way in ("offload", "drop-in"):
        model = offload(local, client, optimizer=rule, options=stored_as(storage), drop_in=way == "drop-in")
    else:
        table = table_of(client, first, "weight", rule, storage_dtype=storage)
        model = EmbeddingBag(table, "sum") if way == "bag" else Embedding(table)
    holder = EmbeddingCollection({"f": model}) if way == "collection" else model
    optimizer = sgd(holder, lr=1) if way == "drop-in" else Optimizer(client, holder, wait=False)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for ids, gradient in steps:
        model.prefetch(ids[:, None])
        rows = holder({"f": ids[:, None]})["f"] if way == "collection" else model(ids[:, None])
        assert rows.dtype == torch.float32
        optimizer.zero_grad()
        rows.backward(gradient.view_as(rows))
        optimizer.step()
        schedule.step()
    assert model.table.storage_dtype == storage and not torch.equal(expected, rounded(first, storage))
    close(weights(model), expected, 0)
    close(onload(model).weight.detach(), expected, 0)


@pytest.mark.parametrize("is_drop_in", [False, True])
def test_options_and_rules_reach_only_the_tables_that_they_name(client, storage, is_drop_in):
    local = Recommender()
    model = offload(
        copy.deepcopy(local),
        client,
        optimizer={"item": RULE, "*": pserver.Adam()},
        options={"history": {"storage_dtype": storage, "tier": "memory"}},
        drop_in=is_drop_in,
    )
    item, user = client.table("item"), client.table("user")
    assert (item.storage_dtype, item.optimizer) == (storage, RULE)
    assert (user.storage_dtype, user.optimizer) == (None, pserver.Adam())
    close(weights(model.item), rounded(local.item.weight, storage), 0)
    close(weights(model.user), local.user.weight.detach(), 0)


def test_the_disk_tier_needs_shards_that_have_a_folder_for_it(client):
    model = Recommender()
    with pytest.raises((ValueError, pserver.PServerError), match="--disk-dir"):
        offload(model, client, optimizer=RULE, options={"*": {"tier": "disk"}})
    assert type(model.user) is nn.Embedding


@pytest.mark.parametrize("is_drop_in", [False, True])
@pytest.mark.parametrize("storage", [None, "bfloat16"])
def test_the_disk_tier_changes_no_bit(shared_cluster, tmp_path_factory, storage, is_drop_in):
    local, results = Recommender(), []
    for tier in ("memory", "disk"):
        addresses = shared_cluster(2, "--disk-dir", str(tmp_path_factory.getbasetemp() / "rows"))
        with pserver.connect(addresses) as client:
            settings = {"optimizer": RULE, "options": stored_as(storage, tier=tier), "drop_in": is_drop_in}
            model = offload(copy.deepcopy(local), client, **settings)
            assert client.table("item").tier == tier
            uploaded = weights(model.item)
            close(weights(offload(Recommender(), client, **settings).item), uploaded, 0)
            train(model, sgd(model) if is_drop_in else Optimizer(client, model), range(3))
            assert not torch.equal(weights(model.item), uploaded)
            if is_drop_in:
                model.user.weight.data[3] = 0.1
                model.load_state_dict(model.state_dict())
            results.append(dict(onload(model).state_dict()))
    close(*results, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"storage_dtype": torch.int8}, r"storage_dtype is torch.int8, expected .*'bfloat16'"),
        ({"tier": "ssd"}, r"tier is 'ssd', expected .*'disk'"),
    ],
)
def test_a_wrong_choice_is_refused_with_the_right_ones(client, options, message):
    model = Recommender()
    with pytest.raises(ValueError, match=message):
        offload(model, client, optimizer=RULE, options={"*": options})
    assert type(model.user) is nn.Embedding and not client.tables()


def test_a_weight_past_float16_is_refused_and_the_model_stays_local(client):
    model = nn.Sequential(nn.Embedding.from_pretrained(T([[1.0], [1e5]])))
    with pytest.raises(ValueError, match=r"id 1 is given 100000.*use a wider storage_dtype"):
        drop_in(model, client, options=stored_as("float16"))
    assert type(model[0]) is nn.Embedding


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
def test_an_upload_that_was_cut_off_is_finished_by_the_next(client, monkeypatch, storage, dtype):
    monkeypatch.setattr(row_chunks, "_CHUNK_BYTES", 48)
    values, assign = torch.arange(1, 11).to(dtype)[:, None], pserver.Table.assign

    def die_before_the_last_row(table, ids, rows):
        if rows[-1] == 10:
            raise KeyboardInterrupt
        assign(table, ids, rows)

    def run():
        local = nn.Embedding.from_pretrained(values)
        return offload(local, client, optimizer=RULE, options=stored_as(storage))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pserver.Table, "assign", die_before_the_last_row)
        run()
    close(weights(run()), values, 0)


def test_a_finished_upload_that_ends_in_zeros_is_not_made_again(client, storage):
    for first in (1.0, 2.0):
        local = nn.Embedding.from_pretrained(T([[first], [0.0]]))
        module = offload(local, client, optimizer=RULE, options=stored_as(storage))
    assert weights(module).tolist() == [[1], [0]]


def test_after_a_write_the_weight_shows_what_the_shards_store(client, storage):
    module, values = drop_in(nn.Embedding(6, 4), client, options=stored_as(storage)), torch.randn(6, 4)
    with torch.no_grad():
        module.weight.copy_(values)
        module.weight[2] = values[2] = 0.1
    close(weights(module), rounded(values, storage), 0)
    close(module.weight.detach().clone(), rounded(values, storage), 0)


def test_a_write_past_float16_changes_nothing(client):
    module = drop_in(nn.Embedding(3, 2), client, options=stored_as("float16"))
    before = weights(module)
    with pytest.raises(ValueError, match="use a wider storage_dtype"):
        module.weight.data[1] = 1e5
    close(module.weight.detach().clone(), before, 0)


def test_a_model_in_16_bits_keeps_its_dtype_and_its_bits(client, storage):
    local = nn.Embedding(6, 4, dtype=getattr(torch, storage))
    module = drop_in(copy.deepcopy(local), client, options=stored_as(storage))
    close(module(T([1, 5])), local(T([1, 5])), 0)
    close(onload(module).weight, local.weight, 0)


def test_a_table_on_the_meta_device_starts_from_init(client, storage):
    with torch.device("meta"):
        local = nn.Embedding(6, 4, padding_idx=0)
    module = drop_in(local, client, init=pserver.Normal(1), options=stored_as(storage))
    found = weights(module)
    assert torch.equal(found, rounded(found, storage)) and found[1:].all() and not found[0].any()


def test_onload_refuses_a_table_that_is_larger_than_the_machine(client):
    table = client.table("t", height=2**44, dim=64, storage_dtype="bfloat16", expire_after=10)
    model = nn.Sequential(Embedding(table))
    with pytest.raises(MemoryError, match=r"table 't': as a weight it takes .* client\.export"):
        onload(model)
    assert model[0].table is table


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(*batch(step)).backward()
        optimizer.step()


def test_state_dicts_pass_between_a_local_model_and_one_in_16_bits(client, storage):
    local, model = Recommender(), drop_in(Recommender(), client, RULE, options=stored_as(storage))
    model.load_state_dict(local.state_dict())
    close(weights(model.item), rounded(local.item.weight, storage), 0)
    train(model, sgd(model), range(2))
    local.load_state_dict(model.state_dict())
    close(local.item.weight.detach(), weights(model.item), 0)


@pytest.mark.parametrize("weight_limit", [0, 1 << 20])
def test_a_resumed_run_has_the_same_bits(client, tmp_path, storage, weight_limit):
    def build():
        model = drop_in(Recommender(), client, RULE, options=stored_as(storage), weight_limit=weight_limit)
        return model, sgd(model)

    def finish(model, optimizer):
        train(model, optimizer, range(3, 6))
        return weights(model.item), model.item.table.state(np.arange(50)), model.head.state_dict()

    model, optimizer = build()
    train(model, optimizer, range(3))
    torch.save(model.state_dict(), buffer := io.BytesIO())
    client.save(tmp_path, extra=buffer.getvalue())
    expected = finish(model, optimizer)

    for name in client.tables():
        client.drop_table(name)
    model, optimizer = build()
    model.load_state_dict(torch.load(io.BytesIO(client.load(tmp_path))))
    close(finish(model, optimizer), expected, 0)
