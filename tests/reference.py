"""Plain NumPy versions of the arithmetic, written from the equations and sharing no code with the kernels."""

import itertools
import json
import math
from pathlib import Path

import numpy as np
import xxhash

VECTORS = json.loads((Path(__file__).parent / "vectors.json").read_text())
DTYPES = ["float32", "float64", "complex64", "complex128"]


def array(case):
    """An array of vectors.json."""
    values = np.array(case["re"]) + 1j * np.array(case["im"]) if "im" in case else np.array(case["re"])
    return values.astype(case["dtype"]).reshape(case["shape"])


def random_values(rng, shape, dtype):
    values = rng.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return values.astype(dtype)


def real(values):
    values = np.ascontiguousarray(values)
    return values.view(values.real.dtype)


def same_bits(a, b):
    return a.dtype == b.dtype and a.shape == b.shape and a.tobytes() == b.tobytes()


def merged(ids, values):
    """Id to the sum of its rows, added in the order given."""
    sums = {}
    for key, row in zip(np.asarray(ids).tolist(), values, strict=True):
        sums[key] = sums[key] + row if key in sums else row.copy()
    return sums


def summed(parts):
    """The add_n of several members' (ids, values): each merged first, then added in order."""
    members = [merged(ids, values) for ids, values in parts]
    return merged([key for m in members for key in m], [row for m in members for row in m.values()])


def power(base, exponent):
    """By squaring, whose last bit does not depend on the C library."""
    squares = itertools.accumulate(range(exponent.bit_length()), lambda x, _: x * x, initial=base)
    return math.prod(square for bit, square in enumerate(squares) if exponent >> bit & 1)


def mean_square(g):
    """RowwiseAdam's: eight sums, each of every eighth column in order, which are then added in pairs."""
    sums = np.cumsum(np.append(g * g, np.zeros(-len(g) % 8, g.dtype)).reshape(-1, 8), axis=0)[-1]
    while len(sums) > 1:
        sums = sums[::2] + sums[1::2]
    return sums[0] / g.dtype.type(len(g))


def update_row(name, hyper, p, state, g, t):
    """One update of a real row. `state` is a dict that starts empty. Rounds as the row's dtype does."""
    f, lr = p.dtype.type, hyper["lr"]
    eps, start = f(hyper.get("eps", 0)), f(hyper.get("initial_accumulator_value", 0))
    p = p * f(1 - lr * hyper.get("decay", 0))
    if name == "SGD":
        if hyper.get("momentum"):
            g = state["u"] = f(hyper["momentum"]) * state.get("u", f(0)) + g
        return p - f(lr) * g
    if name in ("Adagrad", "RowwiseAdagrad"):
        state["s"] = state.get("s", start) + (
            g * g if name == "Adagrad" else np.cumsum(g * g)[-1] / f(len(g))
        )
        return p - f(lr) * g / (np.sqrt(state["s"]) + eps)
    if name in ("Adam", "RowwiseAdam"):
        (b1, b2), m = hyper["betas"], g
        if b1 or name == "Adam":
            m = state["m"] = f(b1) * state.get("m", f(0)) + f(1 - b1) * g
        v = f(b2) * state.get("v", f(0)) + f(1 - b2) * (g * g if name == "Adam" else mean_square(g))
        v = state["v"] = v if name == "Adam" else np.fmin(v, np.finfo(f).max)
        return p - f(lr * np.sqrt(1 - power(b2, t)) / (1 - power(b1, t))) * m / (np.sqrt(v) + eps)
    assert name in ("FTRL", "FTRL of format 1")
    with np.errstate(all="ignore"):
        return ftrl(hyper, p, state, g, format_1=name != "FTRL")


def ftrl(hyper, p, state, g, *, format_1):
    f = p.dtype.type
    lr, l1, twice_l2 = f(hyper["lr"]), f(hyper["l1"]), f(2 * hyper["l2"])
    n, z = state.get("n", f(hyper.get("initial_accumulator_value", 0))), state.get("z", f(0))

    def weight(n, z):
        return np.where(np.abs(z) <= l1, f(0), (np.sign(z) * l1 - z) / (np.sqrt(n) / lr + twice_l2))

    if not format_1:
        z = np.select(
            [z == 0, weight(n, z) == p, p == 0],
            [0 - p * (np.sqrt(n) / lr), z, np.copysign(l1, z)],
            0 - (p * (np.sqrt(n) / lr + twice_l2) + np.sign(p) * l1),
        )
    grown = state["n"] = n + g * g
    z = state["z"] = z + (g - p * (np.sqrt(grown) - np.sqrt(n)) / lr)
    if format_1:
        return weight(grown, z)
    usable = (grown > 0) & np.isfinite(z)
    state["z"] = np.where(usable, z, f(0))
    return np.where(usable, weight(grown, z), p)


OPTIMIZERS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "decay": 0.01}),
    ("Adagrad", {"lr": 0.1, "eps": 1e-10, "initial_accumulator_value": 0.1, "decay": 0.1}),
    ("RowwiseAdagrad", {"lr": 0.1, "eps": 1e-10, "initial_accumulator_value": 0.2, "decay": 0.1}),
    ("Adam", {"lr": 0.01, "betas": (0.9, 0.999), "eps": 1e-8, "decay": 0.1}),
    ("FTRL", {"lr": 0.1, "l1": 0.5, "l2": 0.1, "initial_accumulator_value": 0.1, "decay": 0.1}),
    ("RowwiseAdam", {"lr": 0.01, "betas": (0.9, 0.999), "eps": 1e-8, "decay": 0.1}),
    ("RowwiseAdam", {"lr": 0.01, "betas": (0.0, 0.99), "eps": 1e-8, "decay": 0.1}),
]

# The bits after the point, the exponent of the least normal number, and the largest finite number.
HALVES = {"float16": (10, -14, 65504.0), "bfloat16": (7, -126, (2 - 2.0**-7) * 2.0**127)}


def spacing(x, storage):
    """The distance between the two 16-bit numbers around each of `x`."""
    digits, least, _ = HALVES[storage]
    return np.ldexp(1.0, np.frexp(np.maximum(np.abs(x), 2.0**least))[1] - 1 - digits)


def nearest_half(x, storage):
    """Real numbers, each as the nearest 16-bit one, with ties to even. The dtype stays."""
    gap = spacing(wide := x.astype("float64"), storage)
    return (np.rint(wide / gap) * gap).astype(x.dtype)


def splitmix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def rounding_seed(table, key, step):
    row = splitmix(splitmix(int(key) % 2**64) ^ xxhash.xxh64_intdigest(table.encode()))
    return splitmix((row + step * 0x9E3779B97F4A7C15) % 2**64) >> 32


def either_half(x, storage, seeds):
    """Real rows, rounded stochastically, with a seed for each row. The dtype stays."""
    columns = np.arange(x.shape[-1], dtype="uint32")
    h = np.asarray(seeds, "uint32")[..., None] + columns * np.uint32(0x9E3779B9)
    h = (h ^ h >> 16) * np.uint32(0x7FEB352D)
    h = (h ^ h >> 15) * np.uint32(0x846CA68B)
    size = np.minimum(np.abs(x), HALVES[storage][2]).astype("float32").astype("float64")
    gap = spacing(size, storage)
    return np.copysign(np.floor(size / gap + (h >> 16) / 2**16) * gap, x).astype(x.dtype)


class ReferenceTable:
    """A table in a dict. `first(id)` gives a row's first values.

    With `storage`, a key of HALVES, updates are rounded as in a table called `table`.
    """

    def __init__(self, name, hyper, first, reduce="mean", *, storage=None, table=None):
        self.storage, self.table = storage, table
        self.name, self.hyper, self.first, self.reduce = name, hyper, first, reduce
        self.rows, self.state, self.steps = {}, {}, 0

    def pull(self, ids):
        return np.array([self.rows[key] if key in self.rows else self.first(key) for key in ids])

    def step(self, parts):
        self.steps += 1
        for key, g in summed(parts).items():
            self.apply(key, real(g) * (1 / len(parts) if self.reduce == "mean" else 1))

    def apply(self, key, g):
        row = self.pull([key])[0]
        state = self.state.setdefault(key, {})
        new = update_row(self.name, self.hyper, real(row), state, g, self.steps)
        if self.storage:
            new = either_half(new, self.storage, rounding_seed(self.table, key, self.steps))
        self.rows[key] = new.view(row.dtype)
