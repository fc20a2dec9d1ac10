"""`.weight`, the state dict and the rest of `nn.Module`, on a drop-in model and on its local twin."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import pserver
from pserver.torch import onload
from pserver_trainer.connection import connection_of
from pserver_trainer.torch import rows as row_chunks

from ..helpers import Recommender, batch, calls, close, weights
from .twins import assert_same_outcome, drop_in, sgd, train, twins

T = torch.tensor


def test_the_weight_shows_a_delete(client):
    _, model = twins(client)
    before = model.item.weight[3].detach().clone()
    model.item.table.delete([3])
    assert torch.equal(model.item.weight[3], T(model.item.table.pull(3)))
    assert not torch.equal(model.item.weight[3], before)


def test_scores_against_the_whole_table_train_it(client):
    def program(model):
        optimizer = sgd(model)
        for step in range(5):
            optimizer.zero_grad()
            users, items, _ = batch(step)
            scores = model.user(users) @ model.item.weight.T + model.item.weight[items].sum()
            (nn.functional.cross_entropy(scores, items) + 0.1 * model.item.weight.norm()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()

    assert_same_outcome(client, program)


@pytest.mark.parametrize(
    "read",
    [
        lambda w: (*w.shape, w.dim(), len(w), w.numel(), w.is_leaf, w.requires_grad, w.data.requires_grad),
        lambda w: (
            w.dtype == torch.float32,
            w.device.type == "cpu",
            isinstance(w, nn.Parameter),
            w.grad is None,
        ),
        lambda w: w.new_ones(2) + torch.zeros_like(w)[0, :2] + torch.ones(2, dtype=torch.float64).to(w),
        lambda w: (w[3], w[T([-1, 2])], w[2:5, 1], w.data[T([[1], [2]])], torch.cat([w, w]), [*w][7]),
        lambda w: (w.detach().numpy(), np.asarray(w.data), w.tolist(), torch.tensor(w.data), w.data.cpu()),
        lambda w: (
            copy.deepcopy(w),
            pickle.loads(pickle.dumps(w.data)),
            copy.deepcopy(w.data[1]),
            len(repr(w)) > 9,
        ),
        lambda w: nn.functional.linear(torch.ones(2, 4), w),
    ],
)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_reading_the_weight(client, read):
    assert_same_outcome(client, lambda model: read(model.item.weight), tolerance=0)


def initialise(module):
    if type(module) == nn.Embedding:  # noqa: E721
        nn.init.xavier_uniform_(module.weight)
    elif isinstance(module, nn.EmbeddingBag):
        module.weight.data.normal_(std=0.02)
        module.weight.data[0].zero_()


def set_row(model):
    model.item.weight.data[3] = 5
    model.item.weight.data[T([1, 7]), 2] = T([8.0, 9.0])
    model.item.weight.data *= 2


def write_to_an_old_view(model):
    view, live = model.item.weight.data.T[:, 4:9], model.item.weight.detach()
    train(model, sgd(model))
    view.mul_(2)
    return live.clone()


@pytest.mark.parametrize(
    "write",
    [
        lambda model: model.apply(initialise) and None,
        lambda model: model.user.reset_parameters(),
        lambda model: nn.init.orthogonal_(model.item.weight).sum(),
        lambda model: nn.init.trunc_normal_(model.item.weight, std=0.1).sum(),
        lambda model: nn.init.zeros_(model.item.weight[2]),
        lambda model: setattr(model.item.weight, "data", nn.functional.normalize(model.item.weight.data)),
        torch.no_grad()(lambda model: model.item.weight.copy_(model.item.weight.flip(0)).sum()),
        torch.no_grad()(
            lambda model: torch._foreach_mul_([model.item.weight, model.user.weight], 2) and None
        ),
        lambda model: torch.add(torch.ones(50, 4), 1, out=model.item.weight.data).sum(),
        lambda model: model.state_dict()["user.weight"].copy_(torch.randn(30, 4)),
        set_row,
        write_to_an_old_view,
    ],
)
@pytest.mark.parametrize("mode", ["async", "sync"])
def test_writes_to_the_weight_reach_the_table_at_once(shared_cluster, mode, write):
    def program(model):
        result = write(model)
        stored = [weights(m) if hasattr(m, "table") else m.weight.data for m in (model.user, model.item)]
        return result, stored

    with pserver.connect(shared_cluster(2), mode=mode) as client:
        local, remote = twins(client)
        before = weights(remote.user), weights(remote.item)
        outcomes = [(torch.manual_seed(1), program(model))[1] for model in (local, remote)]
    close(outcomes[1], outcomes[0])
    assert not all(map(torch.equal, before, outcomes[1][1]))


def test_the_whole_table_is_pulled_once_a_step_and_a_row_is_written_by_itself(client):
    model = drop_in(nn.Embedding(1000, 2), client)
    optimizer = sgd(model)
    with calls(connection_of(client), "pull") as pulls:
        for _ in range(2):
            (model.weight.sum() + model.weight.T.square().sum()).backward()
            optimizer.step()
        for row in range(3):
            model.weight.data[row] = 1
    assert [len(ids) for (wanted,) in pulls for ids in wanted.values()] == [1000] * 3 + [1] * 6


def test_a_reader_sees_the_weight_move(shared_cluster):
    addresses = shared_cluster(2)
    with pserver.connect(addresses) as writer, pserver.connect(addresses, mode="read") as reader:
        trained, seen = drop_in(Recommender(), writer), drop_in(Recommender(), reader)
        with torch.inference_mode():
            before = seen.item.weight.clone(), trained.item.weight.clone()
        (trained.item.weight @ trained.item.weight.T).sum().backward()
        sgd(trained).step()
        close(seen.item.weight.clone(), weights(trained.item), 0)
        assert not torch.equal(before[0], weights(trained.item)) and not seen.item.weight.requires_grad


def test_the_weights_gradient_can_be_read_and_changed(client):
    def program(model):
        model(*batch(0)).backward()
        seen = model.item.weight.grad.clone()
        model.item.weight.grad[:25] = 0
        model.user.weight.grad += 0.01
        model.user.weight.grad = model.user.weight.grad.clamp(max=0.02)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        sgd(model).step()
        return seen, norm

    assert_same_outcome(client, program)


class Doubles(torch.autograd.Function):
    forward = staticmethod(lambda ctx, weight: 2 * weight)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda m: m.item.weight.mul_(2), r"torch\.no_grad"),
        (lambda m: setattr(m.item, "weight", nn.Parameter(torch.ones(50, 4))), r"weight\.data\.copy_"),
        (lambda m: setattr(m.item.weight, "data", torch.ones(60, 4)), "resize it before offload"),
        (torch.no_grad()(lambda m: m.item.weight.set_(torch.ones(50, 4))), r"weight\.data\.copy_"),
        (lambda m: m.item.weight.data.t_(), r"weight\.clone\(\)"),
        (lambda m: setattr(m.head, "weight", m.item.weight), "tie, prune or parametrize before offload"),
        (lambda m: parametrizations.weight_norm(m.item), "cannot become another parameter"),
        (lambda m: prune.l1_unstructured(m.item, "weight", 0.5), "before offload"),
        (lambda m: m.item.weight.register_hook(print), r"module\.weight\.grad"),
        (lambda m: torch.autograd.grad(m(*batch(0)), m.item.weight), r"module\.weight\.grad"),
        (lambda m: Doubles.apply(m.item.weight).sum().backward(), r"weight\.clone\(\)"),
        (lambda m: m.item.weight.data.numpy().fill(0), "read-only"),
        (lambda m: nn.Embedding.from_pretrained(m.item.weight.data, freeze=False), r"clone\(\)"),
        (lambda m: setattr(m.item, "max_norm", 1) or m(*batch(0)), "max_norm"),
        (copy.deepcopy, "onload"),
        (lambda m: torch.save(m, io.BytesIO()), "onload"),
        (lambda m: m.item._replicate_for_data_parallel(), "use DistributedDataParallel"),
    ],
)
def test_what_cannot_be_done_says_what_to_do_and_changes_nothing(client, action, message):
    local, remote = twins(client)
    with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
        action(remote)
    close(dict(remote.state_dict()), dict(local.state_dict()), 0)


def test_a_state_dict_brings_the_rows_back_in_any_model(client, monkeypatch):
    monkeypatch.setattr(row_chunks, "_CHUNK_BYTES", 500)
    local, remote = twins(client)
    remote.head.requires_grad_(False)
    kept = remote.state_dict()
    assert list(kept) == list(local.state_dict())
    torch.save(kept, buffer := io.BytesIO())
    train(remote, sgd(remote))
    assert not torch.equal(weights(remote.item), local.item.weight)
    names = [name for name, _ in remote.named_parameters()]
    remote.load_state_dict(kept, assign=True)
    close(dict(remote.state_dict()), dict(local.state_dict()), 0)
    assert [name for name, _ in remote.named_parameters()] == names
    loaded = torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    assert {type(value) for value in (*loaded.values(), *copy.deepcopy(kept).values())} == {torch.Tensor}
    close(loaded, local.state_dict(), 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64])
def test_a_state_dict_in_a_narrower_dtype_is_loaded_as_it_is(client, dtype):
    def program(model):
        model.load_state_dict({key: value.to(dtype) for key, value in model.state_dict().items()})

    assert_same_outcome(client, program)


def test_load_state_dict_reports_keys_and_shapes_as_torch_does(client):
    local, remote = twins(client)
    state = local.state_dict()
    state["user.bias"] = state.pop("user.weight")
    assert remote.load_state_dict(state, strict=False) == (["user.weight"], ["user.bias"])
    with pytest.raises(RuntimeError, match=r"item\.weight: size mismatch.*\(1, 1\)"):
        remote.load_state_dict(local.state_dict() | {"item.weight": torch.ones(1, 1)})


def test_a_restarted_rank_does_not_take_a_load_for_its_jobs_upload(shared_cluster):
    addresses, wanted = shared_cluster(2), torch.full((4, 2), 3.0)
    for _ in range(2):
        with pserver.connect(addresses, mode="sync", job="j") as client:
            model = drop_in(nn.Embedding(4, 2), client)
            model.load_state_dict({"weight": wanted})
            close(weights(model), wanted, 0)
            model(T([0, 1, 2, 3])).sum().backward()
            sgd(model).step()


@pytest.mark.parametrize("options", [{"weight_limit": 500}, {"options": {"item": {"height": None}}}])
def test_a_table_past_the_limit_trains_and_is_named_in_the_state_dict(client, tmp_path, options):
    local, remote = twins(client, **options)
    with pytest.raises(RuntimeError, match=r"table 'item': its whole \.weight .*module\.table"):
        remote.item.weight  # noqa: B018
    for model in (local, remote):
        train(model, sgd(model))
    close(remote(*batch(9)), local(*batch(9)))
    kept = copy.deepcopy(remote.state_dict())
    assert kept["item.weight"].numel() == 4 and kept["user.weight"].shape == (30, 4)
    remote.load_state_dict(kept)
    client.save(tmp_path)
    remote.item.table.assign([0], [[1.0] * 4])
    with pytest.raises(pserver.CheckpointError, match="other rows than the shards hold"):
        remote.load_state_dict(kept)
    train(remote, sgd(remote), range(2))
    with pytest.raises(pserver.CheckpointError, match=r"step 5, while the shards hold step 7.*client\.load"):
        remote.load_state_dict(kept)
    client.load(tmp_path)
    remote.load_state_dict(kept)
    close(remote(*batch(9)), local(*batch(9)))
    remote.load_state_dict((other := Recommender()).state_dict())
    close(remote(*batch(9)), other(*batch(9)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("convert_first", [False, True])
def test_outputs_follow_the_models_dtype(client, dtype, convert_first):
    def program(model):
        model.to(dtype)
        train(model, sgd(model), range(3), lambda: nn.utils.clip_grad_norm_(model.parameters(), 1))
        return model.user(T([1])), model.history(T([[1, 2]])), model.item.weight * 1

    remote = assert_same_outcome(client, program, Recommender(dtype if convert_first else None), 0.04)
    exact = weights(remote.item)
    remote.load_state_dict(remote.state_dict())
    assert torch.equal(weights(remote.item), exact) and exact.dtype.itemsize >= 4


class Scaled(nn.Embedding):
    def __init__(self):
        super().__init__(10, 3, padding_idx=1)
        self.scale = nn.Parameter(torch.full((), 2.0))

    def forward(self, ids, offset=0):
        return self.scale * super().forward(ids + offset) + nn.functional.embedding(ids, self.weight)


@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (Scaled, (T([0, 1, 1]), 1)),
        (lambda: nn.Embedding(10, 3, scale_grad_by_freq=True, padding_idx=2), (T([[0, 1], [1, 2]]),)),
        (lambda: nn.EmbeddingBag(10, 3, mode="max", padding_idx=2), (T([0, 2, 5, 2]), T([0, 3]))),
    ],
)
def test_subclasses_hooks_and_rarer_options_work(client, make, arguments):
    def program(model):
        (rows := model(*arguments)).sin().sum().backward()
        sgd(model).step()
        return rows

    (module := make()).register_forward_hook(lambda module, inputs, output: output + 1)
    remote = assert_same_outcome(client, program, module)
    assert type(remote).__name__ == type(module).__name__ and "on pserver as 'weight'" in repr(remote)
    assert type(onload(remote)) is type(module)
    close(remote(*arguments), module(*arguments))


def test_a_tied_table_stays_local_with_a_warning(client):
    model = nn.ModuleDict(
        {"words": nn.Embedding(4, 2), "places": nn.Embedding(4, 2), "head": nn.Linear(2, 4)}
    )
    model.head.weight = model.words.weight
    with pytest.warns(
        UserWarning, match="'words' stays local, since it shares its weight with 'head.weight'"
    ):
        drop_in(model, client)
    assert client.tables() == ["places"] and model.words.weight is model.head.weight


def test_a_meta_model_gets_a_table_that_never_exists_here(client):
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(10**12, 4, padding_idx=7), nn.Linear(4, 1))
    init = pserver.Normal(std=0.1)
    drop_in(model, client, init=init, options={"0": {"height": None}}).to_empty(device="cpu")
    model[1].reset_parameters()
    ids = T([7, 10**12 - 1])
    before = model[0](ids).detach()
    model(ids).sum().backward()
    sgd(model).step()
    assert model[0].table.init == init and not before[0].any() and before[1].all()
    close(model[0](ids).detach(), before - 0.1 * T([[0], [1]]) * model[1].weight.data, 0.02)


def test_a_compiled_model_trains_like_an_eager_one(client):
    def program(model):
        def loss_of(step):
            return model(*step) + (model.user(step[0]) @ model.item.weight.T).sin().mean()

        compiled, optimizer = torch.compile(loss_of, backend="aot_eager"), sgd(model)
        for step in range(4):
            optimizer.zero_grad()
            compiled(batch(step)).backward()
            optimizer.step()

    assert_same_outcome(client, program)


def test_functional_call_takes_the_stand_ins_or_whole_matrices(client):
    def program(model):
        others = Recommender().state_dict()
        states = dict(model.named_parameters()), others
        return [torch.func.functional_call(model, state, batch(0), tie_weights=False) for state in states]

    assert_same_outcome(client, program)
