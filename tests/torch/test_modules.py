import copy
import io
import itertools
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import pserver
from pserver.torch import Embedding, EmbeddingBag, EmbeddingCollection, Optimizer
from pserver_trainer.connection import connection_of, router_of

from .helpers import calls, close, table_of, weights

T = torch.tensor


def agree(client, module, weight, remote_outputs, local_outputs):
    """Outputs match, and so does the update of SGD at a rate of 1."""
    close(remote_outputs, local_outputs)
    upstream = [torch.randn_like(each) for each in local_outputs]
    torch.autograd.backward(remote_outputs, upstream)
    torch.autograd.backward(local_outputs, upstream)
    Optimizer(client, module).step()
    close(torch.from_numpy(client.table("t").to_dense()), (weight - weight.grad).detach())


@pytest.fixture
def weight():
    return torch.randn(10, 3, requires_grad=True)


@pytest.mark.parametrize("shape", [(), (0,), (7,), (2, 0), (2, 3, 4)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_embedding_matches_torch_for_any_shape(client, weight, shape, dtype):
    module, ids = Embedding(table_of(client, weight)), torch.randint(10, shape, dtype=dtype)
    agree(client, module, weight, [module(ids)], [F.embedding(ids, weight)])


@pytest.mark.parametrize("padding", [2, -8])
def test_padding_reads_as_zeros_and_gets_no_gradient(client, weight, padding):
    module, ids = Embedding(table_of(client, weight), padding), T([[2, 1], [9, 2]]).T
    agree(client, module, weight, [module(ids)], [weight[ids] * (ids != 2).unsqueeze(-1)])


def test_a_batch_of_only_padding_changes_neither_weights_nor_moments(client, tmp_path):
    from safetensors.numpy import load_file

    def stored(name):
        client.save(tmp_path / name)
        parts = [load_file(path) for path in (tmp_path / name).rglob("*.safetensors")]
        return sorted((part["values"].tobytes(), part["state"].tobytes()) for part in parts)

    table = client.table("t", height=4, dim=2, optimizer=pserver.Adam(lr=0.1), init=pserver.Normal(1, seed=0))
    table.push([0, 1, 3], np.ones((3, 2)))
    module, before = Embedding(table, padding_idx=0), stored("before")
    rows = module(T([0, 0, 0]))
    rows.sum().backward()
    Optimizer(client, module).step()
    assert not rows.any() and client.step == 2
    assert before and stored("after") == before


def test_a_table_without_a_height_takes_any_id_as_padding(client):
    table = client.table("t", height=None, dim=1, optimizer=pserver.SGD(lr=1), init=pserver.Normal(1, seed=0))
    module = Embedding(table, padding_idx=2**64 - 1)
    rows = module(T([-1, -(2**63), 2**62]))
    rows.sum().backward()
    Optimizer(client, module).step()
    assert (rows[:, 0] != 0).tolist() == [False, True, True] and table.count() == 2


BAGS = {
    "ragged": (T([1, 2, 2, 9, 2, 0]), T([0, 0, 3, 4, 5, 6])),
    "matrix": (T([[1, 2, 1], [2, 2, 2], [9, 0, 4]]), None),
    "no ids": (T([], dtype=torch.int64), T([0, 0])),
}


@pytest.mark.parametrize(
    ("bags", "kind", "padding"), list(itertools.product(BAGS, ["sum", "mean", "fixed", "learned"], [None, 2]))
)
def test_bags_match_torch(client, weight, bags, kind, padding):
    (ids, offsets), mode = BAGS[bags], "mean" if kind == "mean" else "sum"
    mine = torch.randn(ids.shape, requires_grad=kind == "learned") if kind in ("fixed", "learned") else None
    theirs = copy.deepcopy(mine)
    module = EmbeddingBag(table_of(client, weight), mode, padding_idx=padding)
    expected = F.embedding_bag(
        ids, weight, offsets, mode=mode, per_sample_weights=theirs, padding_idx=padding
    )
    agree(client, module, weight, [module(ids, offsets, mine)], [expected])
    if kind == "learned":
        close(mine.grad, theirs.grad)


def test_bags_take_a_last_offset(client, weight):
    module = EmbeddingBag(table_of(client, weight), include_last_offset=True)
    ids, offsets = T([1, 2, 3]), T([0, 1, 3])
    expected = F.embedding_bag(ids, weight, offsets, include_last_offset=True)
    agree(client, module, weight, [module(ids, offsets)], [expected])
    with pytest.raises(ValueError, match=r"end with \[1\].*number of ids, 3"):
        module(ids, offsets[:2])


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_complex_rows_work_through_conjugate_views_and_complex_weights(client, dtype):
    weight = torch.randn(10, 3, dtype=dtype, requires_grad=True)
    table, ids, factors = table_of(client, weight), T([[1, 2], [2, 7]]), torch.randn(2, 2, dtype=dtype).conj()
    plain, mean, weighted = modules = nn.ModuleList(
        [Embedding(table), EmbeddingBag(table), EmbeddingBag(table, "sum")]
    )
    remote = [plain(ids).conj(), plain(ids).conj().imag, mean(ids).conj(), weighted(ids, None, factors)]
    rows = weight[ids]
    agree(
        client,
        modules,
        weight,
        remote,
        [rows.conj(), -rows.imag, rows.mean(1).conj(), (rows * factors[..., None]).sum(1)],
    )


@pytest.mark.parametrize("merge_first", [False, True])
def test_a_collection_mixes_every_kind_of_feature_on_one_table(client, weight, merge_first):
    table = table_of(client, weight)
    plain, (ids, offsets) = Embedding(table), BAGS["ragged"]
    features = {
        "items": plain,
        "type": plain,
        "user.id": Embedding(client.table("t")),
        "absent": Embedding(table),
    }
    features |= {"mean": EmbeddingBag(table), "sum": EmbeddingBag(table, "sum"), "unused": Embedding(table)}
    collection, factors = EmbeddingCollection(features), torch.randn(6)
    inputs = {"sum": [ids, offsets, factors], "type": ids, "mean": (ids, offsets), "user.id": T([[4], [1]])}
    rows = collection(inputs | {"items": T(3), "unused": ids})
    assert list(rows) == [*inputs, "items", "unused"] and collection["type"] is plain
    expected = [
        F.embedding_bag(ids, weight, offsets, mode="sum", per_sample_weights=factors),
        weight[ids],
        F.embedding_bag(ids, weight, offsets),
        weight[T([[4], [1]])],
        weight[3],
    ]
    if merge_first:
        optimizer = Optimizer(client, collection)
        collection(inputs)["mean"].mul(0).sum().backward()
        assert optimizer.clip_grad_norm_(1) == 0
    agree(client, collection, weight, list(rows.values())[:-1], expected)


def test_26_features_take_one_message_a_shard(client):
    tables = [table_of(client, torch.randn(10, 2 + i), f"t{i}") for i in range(5)]
    collection = EmbeddingCollection({f"C{i}": Embedding(tables[i % 5]) for i in range(26)})
    inputs = {f"C{i}": T([0, i % 10, 9]) for i in range(26)}
    with calls(connection_of(client).shards, "ask") as asked:
        rows = collection(inputs)
    assert [sorted(messages) for (messages,) in asked] == [[0, 1]]
    for feature, ids in inputs.items():
        assert torch.equal(rows[feature], weights(collection[feature])[ids])


def test_two_features_that_share_a_table_are_merged_before_adagrad(client):
    table = client.table("t", height=5, dim=1, optimizer=pserver.Adagrad(lr=1))
    collection = EmbeddingCollection({"a": Embedding(table), "b": Embedding(table)})
    optimizer = Optimizer(client, collection)
    rows = collection({"a": T([3]), "b": T([3])})
    (rows["a"] + 2 * rows["b"]).sum().backward()
    optimizer.step()
    assert table.pull(3).item() == pytest.approx(-1)
    (4 * collection({"a": T([3])})["a"]).sum().backward()
    optimizer.step()
    assert table.pull(3).item() == pytest.approx(-1.8)


def test_rows_are_not_copied_and_the_push_reuses_the_routing_of_the_pull(client, weight, monkeypatch):
    collection, pull, pulled = pair(table_of(client, weight)), connection_of(client).pull, []
    monkeypatch.setattr(connection_of(client), "pull", lambda ids: (pulled.append(pull(ids)), pulled[0])[1])
    rows, table = collection({"b": T([1, 2]), "a": T([9, 1])}), collection["a"].table
    assert rows["a"].data_ptr() == pulled[0][0].ctypes.data
    (rows["a"] * rows["b"]).sum().backward()
    with calls(router_of(table).placement, "plan") as planned:
        Optimizer(client, collection).step()
        assert not planned and client.step == 1
        table.pull([3])
    assert len(planned) == 1


def test_outputs_and_inputs_may_be_changed_in_place(client, weight):
    table, ids = table_of(client, weight), T([1, 2])
    collection = EmbeddingCollection({"a": Embedding(table), "b": EmbeddingBag(table, "sum")})
    factors, expected = torch.ones(1, 2), [2 * weight[T([1, 2])], weight[1:3].sum(0, keepdim=True).square()]
    rows = collection({"a": ids, "b": (ids[None], None, factors)})
    squared = rows["b"].square()
    ids.fill_(7), factors.fill_(7)
    agree(client, collection, weight, [rows["a"].mul_(2), squared], expected)


@pytest.mark.parametrize("used", ["a", "b", "ab"])
@pytest.mark.parametrize("shared", [False, True])
def test_inputs_may_be_refilled_whichever_features_get_a_gradient(client, shared, used):
    tables = [table_of(client, torch.zeros(4, 1), name) for name in ("t", "t" if shared else "u")]
    collection = EmbeddingCollection({"a": Embedding(tables[0]), "b": Embedding(tables[1], padding_idx=3)})
    inputs = {"a": T([[0], [0]]), "b": T([1, 3])}
    rows = collection(inputs)
    for ids in inputs.values():
        ids.fill_(2)
    sum(rows[feature].sum() for feature in used).backward()
    Optimizer(client, collection).step()
    total = sum(table.to_dense() for table in tables[shared:])
    assert total[:, 0].tolist() == [-2 * ("a" in used), -1 * ("b" in used), 0, 0]


def test_a_gradients_memory_may_be_reused_before_the_step(client):
    module, upstream = Embedding(table_of(client, torch.zeros(2, 1))), torch.ones(1, 1)
    # Autograd makes the lookup's gradient the `grad` of `position` too, and then adds to that in place.
    position = torch.zeros(1, requires_grad=True)
    for _ in range(2):
        module(T([0])).backward(upstream)
        upstream.mul_(10)
        (3 * (module(T([1])) + position.unsqueeze(0))).sum().backward()
    Optimizer(client, module).step()
    assert weights(module).tolist() == [[-11], [-6]] and position.grad == 6


def test_rows_follow_the_input_and_not_the_default_device(client, weight):
    module, ids = Embedding(table_of(client, weight)), T([1])
    with torch.device("meta"):
        rows = module(ids)
    assert rows.device == ids.device and rows.requires_grad


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_rows_arrive_on_the_gpu_of_their_input(client, weight):
    module, ids = Embedding(table_of(client, weight)), T([1, 1, 5])
    agree(client, module, weight, [module(ids.cuda())], [weight[ids].cuda()])


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_nothing_is_recorded_without_grad(client, weight, context):
    module = Embedding(table_of(client, weight))
    with context():
        rows = module(T([1]))
    assert not rows.requires_grad and module.pending_gradient() is None and torch.equal(rows, weight[1:2])


def test_a_frozen_feature_gets_no_gradient(client, weight):
    table = table_of(client, weight)
    collection = EmbeddingCollection(
        {"frozen": Embedding(table).requires_grad_(False), "live": Embedding(table)}
    )
    rows = collection({"frozen": T([1]), "live": T([2])})
    assert not rows["frozen"].requires_grad
    agree(client, collection, weight, [rows["frozen"] * rows["live"]], [weight[1:2].detach() * weight[2:3]])
    assert not collection.requires_grad_(False)({"live": T([2])})["live"].requires_grad


def test_gradients_of_other_tensors_leave_the_table_alone(client, weight):
    module, factors = EmbeddingBag(table_of(client, weight), "sum"), torch.ones(1, 2, requires_grad=True)
    (gradient,) = torch.autograd.grad(module(T([[1, 2]]), None, factors).sum(), factors)
    Optimizer(client, module).step()
    close(gradient[0], weight.detach()[1:3].sum(1))
    assert torch.equal(weights(module), weight)


def test_activation_checkpointing_counts_a_gradient_once(client, weight):
    module, ids = Embedding(table_of(client, weight)), T([1, 1, 4])
    rows = checkpoint(lambda ids: module(ids).sin(), ids, use_reentrant=False)
    agree(client, module, weight, [rows], [weight[ids].sin()])


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy, lambda x: torch.save(x, io.BytesIO())])
def test_pickling_says_what_to_do_instead(client, weight, duplicate):
    module = Embedding(table_of(client, weight))
    for holder in (nn.Sequential(module), EmbeddingCollection({"a": module}), Optimizer(client, module)):
        with pytest.raises(TypeError, match=r"cannot be pickled or copied; save .*state_dict"):
            duplicate(holder)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda t: Embedding(10, 3), TypeError, "expected what client.table returns"),
        (lambda t: Embedding(t, 10), ValueError, "padding_idx is 10, expected at most 9"),
        (lambda t: Embedding(t).weight, AttributeError, "to_dense"),
        (lambda t: Embedding(t)([1]), TypeError, "input is a list"),
        (lambda t: Embedding(t)(T([1.0], dtype=torch.bfloat16)), TypeError, "expected integers"),
        (lambda t: Embedding(t)(T([1]).to_sparse()), TypeError, "nested or sparse"),
        (lambda t: Embedding(t)(T([[1, 10]])), ValueError, r"ids\[0, 1\] is 10, outside"),
        (lambda t: EmbeddingBag(t, "max"), ValueError, "mode is 'max'"),
        (lambda t: EmbeddingBag(t)(T([1])), ValueError, "table 't': .*without offsets"),
        (lambda t: EmbeddingBag(t)(T([1]), T([0, 2])), ValueError, r"offsets\[1\] is 2"),
        (lambda t: EmbeddingBag(t)(T([[1]]), None, T([[1.0]])), ValueError, "need mode='sum'"),
        (lambda t: EmbeddingBag(t, "sum")(T([[1]]), None, T([1.0])), ValueError, r"shape \(1,\)"),
        (lambda t: EmbeddingBag(t, "sum")(T([[1]]), None, T([[1j]])), TypeError, "are complex"),
        (lambda t: EmbeddingCollection({"a": nn.Embedding(1, 1)}), TypeError, "feature 'a' is a torch"),
        (lambda t: pair(t)({"c": T([1])}), ValueError, r"no feature 'c'.*\['a', 'b'\]"),
        (lambda t: pair(t)(T([1])), TypeError, "expected a dict"),
        (lambda t: pair(t)({"b": T([0.5])}), TypeError, "feature 'b' of table 't'"),
        (lambda t: pair(t)({"a": T([1, 2]), "b": T([-1])}), ValueError, r"feature 'b'.*ids\[0\] is -1"),
    ],
)
def test_bad_input_names_its_cause(client, weight, call, kind, message):
    table = table_of(client, weight)
    with pytest.raises(kind, match=message):
        call(table)


def pair(table):
    return EmbeddingCollection({"a": Embedding(table), "b": Embedding(table)})


@pytest.mark.parametrize("kind", [Embedding, EmbeddingBag])
def test_jagged_ids(client, weight, kind):
    module, (values, offsets) = kind(table_of(client, weight)), (T([1, 2, 1, 8]), T([0, 1, 4]))
    ids = torch.nested.nested_tensor_from_jagged(values, offsets)
    if kind is Embedding:
        rows = module(ids)
        assert rows.shape[:2] == ids.shape
        agree(client, module, weight, [rows.values()], [weight[values]])
    else:
        agree(
            client, module, weight, [module(ids)], [nn.functional.embedding_bag(values, weight, offsets[:2])]
        )
