import numpy as np
import pytest

import pserver
from pserver_proto.tables.spec import TableSpec
from tests.reference import OPTIMIZERS


def spec(**fields):
    defaults = {
        "name": "t",
        "height": 10,
        "dim": 2,
        "dtype": "float32",
        "optimizer": pserver.SGD(),
        "init": pserver.Zeros(),
    }
    return TableSpec(**defaults | fields)


@pytest.mark.parametrize(("name", "hyper"), OPTIMIZERS)
@pytest.mark.parametrize("init", [pserver.Zeros(), pserver.Normal(0.1, 2**64 - 1), pserver.Uniform(-1, 2, 3)])
def test_a_spec_survives_the_wire(name, hyper, init):
    for fields in (
        {"height": 0},
        {"sections": [0, 10]},
        {"height": None, "admit_after": 2, "expire_after": 3},
    ):
        sent = spec(optimizer=getattr(pserver, name)(**hyper), init=init, dtype=np.complex64, **fields)
        assert TableSpec.from_message(sent.to_message()) == sent


def test_only_real_differences_are_named():
    assert spec().differences(spec(optimizer=pserver.SGD(5), sections=[5, 5]), 2) == ""
    assert spec().differences(spec(dim=3, reduce="sum"), 2) == "dim is 2, not 3; reduce is mean, not sum"
    assert "optimizer is" in spec(optimizer=pserver.FTRL()).differences(spec(optimizer=pserver.SGD(0)), 2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: spec(name=""), "1 to 200 printable"),
        (lambda: spec(name="a\nb"), r"'a\\nb'"),
        (lambda: spec(name="x" * 201), "1 to 200 printable"),
        (lambda: spec(name="x" * 300), r"x'\.\.\. \(300 characters\), expected"),
        (lambda: spec(height=-1), "height is -1"),
        (lambda: spec(height=1e6), "height is 1000000.0, expected an integer"),
        (lambda: spec(dim=0), "dim is 0"),
        (lambda: spec(dtype="float16"), "expected one of float32, float64, complex64, complex128"),
        (lambda: spec(dtype="nonsense"), "dtype is 'nonsense'"),
        (lambda: spec(optimizer="adam"), "optimizer is 'adam'"),
        (lambda: spec(sections=[3, 3]), "sections sum to 6"),
        (lambda: spec(height=None, sections=[3]), "expected the height, None"),
        (lambda: spec(reduce="max"), "reduce is 'max'"),
        (lambda: spec(expire_after=0), "expire_after is 0"),
        (lambda: spec(optimizer=pserver.Adagrad(eps=1e-60)), "zero gradient would give NaN"),
        (lambda: spec(optimizer=pserver.Adam(eps=0)), "zero gradient would give NaN"),
        (lambda: pserver.SGD(-1), "SGD: lr is -1"),
        (lambda: pserver.SGD(float("nan")), "SGD: lr is nan"),
        (lambda: pserver.Adam(betas=(0.9, 1)), r"betas\[1\] is 1"),
        (lambda: pserver.FTRL(0), "FTRL divides by it"),
        (lambda: pserver.Uniform(1, 0), "expected low <= high"),
        (lambda: pserver.Normal(1, -1), "seed is -1"),
    ],
)
def test_a_bad_spec_is_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.parametrize("kind", [pserver.Adagrad, pserver.Adam])
def test_the_floor_that_is_given_for_eps_is_the_real_one(kind):
    with pytest.raises(ValueError, match=r"eps is 1e-45, so in float32 .* at least") as refusal:
        spec(optimizer=kind(eps=1e-45))
    floor = float(str(refusal.value).split()[-1])
    spec(optimizer=kind(eps=floor))
    with pytest.raises(ValueError, match="at least"):
        spec(optimizer=kind(eps=floor * 0.999))


@pytest.mark.parametrize("lr", [-1, 1e15, 1e38, float("nan")])
@pytest.mark.parametrize(("kind", "low"), [(pserver.SGD, "0"), (pserver.FTRL, "1e-18")])
def test_every_bad_rate_is_given_the_same_range(kind, low, lr):
    with pytest.raises(ValueError, match=rf"in \[{low}, 1e\+15\)"):
        kind(lr)
