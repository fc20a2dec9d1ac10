import numpy as np
import pyarrow as pa
import pytest

from pserver_kernels.hashing import hash_ids

# XXH64 with seed 0, as any implementation of it gives them.
KNOWN = {"": 0xEF46DB3751D8E999, "a": 0xD24EC4F1A98C6E5B, "abc": 0x44BC2CF5AD770999}


def test_ids_are_xxh64():
    ids = hash_ids(list(KNOWN))
    assert ids.dtype == np.int64
    assert ids.view(np.uint64).tolist() == list(KNOWN.values())


def test_salted_ids_never_change():
    assert hash_ids(["007", "7", "Zoë", "東京"], salt="city").tolist() == [
        6605874321533873889,
        7147597435424031331,
        3758293801175448405,
        -281090939527299665,
    ]
    assert hash_ids("xxhash", salt=20141025).view(np.uint64) == 0xB559B98D844E0635


def test_a_text_salt_is_hashed_into_the_seed():
    assert hash_ids("x", salt="abc") == hash_ids("x", salt=KNOWN["abc"]) != hash_ids("x")


@pytest.mark.parametrize(
    "convert",
    [
        tuple,
        np.array,
        pa.array,
        lambda x: pa.chunked_array([x[:1], x[1:]]),
        lambda x: [s.encode() for s in x],
    ],
)
def test_every_container_gives_the_same_ids(convert):
    strings = ["a", "", "é", "a" * 100]
    assert hash_ids(convert(strings)).tolist() == hash_ids(strings).tolist()


@pytest.mark.parametrize("strings", ["a", [], [["a", "b"], ["c", "d"]]])
def test_the_shape_is_kept(strings):
    assert hash_ids(strings).shape == np.shape(strings)


@pytest.mark.parametrize(
    ("strings", "salt", "error", "message"),
    [
        (["a", None], 0, TypeError, r"strings\[1\] is None"),
        ([7], 0, TypeError, r"strings\[0\] is 7"),
        (["\ud800"], 0, ValueError, "no UTF-8 form"),
        (["a"], -1, ValueError, "salt is -1"),
        (["a"], 1.5, TypeError, "salt is 1.5"),
    ],
)
def test_bad_input_names_its_cause(strings, salt, error, message):
    with pytest.raises(error, match=message):
        hash_ids(strings, salt)
