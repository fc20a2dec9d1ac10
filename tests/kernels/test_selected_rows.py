import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pserver import Bags, SelectedRows, add_n, complex_to_real, merge_rows, split_selected_rows
from pserver_kernels import check_finite
from tests.reference import DTYPES, VECTORS, array, merged, random_values, same_bits, summed

quick = settings(max_examples=60, derandomize=True, deadline=None)
row_shapes = st.sampled_from([(), (0,), (1,), (9,), (2, 3)])
id_lists = st.lists(st.integers(0, 11), max_size=25)


def sparse(ids, row_shape, dtype, seed=0):
    return SelectedRows(ids, random_values(np.random.default_rng(seed), (len(ids), *row_shape), dtype), 12)


@pytest.mark.parametrize("case", VECTORS["sparse_sum"], ids=lambda case: case["id"])
def test_add_n_matches_the_recorded_sums(case):
    def value(x):
        return SelectedRows(x["rows"], array(x["values"]), case["height"]) if "rows" in x else array(x)

    found, expected = add_n([value(x) for x in case["inputs"]]), value(case["output"])
    assert (type(found), found.shape, found.dtype) == (type(expected), expected.shape, expected.dtype)
    if isinstance(expected, SelectedRows):
        assert found.rows.tolist() == expected.rows.tolist()
        found, expected = found.values, expected.values
    np.testing.assert_allclose(found, expected, atol=1e-10)


@quick
@given(id_lists, row_shapes, st.sampled_from([*DTYPES, "float16", "int32"]))
def test_merging_sums_in_order_and_sorts(ids, row_shape, dtype):
    x = sparse(ids, row_shape, dtype)
    found, expected = merge_rows(x), merged(ids, x.values)
    assert found.rows.tolist() == sorted(expected)
    assert (found.shape, found.dtype) == (x.shape, x.dtype)
    assert all(np.array_equal(row, expected[key]) for key, row in zip(found.rows, found.values, strict=True))


def test_a_row_that_sums_to_zero_stays():
    found = merge_rows(SelectedRows([4, 1, 4], [1.0, 2.0, -1.0], 5))
    assert (found.rows.tolist(), found.values.tolist()) == ([1, 4], [2, 0])


@quick
@given(id_lists, row_shapes, st.lists(st.integers(0, 12), max_size=4), st.sampled_from(DTYPES))
def test_splitting_keeps_order_and_repeats_and_matches_a_dense_split(ids, row_shape, cuts, dtype):
    x, bounds = sparse(ids, row_shape, dtype), [0, *sorted(cuts), 12]
    parts, dense_parts = (split_selected_rows(each, np.diff(bounds)) for each in (x, x.to_dense()))
    for (start, stop), part, dense in zip(itertools.pairwise(bounds), parts, dense_parts, strict=True):
        inside = (start <= x.rows) & (x.rows < stop)
        assert (part.height, part.rows.tolist()) == (stop - start, (x.rows[inside] - start).tolist())
        assert same_bits(part.values, x.values[inside])
        assert same_bits(part.to_dense(), dense)


def test_ids_keep_all_their_bits():
    ids = [2**62 + 1, 2**32 + 1, 1]
    low, high = split_selected_rows(SelectedRows(ids, np.ones(3), 2**62 + 2), [2**62, 2])
    assert (low.rows.tolist(), high.rows.tolist()) == ([2**32 + 1, 1], [1])
    assert SelectedRows([-1, 2**64 - 2, 2**63 + 1], np.ones(3), None).rows.tolist() == [-1, -2, 1 - 2**63]


@quick
@given(st.lists(id_lists, min_size=1, max_size=4), st.sampled_from(DTYPES))
def test_add_n_merges_each_input_and_then_adds_in_order(lists, dtype):
    xs = [sparse(ids, (3,), dtype, seed) for seed, ids in enumerate(lists)]
    before = [x.values.copy() for x in xs]
    found, expected = add_n(xs), summed([(x.rows, x.values) for x in xs])
    assert same_bits(
        found.values, np.array([expected[key] for key in sorted(expected)], dtype).reshape(-1, 3)
    )
    assert np.array_equal(add_n([xs[0].to_dense(), *xs[1:]]), found.to_dense())
    assert np.array_equal(add_n([x.to_dense() for x in xs]), found.to_dense())
    assert all(map(same_bits, before, (x.values for x in xs)))


@pytest.mark.parametrize("dtypes", list(itertools.permutations(["float32", "complex64", "float64"])))
def test_add_n_promotes_in_any_order(dtypes):
    assert add_n([sparse([1], (2,), dtype) for dtype in dtypes]).dtype == np.complex128
    assert add_n([np.ones(2, dtype) for dtype in dtypes]).dtype == np.complex128


def test_add_n_of_one_input_is_a_copy():
    x = np.ones((2, 2))
    assert not np.shares_memory(add_n([x]), x)


def test_replaced_arrays_are_checked_again():
    x, bags = sparse([1, 2, 3], (2,), "float32"), Bags([[1, 2]])
    x.values = x.values[:2]
    for call in (merge_rows, lambda x: split_selected_rows(x, [12])):
        with pytest.raises(ValueError, match="3 rows"):
            call(x)
    with pytest.raises(AttributeError, match="cannot be changed"):
        bags.ids = bags.ids[:1]


def test_projection_follows_the_dtype_of_the_value():
    grad = np.array([[1 + 2j, 3 - 4j]])
    assert same_bits(complex_to_real(grad, "float32"), np.array([[1, 3]], "float32"))
    assert same_bits(complex_to_real(grad, "complex64"), grad.astype("complex64"))
    assert same_bits(complex_to_real(grad.real, "complex128"), np.array([[1 + 0j, 3]]))
    assert same_bits(complex_to_real(SelectedRows([2], grad, 3), "float64").values, np.array([[1.0, 3]]))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: SelectedRows([0, 7], np.ones(2), 7), ValueError, r"rows\[1\] is 7, outside \[0, 7\)"),
        (lambda: SelectedRows([-1], np.ones(1), 7), ValueError, r"rows\[0\] is -1"),
        (lambda: SelectedRows([0, 1.5], np.ones(2), 7), TypeError, r"rows\[1\] is 1.5"),
        (lambda: SelectedRows(np.ones(2), np.ones(2), 7), TypeError, "must be integers"),
        (lambda: SelectedRows([True], np.ones(1), 7), TypeError, "must be integers"),
        (lambda: SelectedRows([2**64], np.ones(1), None), ValueError, "at most"),
        (lambda: SelectedRows([1, 2], np.ones(3), 7), ValueError, r"2 rows, but values have shape \(3,\)"),
        (lambda: SelectedRows([1], ["a"], 7), TypeError, "expected numbers"),
        (lambda: split_selected_rows(np.ones(4), [1, 2]), ValueError, "sum to 3, expected the height, 4"),
        (lambda: split_selected_rows(np.ones(4), [5, -1]), ValueError, r"height_sections\[1\] is -1"),
        (lambda: add_n([]), ValueError, "at least one"),
        (lambda: add_n([np.ones((2, 1)), np.ones((2, 2))]), ValueError, "input 1 has shape"),
        (lambda: add_n([sparse([1], (2,), "f4"), sparse([], (3,), "f4")]), ValueError, "input 1 has shape"),
        (
            lambda: check_finite(np.array([1, complex(0, np.inf)]), "einsum"),
            ValueError,
            r"einsum: element \[1\]",
        ),
    ],
)
def test_bad_input_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make()
