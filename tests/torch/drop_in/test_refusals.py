"""What torch code does that would miss a drop-in table's rows must raise or warn, and say what to do."""

import math
import warnings

import pytest
import torch
from torch import nn

import pserver

from ..helpers import Recommender, batch
from .twins import LR, assert_same_outcome, drop_in, sgd, train, twins


def by_hand(model):
    for p in model.parameters():
        p.data -= LR * p.grad


def put_back_older_values(model):
    kept = [p.detach().clone() for p in model.parameters()]
    sgd(model).step()
    for p, old in zip(model.parameters(), kept, strict=True):
        p.data.copy_(old)


def put_back_older_gradients(model):
    kept = [p.grad.clone() for p in model.parameters()]
    model.zero_grad()
    model(*batch(1))
    for p, old in zip(model.parameters(), kept, strict=True):
        p.grad = old


def hooked(model):
    for p in model.parameters():
        p.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
    model(*batch(1)).backward()


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (by_hand, "changed outside a torch.optim step"),
        (put_back_older_values, "changed outside a torch.optim step"),
        (lambda m: [p.data.clamp_(min=0) for p in m.parameters()], "changed outside a torch.optim step"),
        (
            lambda m: next(m.user.parameters()).data.copy_(next(m.item.parameters())),
            "changed outside a torch.optim step",
        ),
        (
            lambda m: [nn.init.xavier_uniform_(p) for p in m.parameters() if p.dim() > 1],
            r"write to module\.weight",
        ),
        (
            lambda m: sum(p.square().sum() for p in m.parameters()).backward(),
            "the loss depends on its stand-in",
        ),
        (lambda m: nn.utils.clip_grad_value_(m.parameters(), 0.1), "clamp.* would not reach the rows"),
        (lambda m: nn.utils.clip_grad_norm_(m.parameters(), 1, math.inf), "a norm of order inf"),
        (lambda m: [p.grad.data.view(-1).add_(1) for p in m.parameters()], "add_ would not reach"),
        (
            lambda m: [setattr(p, "grad", p.grad.sign()) for p in m.parameters()],
            "setting it to another tensor",
        ),
        (put_back_older_gradients, "setting it to another tensor"),
        (hooked, "a hook that changes it"),
        (lambda m: torch.autograd.grad(m(*batch(0)), list(m.parameters())), "pending_gradient"),
        (lambda m: torch.optim.LBFGS(m.parameters()).step(lambda: m(*batch(0))), "LBFGS"),
        (lambda m: torch.optim.SGD([m.user.weight]), r"give it module\.parameters\(\)"),
    ],
)
def test_what_would_pass_the_rows_by_says_what_to_do(client, action, message):
    _, model = twins(client)
    model(*batch(0)).backward()
    with pytest.raises((RuntimeError, TypeError, ValueError), match=f"table '(user|item)'.*{message}"):
        action(model)
        sgd(model).step()


def test_an_optimizer_from_before_offload_or_onload_is_refused(client):
    model = Recommender()
    optimizer = sgd(model)
    drop_in(model, client)
    with pytest.raises(RuntimeError, match="build the optimizer after offload"):
        train(model, optimizer)
    optimizer = sgd(model)
    pserver.torch.onload(model)
    with pytest.raises(RuntimeError, match="build the optimizer after onload"):
        train(model, optimizer)


def test_the_state_of_a_local_weight_is_refused(client):
    local, remote = twins(client)
    train(local, before := torch.optim.Adam(local.parameters()))
    (after := torch.optim.Adam(remote.parameters())).load_state_dict(before.state_dict())
    with pytest.raises(RuntimeError, match="state of a local weight"):
        train(remote, after)


def test_a_moving_average_of_the_parameters_is_refused_and_one_of_the_state_dict_works(client):
    def program(model):
        average = {key: value.clone() for key, value in model.state_dict().items()}
        train(
            model, sgd(model), after=lambda: [average[k].lerp_(v, 0.1) for k, v in model.state_dict().items()]
        )
        return average

    remote = assert_same_outcome(client, program)
    with pytest.raises(RuntimeError, match="shape"):
        for average, parameter in zip(Recommender().parameters(), remote.parameters(), strict=True):
            average.data.lerp_(parameter, 0.1)


def test_a_restored_optimizer_beside_new_tables_is_named(client):
    def run(prefix, state=None):
        model = drop_in(Recommender(), client, pserver.Adam(), prefix=prefix)
        optimizer = torch.optim.Adam(model.parameters())
        if state:
            optimizer.load_state_dict(state)
        train(model, optimizer)
        return optimizer.state_dict()

    state = run("old.")
    with warnings.catch_warnings(action="error"):
        run("old.", state)
    with pytest.warns(UserWarning, match="has been restored, but its tables are new"):
        run("new.", state)


def test_a_client_that_is_alone_under_torch_distributed_is_named(client, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    with pytest.warns(UserWarning, match="has 2 ranks, but this client is in no job"):
        twins(client)


def test_weight_decay_that_will_not_reach_the_table_is_named(client):
    _, model = twins(client)
    with pytest.warns(UserWarning, match="weight_decay does not apply"):
        torch.optim.AdamW(model.parameters())
