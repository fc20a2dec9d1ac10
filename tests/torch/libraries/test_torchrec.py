import copy

import pytest
import torch
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    PoolingType,
)
from torchrec.models.dlrm import DLRM

import pserver
from pserver.torch import Optimizer, offload, onload
from pserver_trainer.connection import connection_of

from ..drop_in.twins import SGD, assert_same_outcome, drop_in, sgd
from ..helpers import calls, close

FEATURES = [f"C{i}" for i in range(26)]


def configs(kind, **options):
    """Thirteen tables of two features each."""
    return [
        kind(name=f"t{i}", num_embeddings=20, embedding_dim=4, feature_names=FEATURES[i::13], **options)
        for i in range(13)
    ]


def features(seed, weighted=False):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, (26 * 5,), generator=generator, dtype=torch.int32)
    values = torch.randint(20, (int(lengths.sum()),), generator=generator)
    weights = torch.rand(len(values), generator=generator) if weighted else None
    return KeyedJaggedTensor(FEATURES[::-1], values, weights, lengths)


@pytest.mark.parametrize("is_drop_in", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: EmbeddingBagCollection(configs(EmbeddingBagConfig, pooling=PoolingType.MEAN)),
        lambda: EmbeddingBagCollection(configs(EmbeddingBagConfig), is_weighted=True),
        lambda: EmbeddingCollection(configs(EmbeddingConfig)),
    ],
)
def test_a_collection_takes_one_message_per_shard_and_trains_as_a_local_one(client, make, is_drop_in):
    def loss_of(model, step):
        found = model(features(step, weighted=True))
        rows = (
            torch.cat([each.values() for each in found.values()])
            if isinstance(found, dict)
            else found.values()
        )
        return rows.add(1).sin().sum()

    local = make()
    remote = offload(copy.deepcopy(local), client, optimizer=SGD, drop_in=is_drop_in)
    runs = (local, sgd(local)), (remote, sgd(remote) if is_drop_in else Optimizer(client, remote))
    for step in range(3):
        with calls(connection_of(client).shards, "ask") as asked:
            for model, optimizer in runs:
                optimizer.zero_grad()
                loss_of(model, step).backward()
                optimizer.step()
    assert [sorted(messages) for (messages,) in asked] == [[0, 1], [0, 1]]
    close(onload(remote).state_dict(), local.state_dict())
    close(loss_of(copy.deepcopy(remote), 9), loss_of(local, 9), 1e-3)


@pytest.mark.parametrize(("data_type", "is_drop_in"), [("FP32", False), ("FP32", True), ("FP16", True)])
def test_a_collection_trains_in_16_bits_with_rowwise_adam(client, data_type, is_drop_in):
    local = EmbeddingBagCollection(configs(EmbeddingBagConfig, data_type=DataType[data_type]))
    remote = offload(
        copy.deepcopy(local),
        client,
        optimizer=pserver.RowwiseAdam(lr=0.125),
        options={"*": {"storage_dtype": "float16"}},
        drop_in=is_drop_in,
    )
    assert {client.table(name).storage_dtype for name in client.tables()} == {"float16"}
    optimizer = sgd(remote) if is_drop_in else Optimizer(client, remote)
    for model in (local, remote):
        model(features(0)).values().sum().backward()
    optimizer.step()
    # A row's gradient is the same in every column, so the first step moves each by the rate.
    expected = {name: each - 0.125 * each.grad.sign() for name, each in local.named_parameters()}
    close(dict(onload(remote).state_dict()), expected, 1e-3)


def test_its_dlrm_trains_with_some_tables_local(client):
    def program(model):
        model(torch.ones(5, 3), features(0)).sum().backward()
        sgd(model).step()

    model = DLRM(EmbeddingBagCollection(configs(EmbeddingBagConfig)), 3, [4], [4, 1])
    assert_same_outcome(client, program, model, exclude="*.t1*")
    assert len(client.tables()) == 9


def test_a_collection_on_the_meta_device_names_the_feature_of_a_bad_id(client):
    model = EmbeddingBagCollection(configs(EmbeddingBagConfig), device=torch.device("meta"))
    drop_in(model, client, init=pserver.Uniform(1, 2))
    given = features(0)
    assert model(given).values().max() >= 1
    given.values()[0] = 20
    with pytest.raises(ValueError, match=r"feature 'C25' of table 'embedding_bags\.t12'.* is 20"):
        model(given)
