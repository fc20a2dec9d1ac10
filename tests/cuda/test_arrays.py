"""The public functions, and a trainer's pulls and pushes, on CuPy arrays."""

import numpy as np
import pytest

from pserver_kernels import (
    SelectedRows,
    add_n,
    check_finite,
    complex_to_real,
    merge_rows,
    split_selected_rows,
)
from tests.reference import DTYPES, merged, random_values, same_bits

pytestmark = pytest.mark.usefixtures("current_device")


def arrays_of(result):
    if isinstance(result, list):
        return [array for part in result for array in arrays_of(part)]
    return [result.rows, result.values] if isinstance(result, SelectedRows) else [result]


OPERATIONS = {
    "merge": lambda x: merge_rows(x),
    "split": lambda x: split_selected_rows(x, [4, 0, 7, 1]),
    "dense": lambda x: x.to_dense(),
    "split dense": lambda x: split_selected_rows(x.to_dense(), [4, 0, 8]),
    "add sparse": lambda x: add_n([x, merge_rows(x), x]),
    "add dense": lambda x: add_n([x.to_dense(), x.to_dense(), x.to_dense()]),
    "add mixed": lambda x: add_n([x, x.to_dense(), x]),
    "project": lambda x: complex_to_real(x, "float32"),
}


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(0, 4), (50,), (50, 2, 4)])
def test_public_functions_stay_on_the_gpu_and_give_the_bits_of_the_cpu(gpu, operation, dtype, shape):
    rng = np.random.default_rng(0)
    rows, values = rng.integers(12, size=shape[0]), random_values(rng, shape, dtype)
    expected = arrays_of(OPERATIONS[operation](SelectedRows(rows, values, 12)))
    found = arrays_of(OPERATIONS[operation](SelectedRows(rows, gpu.xp.asarray(values), 12)))
    for array, host in zip(found, expected, strict=True):
        assert isinstance(array, gpu.xp.ndarray)
        assert same_bits(array.get(), host)


def test_bad_values_and_ids_are_named(gpu):
    values = np.ones((3, 2), "complex64")
    check_finite(gpu.xp.asarray(values), "x")
    values[2, 1] = complex(1, np.inf)
    with pytest.raises(ValueError, match=r"x: element \[2, 1\]"):
        check_finite(gpu.xp.asarray(values), "x")
    with pytest.raises(ValueError, match=r"rows\[1\] is -4, outside \[0, 9\)"):
        SelectedRows(gpu.xp.asarray([0, -4, 9]), gpu.xp.asarray(values), 9)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (7, 30)])
def test_a_pull_asks_for_each_id_once(gpu, dtype, shape):
    from pserver_trainer.batches.gpu import pull_ids

    rng = np.random.default_rng(0)
    ids, table = rng.integers(-10, 10, shape), random_values(rng, (20, 3), dtype)
    distinct, spread = pull_ids(gpu.xp.asarray(ids))
    assert distinct.tolist() == np.unique(ids).tolist()
    assert same_bits(spread(table[distinct]).get(), table[ids])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("count", [0, 500])
@pytest.mark.parametrize("ids_on_gpu", [False, True])
def test_a_push_brings_each_id_to_the_host_once(gpu, dtype, count, ids_on_gpu):
    from pserver_trainer.batches.gpu import merged_gradient

    rng = np.random.default_rng(0)
    ids, values = rng.zipf(1.5, count), random_values(rng, (count, 6), dtype)
    distinct, sums = merged_gradient(
        gpu.xp.asarray(ids) if ids_on_gpu else ids, gpu.xp.asarray(values)[:, ::2]
    )
    expected = merged(ids, values[:, ::2])
    assert distinct.tolist() == sorted(expected)
    assert same_bits(sums, np.array([expected[key] for key in sorted(expected)], dtype).reshape(-1, 3))
