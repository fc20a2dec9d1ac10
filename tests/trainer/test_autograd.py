import numpy as np
import pytest

from pserver.autograd import Tensor, add_n, conj, einsum, imag, lookup, real, record
from pserver.models import tape_ops
from pserver.models.kge import tape_ops as graph_ops
from pserver_kernels import SelectedRows
from tests.reference import VECTORS, array, random_values


def cases(name):
    return pytest.mark.parametrize("case", VECTORS[name], ids=lambda case: case["id"])


def assert_matches(found, case):
    expected = array(case)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    tolerance = 1e-10 if expected.real.dtype == np.float64 else 1e-5
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


@cases("einsum")
def test_einsum_matches_the_recorded_case(case):
    inputs = [Tensor(array(x), requires_grad=True) for x in case["inputs"]]
    output = einsum(case["equation"], *inputs)
    assert_matches(output.value, case["output"])
    output.backward(array(case["upstream"]))
    for x, grad in zip(inputs, case["grads"], strict=True):
        assert_matches(x.grad, grad)


@cases("einsum_invalid")
def test_an_invalid_equation_is_refused(case):
    with pytest.raises(ValueError, match=r"^einsum '"):
        einsum(case["equation"], *map(np.zeros, case["shapes"]))


@cases("chain")
def test_a_chain_matches_the_recorded_case(case):
    values = [
        Tensor(array(x), needed) for x, needed in zip(case["inputs"], case["requires_grad"], strict=True)
    ]
    for node in case["nodes"]:
        args = [values[i] for i in node["args"]]
        if node["op"] == "einsum":
            values.append(einsum(node["equation"], *args))
        elif node["op"] == "add_n":
            values.append(add_n(args))
        else:
            values.append({"real": real, "imag": imag, "conj": conj}[node["op"]](*args))
    assert_matches(values[-1].value, case["output"])
    values[-1].backward(array(case["upstream"]))
    for x, grad in zip(values, case["grads"], strict=False):
        if grad is None:
            assert x.grad is None
        else:
            assert_matches(x.grad, grad)


def check_gradients(function, *specs):
    """Hold the tape against central differences, along every real and imaginary coordinate."""
    rng = np.random.default_rng(0)
    values = [np.array(random_values(rng, shape, dtype)) for shape, dtype in specs]
    inputs = [Tensor(value.copy(), requires_grad=True) for value in values]
    output = function(*inputs)
    upstream = random_values(rng, output.value.shape or (1,), "complex128").reshape(output.value.shape)
    output.backward(upstream)
    for x, value in zip(inputs, values, strict=True):
        expected = np.zeros_like(value)
        for position in np.ndindex(value.shape):
            for direction in (1, 1j) if value.dtype.kind == "c" else (1,):
                for sign in (1, -1):
                    value[position] = x.value[position] + sign * direction * 1e-6
                    loss = np.vdot(upstream, function(*map(Tensor, values)).value).real
                    expected[position] += sign * direction * loss / 2e-6
            value[position] = x.value[position]
        found = x.grad.to_dense() if isinstance(x.grad, SelectedRows) else x.grad
        assert found.dtype == value.dtype
        np.testing.assert_allclose(found, expected, atol=1e-6)


R, C = ((3, 2), "float64"), ((3, 2), "complex128")
OPS = {
    "add_n": (lambda a, b: add_n([a, b, a]), R, C),
    "real": (real, C),
    "real of real": (real, R),
    "imag": (imag, C),
    "conj": (conj, C),
    "lookup": (lambda a: lookup(a, [[2, 0], [2, 2]]), C),
    "lookup of an intermediate": (lambda a, b: add_n([lookup(conj(a), [1, 1, 0]), b, a]), R, C),
    "lookup beside a dense use": (lambda a: einsum("ik,jk", lookup(a, [1, 1]), a), C),
    "scale": (lambda a: tape_ops.scale(a, -0.5), C),
    "as_real": (lambda a: graph_ops.as_real(einsum("ij->ji", a)), C),
    "modulus": (graph_ops.modulus, C),
    "cubed_norm": (graph_ops.cubed_norm, C),
    "phasor": (graph_ops.phasor, R),
    "softplus": (tape_ops.softplus, R),
    "distances": (graph_ops.distances, C, ((5, 2), "complex128")),
}


@pytest.mark.parametrize("name", OPS)
def test_an_operation_matches_numerical_gradients(name):
    check_gradients(*OPS[name])


@pytest.mark.parametrize("seed", range(60))
def test_a_random_einsum_matches_numpy_and_numerical_gradients(seed):
    rng = np.random.default_rng(seed)
    sizes = dict(zip("abcD", rng.choice([0, 1, 2, 3], 4, p=[0.05, 0.15, 0.5, 0.3]), strict=True))
    terms = ["".join(rng.choice(list(sizes), rng.integers(4))) for _ in range(rng.integers(1, 5))]
    used = sorted(set("".join(terms)))
    equation = ",".join(terms) + "->" + "".join(rng.permutation(used)[: rng.integers(len(used) + 1)])
    specs = []
    for term in terms:
        own = {label: size if rng.random() < 0.8 else 1 for label, size in sizes.items()}
        specs.append((tuple(own[label] for label in term), rng.choice(["float64", "complex128"])))
    values = [random_values(rng, *spec) for spec in specs]
    np.testing.assert_allclose(einsum(equation, *values).value, np.einsum(equation, *values), atol=1e-12)
    check_gradients(lambda *xs: einsum(equation, *xs), *specs)


def test_model_operations_compute_their_definitions():
    rng = np.random.default_rng(0)
    a, b = random_values(rng, (37, 5), "complex64"), random_values(rng, (41, 5), "complex64")
    found = graph_ops.distances(Tensor(a), Tensor(b)).value
    np.testing.assert_allclose(found, np.abs(a[:, None] - b).sum(axis=2), rtol=1e-5)
    np.testing.assert_allclose(tape_ops.softplus(Tensor([-1000, 0, 1000])).value, [0, np.log(2), 1000])


@pytest.mark.parametrize(("count", "height", "spread"), [(0, 5, 1), (1, 1, 1), (131, 2500, 1), (9, 1025, 30)])
def test_cross_entropy_matches_its_definition_across_tiles(count, height, spread):
    rng = np.random.default_rng(0)
    q, e = (spread * rng.standard_normal((n, 6), np.float32) for n in (count, height))
    targets = rng.integers(min(height, 50), size=count)
    queries, rows = Tensor(q, requires_grad=True), Tensor(e, requires_grad=True)
    loss = graph_ops.cross_entropy(queries, rows, targets)
    loss.backward(2.0)

    scores = q.astype(float) @ e.T
    logs = scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)
    errors = np.exp(logs) - np.eye(height)[targets]
    assert loss.value == pytest.approx(-logs[np.arange(count), targets].sum(), rel=1e-6, abs=1e-6)
    np.testing.assert_allclose(queries.grad, 2 * errors @ e, rtol=1e-5, atol=1e-5 * spread**2)
    np.testing.assert_allclose(rows.grad, 2 * errors.T @ q, rtol=1e-5, atol=1e-5 * spread**2)


def test_cross_entropy_hides_no_nan():
    rows = np.array([[1], [np.nan], [2]], np.float32)
    assert np.isnan(graph_ops.cross_entropy(Tensor(rows[:1]), Tensor(rows), np.array([0])).value)


@pytest.mark.parametrize("operation", [graph_ops.modulus, lambda z: graph_ops.distances(z, z)])
def test_the_gradient_of_a_zero_distance_is_zero(operation):
    z = Tensor(np.zeros((2, 2), np.complex64), requires_grad=True)
    operation(z).backward(np.ones((2, 2)))
    assert not z.grad.any()


def test_products_never_go_through_numpys_einsum_loop(monkeypatch):
    operand_counts = []
    plain = np.einsum
    monkeypatch.setattr(np, "einsum", lambda eq, *xs: operand_counts.append(len(xs)) or plain(eq, *xs))
    a, b, c = (Tensor(np.ones(shape), True) for shape in [(4, 5, 6), (1, 7, 6), (4, 7)])
    einsum("bij,bkj,bk->ib", a, b, c).backward(np.ones((5, 4)))
    assert set(operand_counts) == {1}


def test_a_size_clash_names_the_label_and_both_sizes():
    with pytest.raises(ValueError, match="label 'j' has size 4 in operand 1 and 3 before it"):
        einsum("ij,jk", np.zeros((2, 3)), np.zeros((4, 2)))


def test_the_gradient_of_a_lookup_stays_sparse_and_is_projected():
    table = Tensor(np.broadcast_to(np.float32(2), (1000, 1)), requires_grad=True)
    einsum("ij,->ij", lookup(table, [7, 3, 7]), 3 + 4j).backward(np.full((3, 1), 1 + 1j))
    assert table.grad.rows.tolist() == [3, 7]
    assert table.grad.values.tolist() == [[7], [14]]
    assert table.grad.dtype == np.float32


class FakeTable:
    def pull(self, ids):
        return np.ones((*np.shape(ids), 2), np.float32)


def test_backward_returns_what_to_push_for_each_table():
    table, unused = FakeTable(), FakeTable()
    ids = np.array([[5, 2**64 - 1]], np.uint64)
    first, second = lookup(table, ids), lookup(lookup(table, [8, 9]), [1])
    lookup(unused, [1])
    ids[:] = 0
    gradients = einsum("abk,ck,->", first, second, 1j).backward(3j)
    assert list(gradients) == [table]
    ids, values = gradients[table]
    assert dict(zip(ids.tolist(), values.tolist(), strict=True)) == {5: [3, 3], -1: [3, 3], 9: [6, 6]}


def test_each_input_owns_its_gradient_and_a_second_backward_adds_to_it():
    a, b, upstream = Tensor([1.0], True), Tensor([2.0], True), np.ones(1)
    total = add_n([a, b])
    total.backward(upstream)
    a.grad *= 5
    assert (b.grad.tolist(), upstream.tolist()) == ([1], [1])
    total.backward(upstream)
    assert (a.grad.tolist(), b.grad.tolist()) == ([6], [2])


def test_a_deep_graph_needs_no_recursion():
    x = y = Tensor(1.0, requires_grad=True)
    for _ in range(20_000):
        y = conj(y)
    for _ in range(40):
        y = add_n([y, y])
    y.backward()
    assert x.grad == 2**40


def test_the_finite_check_runs_before_the_projection_and_changes_nothing():
    x, y = Tensor([1.0], True), Tensor([1.0], True)
    upstream = np.array([complex(1, np.inf)])
    with pytest.raises(ValueError, match="upstream"):
        conj(x).backward(upstream, check_finite=True)
    with pytest.raises(ValueError, match="the gradient of einsum"):
        add_n([y, einsum("i,i->i", x, [np.nan])]).backward([1], check_finite=True)
    assert (x.grad, y.grad) == (None, None)
    conj(x).backward(upstream)
    assert x.grad.tolist() == [1]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: imag(x), TypeError, "float64, expected complex"),
        (lambda x: x.backward(), ValueError, "pass upstream="),
        (lambda x: x.backward([1, 2, 3]), ValueError, r"shape \(3,\), expected \(2,\)"),
        (lambda x: Tensor(1.0).backward(), ValueError, "requires_grad"),
        (lambda x: Tensor("a"), TypeError, "expected real or complex"),
        (lambda x: add_n([x, [1.0]]), ValueError, "shape"),
        (lambda x: add_n([]), ValueError, "at least one"),
        (lambda x: lookup(x, [0, -1]), ValueError, r"ids\[1\] is -1, outside \[0, 2\)"),
        (lambda x: lookup(x, [0.5]), TypeError, "integer"),
        (lambda x: lookup(x.value, [0]), TypeError, "expected a table or a Tensor"),
        (lambda x: lookup(FakeTable(), [0], rows=np.ones((2, 2))), ValueError, "rows has shape"),
        (lambda x: einsum("i->ii", x), ValueError, "'i' is repeated"),
    ],
)
def test_bad_input_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call(Tensor([1, 2], requires_grad=True))


def test_a_recorded_operation_must_give_gradients_of_its_inputs_shapes():
    x = Tensor([1.0, 2.0], requires_grad=True)
    record("cube", x.value**3, (x, lambda g: 3 * g * x.value**2)).backward([1, 1])
    assert x.grad.tolist() == [3, 12]
    with pytest.raises(
        ValueError, match=r"the gradient of total has shape \(\), expected its input's, \(2,\)"
    ):
        record("total", x.value.sum(), (x, lambda g: g)).backward()
    with pytest.raises(TypeError, match=r"edge 0 .* expected a \(Tensor, rule\) pair"):
        record("total", x.value.sum(), x)


def test_a_rule_cannot_change_the_gradient_that_others_share():
    x, upstream = Tensor([1.0, -2.0], requires_grad=True), np.ones(2)
    with pytest.raises(ValueError, match="read-only"):
        record("relu", x.value.clip(0), (x, lambda g: np.multiply(g, x.value > 0, out=g))).backward(upstream)
    assert upstream.tolist() == [1, 1] and upstream.flags.writeable
