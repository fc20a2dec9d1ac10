"""Stock optimizers, schedulers, clipping and scalers, on a drop-in model and on its local twin."""

import gc
import math
import weakref

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import pserver
from pserver.torch import Optimizer

from ..helpers import batch, close, weights
from .twins import LR, assert_same_outcome, drop_in, sgd, train, twins

T = torch.tensor


@pytest.mark.parametrize("mode", ["async", "sync"])
@pytest.mark.parametrize("rule", ["SGD", "Adagrad"])
def test_a_stock_optimizer_trains_the_tables_with_one_push_per_step(shared_cluster, rule, mode):
    with pserver.connect(shared_cluster(2), mode=mode) as client:
        remote = assert_same_outcome(
            client,
            lambda model: train(model, getattr(torch.optim, rule)(model.parameters(), LR), range(50)),
            optimizer=getattr(pserver, rule)(lr=LR),
        )
        assert client.step == 50
        assert [p.numel() for p in remote.parameters()] == [1, 1, 12, 1]


def test_sparse_adam_trains_a_model_made_only_of_embeddings(client):
    def program(model):
        optimizer = torch.optim.SparseAdam(list(model.parameters()), lr=0.01)
        for step in range(5):
            optimizer.zero_grad()
            model(batch(step)[0]).sin().sum().backward()
            optimizer.step()

    assert_same_outcome(client, program, nn.Embedding(30, 3, sparse=True), optimizer=pserver.Adam(lr=0.01))


def test_a_complex_table_trains_and_is_clipped(client):
    def program(model):
        model.weight[T([1, 1, 2])].square().imag.sum().backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        sgd(model).step()
        return norm

    assert_same_outcome(client, program, nn.Embedding(4, 3, dtype=torch.complex64))


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5).step,
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 5).step,
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.3, 11, cycle_momentum=False).step,
        lambda optimizer: optimizer.param_groups[0].update(lr=0.01) or (lambda: None),
    ],
)
def test_the_rate_follows_its_group(client, schedule):
    def program(model):
        optimizer = sgd(model)
        train(model, optimizer, range(8), after=schedule(optimizer))

    assert_same_outcome(client, program)


@pytest.mark.parametrize(("first", "then", "moved"), [(1e-3, 5e-4, 0.05), (0, 0.3, 0.3), (0, 0, 0)])
def test_the_rate_is_in_proportion_unless_the_group_began_at_zero(client, first, then, moved):
    model = drop_in(nn.Embedding.from_pretrained(torch.zeros(1, 1), False), client)
    optimizer = torch.optim.Adam([{"params": model.parameters(), "lr": first}], lr=7)
    optimizer.param_groups[0]["lr"] = then
    model(T([0])).sum().backward()
    optimizer.step()
    assert weights(model).item() == pytest.approx(-moved)


def test_ftrl_takes_a_warm_up_from_zero(client):
    model = drop_in(nn.Embedding.from_pretrained(torch.ones(1, 1), False), client, pserver.FTRL(lr=0.1))
    lr_scheduler.LambdaLR(optimizer := sgd(model), lambda step: step)
    model(T([0])).sum().backward()
    optimizer.step()
    assert weights(model).item() == pytest.approx(1)


@pytest.mark.parametrize("options", [{"maximize": True}, {"foreach": True}, {"fused": True}])
def test_options_of_the_optimizer(client, options):
    assert_same_outcome(client, lambda model: train(model, sgd(model, **options), range(2)))


@pytest.mark.parametrize(
    "zero",
    [
        lambda model, optimizer: model.zero_grad(),
        lambda model, optimizer: model.zero_grad(set_to_none=False),
        lambda model, optimizer: optimizer.zero_grad(set_to_none=False),
        lambda model, optimizer: [p.grad.data.zero_() for p in model.parameters()],
        lambda model, optimizer: [setattr(p, "grad", torch.zeros_like(p)) for p in model.parameters()],
        lambda model, optimizer: setattr(model.user.weight, "grad", None),
        lambda model, optimizer: None,
    ],
)
def test_gradients_add_up_until_they_are_zeroed(client, zero):
    def program(model):
        optimizer = sgd(model, foreach=True)
        for step in range(3):
            model(*batch(9)).backward()
            zero(model, optimizer)
            (loss := model(*batch(step))).backward(retain_graph=True)
            loss.backward()
            optimizer.step()

    assert_same_outcome(client, program, tolerance=1e-4)


@pytest.mark.parametrize(
    "freeze",
    [
        lambda model: model.requires_grad_(False).head.requires_grad_(),
        lambda model: [
            p.requires_grad_(False) for name, p in model.named_parameters() if name == "user.weight"
        ],
        lambda model: setattr(model.item.weight, "requires_grad", False),
    ],
)
def test_freezing_and_thawing_reach_the_table(client, freeze):
    def program(model):
        optimizer = sgd(model)
        freeze(model)
        train(model, optimizer)
        frozen = [model.user.weight.requires_grad, model.history.weight.requires_grad]
        model.requires_grad_()
        train(model, optimizer, range(1))
        return frozen

    assert_same_outcome(client, program)


def test_a_table_frozen_between_forward_and_backward_stays_as_it_is(client):
    def program(model):
        optimizer, loss = sgd(model), model(*batch(0))
        model.user.requires_grad_(False)
        loss.backward()
        optimizer.step()
        train(model, optimizer)

    assert_same_outcome(client, program)


def test_a_model_is_converted_with_its_gradient(client):
    def program(model):
        model(*batch(0)).backward()
        model.double().float()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        sgd(model).step()
        return norm

    assert_same_outcome(client, program)


def test_a_model_that_is_converted_by_swapping_tensors_trains_on(client, monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    assert_same_outcome(client, lambda model: train(model.double().float(), sgd(model)))


def test_scaling_an_earlier_gradient_leaves_the_present_one_alone(client):
    def program(model):
        model(*batch(0)).backward()
        kept = [p.grad for p in model.parameters()]
        train(model, sgd(model), range(2), between=lambda: [grad.mul_(0.5) for grad in kept])

    assert_same_outcome(client, program)


def test_only_the_optimizer_that_holds_a_table_steps_it(client):
    def program(model):
        users = torch.optim.SGD([*model.user.parameters(), *model.head.parameters()], LR)
        train(model, users)
        sgd(model.item).step()

    assert_same_outcome(client, program)


@pytest.mark.parametrize("limit", [0.1, 100])
@pytest.mark.parametrize("foreach", [False, True])
def test_stock_clipping_counts_and_scales_the_rows(client, limit, foreach):
    def program(model):
        norms = []

        def accumulate_and_clip():
            model(*batch(7)).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), limit, foreach=foreach))
            model(*batch(8)).backward()
            for p in model.parameters():
                p.grad /= 3
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), limit, foreach=foreach))

        train(model, sgd(model), between=accumulate_and_clip)
        return norms

    assert_same_outcome(client, program)


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_matches_torch_through_an_overflow(client, clip, fused):
    def program(model):
        optimizer, scaler = sgd(model, fused=fused), torch.amp.GradScaler("cpu", 2.0**10, growth_interval=3)
        for step in range(8):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(*batch(step)) * (math.inf if step == 4 else 1)
            scaler.scale(loss).backward()
            if clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale()

    assert_same_outcome(client, program)
    assert client.step == 7


def test_a_closure_may_run_backward_and_clip(client):
    def program(model):
        optimizer = sgd(model)

        def closure():
            optimizer.zero_grad()
            model(*batch(0)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)

        optimizer.step(closure)
        optimizer.step(closure=closure)

    assert_same_outcome(client, program)


@pytest.mark.parametrize(
    ("when", "hook"),
    [
        ("pre", lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1)),
        ("post", lambda model: model.zero_grad()),
        ("post", lambda model: model.user.weight.data.renorm_(2, 0, 1)),
    ],
)
def test_hooks_of_the_optimizer_come_before_and_after_the_push(client, when, hook):
    def program(model):
        def run(*_):
            hook(model)

        train(model, optimizer := sgd(model), range(1))
        getattr(optimizer, f"register_step_{when}_hook")(run)
        train(model, optimizer)

    assert_same_outcome(client, program)


@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_step_may_zero_the_gradients_whether_or_not_it_used_them(client, set_to_none):
    class Tidy(torch.optim.SGD):
        def step(self, skip):
            if not skip:
                super().step()
            self.zero_grad(set_to_none)

    def program(model):
        optimizer = Tidy(model.parameters(), LR)
        for step in range(4):
            model(*batch(step)).backward()
            optimizer.step(skip=step == 1)

    assert_same_outcome(client, program)


def test_an_optimizer_that_calls_another_and_changes_its_gradients_pushes_once(shared_cluster):
    class Wrapper(torch.optim.SGD):
        def step(self):
            super().step()
            for p in self.param_groups[0]["params"]:
                p.grad.add_(p.detach())

    torch.optim.SGD([nn.Parameter(T(1.0))])  # So that the base class has hooks too.
    with pserver.connect(shared_cluster(2), mode="sync") as client:
        assert_same_outcome(client, lambda model: train(model, Wrapper(model.parameters(), LR)))
        assert client.step == 5


@pytest.mark.parametrize("mode", ["async", "sync"])
@pytest.mark.parametrize("order", ["stock first", "ours first", "ours only clips", "ours alone"])
@pytest.mark.parametrize("unscale", [False, True])
def test_our_optimizer_on_the_same_model_neither_steps_nor_unscales_twice(
    shared_cluster, mode, order, unscale
):
    def program(model):
        optimizers, clip = [sgd(model)], lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        if hasattr(model.user, "table"):
            ours = Optimizer(client, model)
            clip = lambda: ours.clip_grad_norm_(0.5, model.parameters())  # noqa: E731
            optimizers = {
                "stock first": [*optimizers, ours],
                "ours first": [ours, *optimizers],
                "ours only clips": optimizers,
                "ours alone": [ours, sgd(model.head)],
            }[order]
        scaler = torch.amp.GradScaler("cpu")
        for step in range(4):
            scaler.scale(model(*batch(step))).backward()
            if unscale:
                for optimizer in optimizers:
                    scaler.unscale_(optimizer)
                clip()
            for optimizer in optimizers:
                scaler.step(optimizer)
            for optimizer in optimizers:
                optimizer.zero_grad()
            scaler.update()

    with pserver.connect(shared_cluster(2), mode=mode) as client:
        assert_same_outcome(client, program)
        assert client.step == 4


def test_a_schedule_on_our_optimizer_counts_when_a_stock_one_steps_first(client):
    model = drop_in(nn.Embedding.from_pretrained(torch.zeros(1, 1), False), client)
    stock, ours = sgd(model), Optimizer(client, model)
    ours.param_groups[0]["lr"] = 3
    model(T([0])).sum().backward()
    stock.step(), ours.step()
    assert weights(model).item() == -3


def test_backward_reaches_only_its_inputs_and_a_failed_one_leaves_nothing(client):
    def fail(_):
        raise ZeroDivisionError

    def program(model):
        early = torch.ones(4, requires_grad=True) * 1
        loss = (early * model.user(T([3]))).sum()
        early.register_hook(fail)
        with pytest.raises(ZeroDivisionError):
            loss.backward()
        model.zero_grad()
        model(*batch(0)).backward(inputs=list(model.user.parameters()))
        torch.autograd.grad(model(*batch(1)), model.head.weight)
        sgd(model).step()

    assert_same_outcome(client, program)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(client, reentrant):
    def program(model):
        scale = torch.ones((), requires_grad=True)
        inner = torch.utils.checkpoint.checkpoint(
            lambda s: s * model(*batch(0)), scale, use_reentrant=reentrant
        )
        (inner + model(*batch(1))).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        sgd(model).step()
        return norm

    assert_same_outcome(client, program)


def test_a_gradient_that_nobody_takes_stays_within_the_table(client):
    _, model = twins(client)
    for step in range(50):
        model(*batch(step)).backward()
    assert len(model.user.pending_gradient().rows) == 29 and len(model.user._source.pieces()) == 1


def test_the_pending_gradient_is_what_the_step_applies(client):
    local, remote = twins(client)
    assert remote.item.pending_gradient() is None
    for model in (local, remote):
        model(*batch(0)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    pending = remote.history.pending_gradient()
    assert pending.rows.tolist() == local.item.weight.grad.any(1).nonzero()[:, 0].tolist()
    close(torch.from_numpy(pending.to_dense()), local.item.weight.grad)
    remote.zero_grad()
    assert remote.item.pending_gradient() is None


def test_pulls_and_pushes_are_named_spans(client):
    _, model = twins(client)
    with torch.profiler.profile() as profile:
        train(model, sgd(model), range(2))
    names = [event.name for event in profile.events()]
    assert (names.count("pserver.pull"), names.count("pserver.push")) == (6, 2)


def test_a_dropped_model_is_freed(client):
    _, model = twins(client)
    train(model, sgd(model))
    source = weakref.ref(model.user._source)
    del model
    gc.collect()
    assert source() is None
