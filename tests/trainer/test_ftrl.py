"""FTRL when its weights or its rate change between steps."""

import numpy as np
import pytest

import pserver
from tests.direct import connect, new_cores
from tests.reference import same_bits, update_row

IDS = np.arange(20)


@pytest.fixture
def make():
    client = connect(new_cores(1))
    return lambda optimizer, **spec: client.table(
        f"t{len(client.tables())}", **{"height": len(IDS), "dim": 1, "optimizer": optimizer} | spec
    )


def test_a_warm_up_gives_what_adagrad_gives(make):
    table = make(pserver.FTRL(lr=0.1))
    table.assign([0], [[0.5]])
    for step in range(101):
        table.push([0], [[0.01]], lr=0.1 * (0.001 + 0.999 * step / 100))
    assert table.pull([0]).item() == pytest.approx(-0.164, abs=1e-3)


@pytest.mark.parametrize(("accumulator", "pushes", "gradient"), [(0, 0, 0), (0.1, 0, 0.001), (0, 20, 0.001)])
def test_an_assigned_weight_is_trained_on(make, accumulator, pushes, gradient):
    table = make(pserver.FTRL(lr=0.1, initial_accumulator_value=accumulator))
    for _ in range(pushes):
        table.push([0], [[1.0]])
    table.assign([0], [[0.5]])
    table.push([0], [[gradient]])
    assert table.pull([0]).item() == pytest.approx(0.5, abs=1e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
@pytest.mark.parametrize("options", [{}, {"initial_accumulator_value": 0.1}, {"decay": 0.5}])
def test_without_l1_and_l2_it_is_adagrad(make, options, dtype, tolerance):
    spec = {"dim": 9, "dtype": dtype}
    tables = (
        make(pserver.FTRL(0.1, **options), **spec),
        make(pserver.Adagrad(0.1, eps=1e-30, **options), **spec),
    )
    rng = np.random.default_rng(0)
    for step in range(30):
        values, gradient = rng.standard_normal((2, len(IDS), 9)) * (rng.random((2, len(IDS), 9)) < 0.7)
        rate = 10 ** rng.uniform(-6, 0) if step % 3 else 0.1
        for table in tables:
            if step % 10 == 0:
                table.assign(IDS[step // 2 :], values[step // 2 :])
            table.push(IDS, gradient, lr=rate)
        np.testing.assert_allclose(tables[0].pull(IDS), tables[1].pull(IDS), rtol=0, atol=tolerance)


@pytest.mark.parametrize(("l1", "l2"), [(0, 0), (0.5, 0.1)])
def test_at_one_rate_it_follows_its_equation_to_the_bit(make, l1, l2):
    hyper = {"lr": 0.1, "l1": l1, "l2": l2}
    table = make(pserver.FTRL(**hyper), dim=9, init=pserver.Normal(0.1, seed=1))
    rows, state = table.pull(IDS), {}
    for gradient in np.random.default_rng(0).standard_normal((20, len(IDS), 9), "float32"):
        table.push(IDS, gradient)
        rows = update_row("FTRL of format 1", hyper, rows, state, gradient, 1)
    assert same_bits(table.pull(IDS), rows)


@pytest.mark.parametrize("accumulator", [0, 0.1])
def test_under_a_warm_up_l1_zeroes_noise_and_lets_a_signal_through(make, accumulator):
    optimizer = pserver.FTRL(0.1, l1=1, l2=0.1, initial_accumulator_value=accumulator)
    table = make(optimizer, dim=2, init=pserver.Normal(0.001, seed=1))
    rng = np.random.default_rng(0)
    for step in range(50):
        rows = table.pull(IDS)
        gradient = np.stack([0.01 * rng.standard_normal(len(IDS)), rows[:, 1] - 0.5], axis=1)
        table.push(IDS, gradient, lr=0.1 * min((step + 1) / 10, 1))
    noise, signal = table.pull(IDS).T
    assert not noise.any() and ((signal > 0.3) & (signal < 0.5)).all()


def test_with_l1_and_l2_a_trained_weight_keeps_an_assign_and_decays(make):
    table = make(pserver.FTRL(0.1, l1=0.5, l2=0.1, decay=1))
    table.push([0, 1, 2], np.full((3, 1), 2.0))
    table.assign([0, 1, 2], [[0.5], [-0.5], [0]])
    for _ in range(3):
        table.push([0, 1, 2], np.zeros((3, 1)))
    np.testing.assert_allclose(table.pull([0, 1, 2])[:, 0], np.array([0.5, -0.5, 0]) * 0.9**3, rtol=1e-5)


def test_a_weight_too_large_for_z_stays_as_it_is(make):
    table = make(pserver.FTRL(0.1))
    table.assign([0], [[1e30]])
    for _ in range(2):
        table.push([0], [[1e3]], lr=1e-15)
    assert table.pull([0]).item() == np.float32(1e30)
