import copy
import io
import math

import pytest
import torch
from torch import nn

import pserver
from pserver.torch import Embedding, EmbeddingBag, Optimizer, offload

from .helpers import Recommender, assert_same_model, batch, calls, close, table_of, weights

T = torch.tensor
RULES = {
    "SGD": (pserver.SGD(lr=0.2), lambda params: torch.optim.SGD(params, lr=0.2)),
    "Adagrad": (pserver.Adagrad(lr=0.05), lambda params: torch.optim.Adagrad(params, lr=0.05)),
    "Adam": (pserver.Adam(lr=0.01), lambda params: torch.optim.SparseAdam(params, lr=0.01)),
}


class Pair:
    """One model twice: in plain torch, and offloaded. Each has an optimizer for its tables and one for the rest."""

    def __init__(self, client, rule="SGD"):
        spec, reference = RULES[rule]
        self.local = Recommender()
        self.remote = offload(copy.deepcopy(self.local), client, optimizer=spec)
        self.local.user.sparse = self.local.item.sparse = self.local.history.sparse = rule == "Adam"
        self.reference = reference([self.local.user.weight, self.local.item.weight])
        self.optimizer = Optimizer(client, self.remote)
        self.runs = [
            (model, [tables, torch.optim.SGD(model.head.parameters(), lr=0.05)])
            for model, tables in ((self.local, self.reference), (self.remote, self.optimizer))
        ]

    def check(self):
        assert_same_model(self.remote, self.local)


def train(model, optimizers, steps, forward=None):
    for step in steps:
        for optimizer in optimizers:
            optimizer.zero_grad()
        (model if forward is None else forward)(*batch(step)).backward()
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.parametrize("mode", ["async", "sync"])
@pytest.mark.parametrize("rule", RULES)
def test_local_and_remote_agree_after_100_steps(shared_cluster, rule, mode):
    with pserver.connect(shared_cluster(2), mode=mode) as client:
        pair = Pair(client, rule)
        start = weights(pair.remote.item)
        for model, optimizers in pair.runs:
            train(model, optimizers, range(100))
        pair.check()
        assert client.step == 100 and (weights(pair.remote.item) - start).abs().max() > 0.05


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
@pytest.mark.parametrize("rule", RULES)
def test_a_complex_model_agrees_after_100_steps(client, rule, dtype):
    # SparseAdam refuses complex parameters, so the reference keeps real and imaginary parts side by side.
    start = torch.randn(50, 4, dtype=dtype)
    local = nn.Embedding.from_pretrained(
        torch.view_as_real(start).flatten(1).clone(), False, sparse=rule == "Adam"
    )
    remote = Embedding(table_of(client, start, optimizer=RULES[rule][0]))

    def loss_of(lookup):
        return lambda h, r, t: (
            ((lookup(h) * lookup(r) * lookup(t[:, 0]).conj()).sum(1).real - 1).square().mean() / 10
        )

    def as_complex(rows):
        return torch.view_as_complex(rows.unflatten(1, (4, 2)))

    train(
        local, [RULES[rule][1](local.parameters())], range(100), loss_of(lambda ids: as_complex(local(ids)))
    )
    train(remote, [Optimizer(client, remote)], range(100), loss_of(remote))
    close(weights(remote), as_complex(local.weight.detach()))
    assert (weights(remote) - start).abs().max() > 0.05


def test_each_table_has_a_group_that_starts_at_its_rate(client):
    a, b = (
        client.table(name, height=2, dim=1, optimizer=pserver.SGD(lr=lr)) for name, lr in (("a", 1), ("b", 3))
    )
    model = nn.ModuleList([Embedding(a), Embedding(b), EmbeddingBag(client.table("a"))])
    optimizer = Optimizer(client, model)
    assert isinstance(optimizer, torch.optim.Optimizer) and not list(model.parameters())
    assert [(group["table"], group["lr"]) for group in optimizer.param_groups] == [("a", 1), ("b", 3)]
    optimizer.param_groups[0]["lr"] = T(0.5)
    loss = optimizer.step(lambda: sum(module(T([[0]])).sum() for module in model).backward() or 7)
    assert (loss, a.pull(0).item(), b.pull(0).item()) == (7, -1, -3)


def test_backward_passes_accumulate_into_one_push(client):
    pair = Pair(client, "Adagrad")
    with calls(client, "push") as pushed:
        for model, optimizers in pair.runs:
            model(*batch(9)).backward()
            for optimizer in optimizers:
                optimizer.zero_grad()
            model(*batch(0)).backward()
            (loss := model(*batch(1))).backward(retain_graph=True)
            loss.backward()
            assert not pushed
            for optimizer in optimizers:
                optimizer.step()
    assert len(pushed) == 1
    pair.check()


def test_a_step_uses_up_its_gradient_so_model_zero_grad_is_enough(client):
    module = Embedding(table_of(client, torch.zeros(1, 1)))
    optimizer = Optimizer(client, module)
    for _ in range(3):
        module.zero_grad()
        module(T([0])).sum().backward()
        optimizer.step()
    assert weights(module).item() == -3


def test_adam_counts_only_the_steps_in_which_a_table_had_a_gradient(client):
    pair = Pair(client, "Adam")
    for model, optimizers in pair.runs:
        train(model, optimizers, range(2))
        train(model, optimizers, range(3), lambda user, *_, model=model: model.user(user).sum())
        train(model, optimizers, range(2))
    pair.check()


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5),
        lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 5),
        lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.3, 11, cycle_momentum=False),
    ],
)
@pytest.mark.filterwarnings("error")
def test_schedulers_set_the_rate(client, schedule):
    pair = Pair(client)
    for model, optimizers in pair.runs:
        scheduler = schedule(optimizers[0])
        for step in range(10):
            train(model, optimizers, [step])
            scheduler.step()
    pair.check()


@pytest.mark.parametrize("limit", [0.1, 100, math.inf])
def test_clipping_matches_torch_on_tables_and_dense_parameters_together(client, limit):
    pair = Pair(client)
    for step in range(5):
        for model, _ in pair.runs:
            model.zero_grad()
            model(*batch(step)).backward()
        expected = nn.utils.clip_grad_norm_(pair.local.parameters(), limit)
        close(pair.optimizer.clip_grad_norm_(limit, pair.remote.parameters()).float(), expected)
        for _, optimizers in pair.runs:
            for optimizer in optimizers:
                optimizer.step()
    pair.check()


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_clipping_merges_repeats_before_it_takes_the_norm(client, dtype):
    module, unit = Embedding(table_of(client, torch.zeros(4, 2, dtype=dtype))), 1j if dtype.is_complex else 1
    optimizer = Optimizer(client, module)
    module(T([0, 3, 0])).backward(unit * T([[1.0, 0], [0, 4], [2, 0]]))
    assert optimizer.clip_grad_norm_(1) == pytest.approx(5)
    optimizer.step()
    close(weights(module)[[0, 3]], -unit * T([[0.6, 0], [0, 0.8]]))


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_and_grad_scaler_match_torch_through_overflows(client, dtype, clip):
    pair, scales = Pair(client), []
    for model, optimizers in pair.runs:
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10, growth_interval=3)
        for step in range(8):
            model.zero_grad()
            with torch.autocast("cpu", dtype):
                loss = model(*batch(step)) * (math.inf if step == 4 else 1)
            scaler.scale(loss).backward()
            if clip:
                for optimizer in optimizers:
                    scaler.unscale_(optimizer)
                if model is pair.local:
                    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                else:
                    pair.optimizer.clip_grad_norm_(0.5, model.parameters())
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
        scales.append(scaler.get_scale())
    pair.check()
    assert scales == [2.0**11] * 2 and client.step == 7


def test_a_dense_overflow_does_not_let_the_tables_step_unclipped(client):
    module, dense = Embedding(table_of(client, torch.zeros(1, 1))), nn.Parameter(torch.zeros(1))
    optimizer = Optimizer(client, module)
    (1000 * module(torch.tensor([0])) + math.inf * dense).sum().backward()
    assert optimizer.clip_grad_norm_(1.0, [dense]) == math.inf
    optimizer.step()
    assert not module.table.to_dense().any()


def test_grad_scaler_takes_complex_tables_and_steps_without_a_gradient(client):
    module, scaler = (
        Embedding(table_of(client, torch.zeros(1, 1, dtype=torch.complex64))),
        torch.amp.GradScaler("cpu"),
    )
    optimizer = Optimizer(client, module)
    for loss in (module(T([0, 0])).imag.sum(), torch.ones((), requires_grad=True)):
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert weights(module).item() == -2j and client.step == 2


def test_a_refused_step_does_not_disturb_the_scale_of_the_next(client):
    module, scaler = Embedding(table_of(client, torch.zeros(1, 1))), torch.amp.GradScaler("cpu")
    optimizer = Optimizer(client, module)
    optimizer.param_groups[0]["lr"] = -1
    scaler.scale(module(T([0])).sum()).backward()
    with pytest.raises(ValueError, match="lr is -1"):
        scaler.step(optimizer)
    scaler.update()
    optimizer.param_groups[0]["lr"] = 1
    scaler.scale(module(T([0])).sum()).backward()
    scaler.step(optimizer)
    assert weights(module).item() == -1


@pytest.mark.parametrize("clip", [False, True])
def test_a_gradient_that_is_not_finite_is_refused_and_training_goes_on(client, clip):
    module = Embedding(table_of(client, torch.zeros(4, 1)))
    optimizer = Optimizer(client, module)
    module(T([0, 3])).backward(T([[1.0], [math.inf]]))
    if clip:
        assert optimizer.clip_grad_norm_(1) == math.inf
    with pytest.raises(ValueError, match="id 3 is not finite"):
        optimizer.step()
    module(T([1])).sum().backward()
    optimizer.step()
    assert weights(module)[:, 0].tolist() == [0, -1, 0, 0]


def test_a_compiled_model_trains_like_an_eager_one(client):
    pair, graphs = Pair(client, "Adagrad"), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    train(*pair.runs[0], range(10))
    compiled = torch.compile(pair.remote, backend=backend)
    train(*pair.runs[1], range(2), compiled)
    count = len(graphs)
    train(*pair.runs[1], range(2, 10), compiled)
    pair.check()
    assert 0 < count == len(graphs)


def test_dense_and_remote_state_rewind_together(client, tmp_path):
    pair = Pair(client, "Adam")
    model, optimizers = pair.runs[1]
    parts = [model, *optimizers]
    pair.optimizer.param_groups[1]["lr"] = 0.2
    train(model, optimizers, range(5))
    torch.save([part.state_dict() for part in parts], buffer := io.BytesIO())
    client.save(tmp_path, extra=buffer.getvalue())
    train(model, optimizers, range(5, 10))
    expected = weights(model.item), copy.deepcopy(model.state_dict())

    pair.optimizer.param_groups[1]["lr"] = 9
    for part, state in zip(
        parts, torch.load(io.BytesIO(client.load(tmp_path)), weights_only=True), strict=True
    ):
        part.load_state_dict(state)
    train(model, optimizers, range(client.step, 10))
    close((weights(model.item), model.state_dict()), expected, tolerance=0)


def test_the_optimizer_refuses_what_it_would_not_train(shared_cluster):
    addresses = shared_cluster(2)
    with pserver.connect(addresses) as client, pserver.connect(addresses) as other:
        module = Embedding(table_of(client, torch.zeros(1, 1)))
        with pytest.raises(TypeError, match=r"an nn\.Module"):
            Optimizer(client, module.parameters())
        with pytest.raises(ValueError, match="offload first"):
            Optimizer(client, nn.Embedding(1, 1))
        with pytest.raises(ValueError, match="another client"):
            Optimizer(other, module)
        with pytest.raises(TypeError, match="only tables"):
            Optimizer(client, module).add_param_group({"params": nn.Linear(1, 1).parameters()})
        state = Optimizer(client, Embedding(table_of(client, torch.zeros(1, 1), "u"))).state_dict()
        with pytest.raises(ValueError, match=r"tables \['u'\], expected \['t'\]"):
            Optimizer(client, module).load_state_dict(state)


@pytest.mark.parametrize("setting", [{"weight_decay": 0.1}, {"momentum": 0.9}])
def test_a_setting_that_the_shards_would_ignore_is_refused(client, setting):
    module = Embedding(table_of(client, torch.zeros(1, 1)))
    (optimizer := Optimizer(client, module)).param_groups[0].update(setting)
    module(T([0])).sum().backward()
    with pytest.raises(ValueError, match=f"sets {next(iter(setting))}, but only lr"):
        optimizer.step()
    assert weights(module).item() == 0


def test_a_gradient_that_only_the_scale_kept_within_float16_arrives(client):
    table = client.table("t", height=1, dim=1, optimizer=pserver.Adagrad(lr=0.1), wire_dtype="float16")
    optimizer, scaler = Optimizer(client, module := Embedding(table)), torch.amp.GradScaler("cpu")
    scaler.scale(1e-8 * module(T([0])).sum()).backward()
    scaler.step(optimizer)
    assert weights(module).item() == pytest.approx(-0.099, abs=1e-4)


def test_a_gradient_that_was_lent_to_another_device_comes_back_changed(client, monkeypatch):
    monkeypatch.setattr("pserver_trainer.torch.pushing._moved", lambda values, device: values.clone())
    optimizer = Optimizer(client, module := Embedding(table_of(client, torch.zeros(2, 1))))
    (parameter,) = optimizer.param_groups[0]["params"]
    for ids in ([0, 0], [1]):
        module(T(ids)).sum().backward()
        assert parameter.grad.mul_(3) is parameter.grad
    optimizer.step()
    assert weights(module).tolist() == [[-18], [-3]]


def test_get_state_dict_refuses_the_optimizer_by_name(client):
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model, optimizers = Pair(client).runs[1]
    with pytest.raises(TypeError, match=r"do not take a pserver\.torch\.Optimizer"):
        get_state_dict(model, optimizers)


@pytest.mark.parametrize("early", [False, True])
def test_merging_a_gradient_early_changes_no_bit(client, early):
    ids, values = torch.randint(5, (4, 200)), torch.randn(4, 200, 3)
    table, twin = (table_of(client, torch.zeros(5, 3), name) for name in "tu")
    modules = nn.ModuleList([Embedding(table), Embedding(table)])
    optimizer = Optimizer(client, modules) if early else None
    for turn in (2, 0, 3, 1):
        modules[turn // 2](ids[turn]).backward(values[turn])
    (optimizer or Optimizer(client, modules)).step()
    twin.push(ids, values)
    assert (table.to_dense() == twin.to_dense()).all()


def test_push_and_assign_take_bfloat16_tensors(client):
    table = table_of(client, torch.zeros(2, 1))
    table.assign(T([0]), T([[1.5]], dtype=torch.bfloat16))
    table.push(T([0, 1]), torch.ones(2, 1, dtype=torch.bfloat16))
    assert table.to_dense().tolist() == [[0.5], [-1]]
