"""Array types, the dtypes that tables may have, and the checks that every id passes."""

import ctypes
import numbers
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from .errors import BadType, BadValue

Array: TypeAlias = Any
"""A NumPy or a CuPy array."""
HostArray: TypeAlias = npt.NDArray[Any]
Indices: TypeAlias = npt.NDArray[np.int64]
DType: TypeAlias = np.dtype[Any]

TABLE_DTYPES = tuple(np.dtype(name) for name in ("float32", "float64", "complex64", "complex128"))
MAX_HEIGHT = 2**63 - 1
CACHE_LINE = 64
_WORTH_ALIGNING = 1 << 16
_INT64 = np.dtype(np.int64)


def is_cupy(array: object) -> bool:
    return type(array) is not np.ndarray and type(array).__module__.startswith("cupy")


def real_dtype(dtype: DType) -> DType:
    """The dtype of one component: float32 for complex64."""
    return np.dtype(dtype.char.lower()) if dtype.kind == "c" else dtype


def complex_dtype(dtype: DType) -> DType:
    return np.promote_types(dtype, np.complex64)


def as_real(values: Array) -> Array:
    """A C-contiguous matrix viewed as real numbers: a complex one becomes twice as wide."""
    return values.view(real_dtype(values.dtype)) if values.dtype.kind == "c" else values


def aligned_bytes(size: int) -> HostArray:
    """Uninitialised bytes. Unless few, they start on a cache line, so that no row straddles more than it must."""
    if size < _WORTH_ALIGNING:
        return np.empty(size, np.uint8)
    raw = np.empty(size + CACHE_LINE, np.uint8)
    start = -address_of(raw) % CACHE_LINE
    return raw[start : start + size]


def address_of(array: HostArray) -> int:
    try:
        # This is several times as quick as NumPy's own way.
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type, unused-ignore]
    except (TypeError, ValueError):  # It is read-only, strided or empty.
        return int(array.ctypes.data)


def shown(value: object) -> str:
    """A caller's value for an error message, however long it is."""
    try:
        return repr(value)[:200]
    except ValueError:  # Python will not write out an integer of thousands of digits.
        return f"a huge {type(value).__name__}"


def as_integer(value: object, subject: str, low: int = 0, high: int = MAX_HEIGHT) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise BadType(f"{subject} is {shown(value)}, expected an integer")
    if not low <= value <= high:
        bounds = f"at least {low}" if value < low else f"at most {high}"
        raise BadValue(f"{subject} is {shown(int(value))}, expected {bounds}")
    return int(value)


def as_array(given: Any, subject: str) -> Array:
    """A caller's value as a NumPy array, or as the CuPy array that it is."""
    if type(given) is np.ndarray or is_cupy(given):
        return given
    array = _converted(given, subject)
    check_unmasked(given, subject)
    if isinstance(given, list | tuple) and array.ndim > 1:
        for position, row in enumerate(given):
            if isinstance(row, np.ndarray):
                check_unmasked(row, f"{subject}[{position}]")
    return array


def _converted(given: Any, subject: str, dtype: npt.DTypeLike | None = None) -> HostArray:
    """The conversion runs the caller's code, which may raise anything. Other ranks are told only of a BadInput."""
    try:
        if str(getattr(given, "dtype", "")) == "torch.bfloat16":
            given = given.float()  # NumPy has no such type, and every value of it is a float32.
        return np.asarray(given, dtype)
    except Exception as error:
        kind = BadValue if isinstance(error, ValueError | MemoryError) else BadType
        raise kind(f"{subject} cannot be read as an array: {error}") from error


def check_unmasked(array: Any, subject: str) -> None:
    """A conversion drops the mask, and would let through whatever lies under it."""
    is_subclass = isinstance(array, np.ndarray) and type(array) is not np.ndarray
    if is_subclass and not array.dtype.names and np.ma.is_masked(array):
        place = _first_place(np.ma.getmaskarray(array))
        raise BadValue(f"{subject}[{place}] is missing (masked); drop or fill the missing elements")


def _first_place(flags: Array) -> str:
    """The index of the first true element, as it is written between brackets."""
    return ", ".join(str(axis) for axis in np.unravel_index(int(flags.argmax()), flags.shape or (1,)))


def as_values(values: Any, subject: str = "values") -> Array:
    array = as_array(values, subject)
    if array.dtype.kind not in "iufc":
        raise BadType(f"{subject} have dtype {array.dtype}, expected numbers{_first_non_number(array)}")
    return array


def _first_non_number(array: Array) -> str:
    """One None among numbers makes an array of objects, so the error must say where it is."""
    if array.dtype.kind != "O":
        return ""
    flags = np.array([not isinstance(item, numbers.Number) for item in array.flat]).reshape(array.shape)
    return f"; element [{_first_place(flags)}] is {shown(array.flat[flags.argmax()])}" if flags.any() else ""


def flat(values: Array) -> Array:
    return values.astype(values.dtype, order="C", copy=False).reshape(-1)


def as_ids(ids: Any, subject: str = "ids") -> Array:
    """`ids` as a C-contiguous int64 array of the same shape. A uint64 keeps its bits."""
    if type(ids) is np.ndarray and ids.dtype is _INT64 and ids.flags.c_contiguous:
        return ids
    array = as_array(ids, subject)
    if array.dtype.kind == "f" and not is_cupy(array) and (missing := np.isnan(array)).any():
        # pandas and Arrow make floats of a whole column of integers if one of them is missing.
        raise BadType(f"{subject}[{_first_place(missing)}] is missing (NaN); drop or fill the missing ids")
    if not hasattr(ids, "dtype") and (array.dtype.kind in "fO" or array.size == 0):
        # NumPy makes floats of a list that mixes -1 and 2**63, and of an empty one.
        array = _exact_ids(_converted(ids, subject, object), subject)
    elif array.dtype.kind == "O":
        array = _exact_ids(array, subject)
    if array.dtype.kind not in "iu":
        if array.size:
            raise BadType(f"{subject}[0] is {array.ravel()[0]!r}: ids must be integers, not {array.dtype}")
        return array.real.astype(np.int64) if is_cupy(array) else np.empty(array.shape, np.int64)
    if array.size > MAX_HEIGHT // 8:
        raise BadValue(f"there are {array.size} {subject}, more than memory can hold")
    return array.astype(np.int64, order="C", copy=False)


def _exact_ids(items: HostArray, subject: str) -> HostArray:
    bits = [
        as_integer(item, f"{subject}[{position}]", -(2**63), 2**64 - 1) % 2**64
        for position, item in enumerate(items.ravel())
    ]
    return np.array(bits, np.uint64).reshape(items.shape)


def check_range(ids: Array, height: int, subject: str = "ids", remedy: str = "") -> None:
    """Refuse int64 ids outside `[0, height)`, naming the first."""
    unsigned = ids.ravel().view(np.uint64)
    if unsigned.size and int(unsigned.max()) >= height:
        first = int((unsigned >= np.uint64(height)).argmax())
        position = ", ".join(str(axis) for axis in np.unravel_index(first, ids.shape or (1,)))
        raise BadValue(f"{subject}[{position}] is {int(ids.ravel()[first])}, outside [0, {height}){remedy}")
