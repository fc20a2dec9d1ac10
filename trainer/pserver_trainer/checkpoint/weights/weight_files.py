"""Reads the files that an import takes, a piece at a time. docs/storage.md gives their layouts."""

import contextlib
import json
import re
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pserver_kernels.arrays import HostArray
from pserver_kernels.errors import BadValue

from ..places import Remote

_NAME_OF_IDS = re.compile(r"(?i:(^|_)ids?)$|[a-z]I[dD]s?$")
_SAFETENSORS_DTYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4", "F64": "<f8", "C64": "<c8"}
_SAFETENSORS_DTYPES |= {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)
}


class WeightFile(NamedTuple):
    """An open file of rows."""

    rows: int
    pieces: Callable[[int], Iterator[tuple[HostArray, HostArray]]]
    """Yields ids and weights as the file has them, so many rows at a time."""


def open_weights(place: Path | Remote, key: str | None, stack: contextlib.ExitStack) -> WeightFile:
    """`key` names the weights among the file's arrays or columns. It stays open until `stack` is closed."""

    def local(file: Path | Remote) -> Path:
        if isinstance(file, Path):
            return file
        copy = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pserver-")), "download")
        file.download(copy)
        return copy

    name = str(place).lower()
    if name.endswith(".npy"):
        return _npy(local(place), key)
    if name.endswith(".parquet"):
        return _parquet(local(place), key, stack)
    if name.endswith(".safetensors"):
        file = local(place)
        entries = _header(file)[0]
        opened = _safetensors(entries, lambda _: file, key)
        _refuse_unnamed_ids(entries, opened.rows)
        return opened
    if name.endswith(".index.json"):
        try:
            index = json.loads(local(place).read_bytes())
        except ValueError as error:
            raise BadValue(f"it is not valid JSON: {error}") from None
        files = index.get("weight_map") if isinstance(index, dict) else None
        if not isinstance(files, dict):
            raise BadValue("it has no weight_map, which gives each array's file")
        return _safetensors(files, lambda array: local(place.with_name(files[array])), key)
    raise BadValue("expected a name that ends in .npy, .safetensors, .safetensors.index.json or .parquet")


def _weights_among(names: Collection[str], key: str | None) -> str:
    """No guess is made between several, since the wrong one could fit the table too."""
    others = [name for name in names if name != "ids"]
    chosen = key if key is not None else others[0] if len(others) == 1 else None
    if chosen is None or chosen not in others:
        problem = "say which are the weights" if key is None else f"there is no {key!r}; name the weights"
        raise BadValue(f"it has {sorted(names)[:20]}; {problem} with key= (--key)")
    return chosen


def _of_arrays(
    ids: HostArray | None, weights: HostArray, convert: Callable[[HostArray], HostArray] = np.asarray
) -> WeightFile:
    if not weights.ndim or (ids is not None and ids.shape != weights.shape[:1]):
        with_ids = "" if ids is None else f" and the ids {ids.shape}"
        raise BadValue(f"the weights have shape {weights.shape}{with_ids}, expected one row for each id")

    def pieces(size: int) -> Iterator[tuple[HostArray, HostArray]]:
        for start in range(0, len(weights), size):
            stop = min(start + size, len(weights))
            yield np.arange(start, stop) if ids is None else ids[start:stop], convert(weights[start:stop])

    return WeightFile(len(weights), pieces)


def _npy(file: Path, key: str | None) -> WeightFile:
    try:
        array = np.lib.format.open_memmap(file, "r")
    except ValueError as error:
        raise BadValue(f"it is not a whole .npy file of numbers: {error}") from None
    if not (names := array.dtype.names):
        if key is not None:
            raise BadValue(f"it is one array, so there is no {key!r} to choose")
        return _of_arrays(None, array)
    if "ids" not in names:
        raise BadValue(f"it has the fields {list(names)}, expected one named 'ids'")
    return _of_arrays(array["ids"], array[_weights_among(names, key)])


def _header(file: Path) -> tuple[dict[str, Any], int]:
    """A safetensors file's arrays, and where their bytes start. The library checks it, but cannot map bfloat16."""
    import safetensors

    if not file.exists():  # It may be one that an index lists.
        raise BadValue(f"No such file: {str(file)!r}")
    with file.open("rb") as stream:
        try:
            safetensors.safe_open(file, "numpy")
        except safetensors.SafetensorError as error:
            raise BadValue(f"it is not a whole safetensors file: {error}") from None
        entries = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        entries.pop("__metadata__", None)
        return entries, stream.tell()


def _refuse_unnamed_ids(entries: dict[str, Any], rows: int) -> None:
    """Row numbers would fit the table too, and give every id another's weights."""
    for name, entry in entries.items() if "ids" not in entries else ():
        if entry["dtype"][0] in "IU" and entry["shape"] == [rows]:
            raise BadValue(
                f"{name!r} has an integer for each row; if those are the ids, name it 'ids', or else remove it"
            )


def _tensor(file: Path, name: str) -> tuple[HostArray, str]:
    entries, start = _header(file)
    if name not in entries:
        raise BadValue(f"the file that it lists for {name!r} does not have that array")
    kind, (begin, end) = entries[name]["dtype"], entries[name]["data_offsets"]
    if kind not in _SAFETENSORS_DTYPES:
        raise BadValue(f"{name!r} has dtype {kind}, expected one of {', '.join(_SAFETENSORS_DTYPES)}")
    data = np.memmap(file, np.uint8, "r")[start + begin : start + end]
    return data.view(_SAFETENSORS_DTYPES[kind]).reshape(entries[name]["shape"]), kind


def _safetensors(names: Collection[str], file_of: Callable[[str], Path], key: str | None) -> WeightFile:
    chosen = _weights_among(names, key)
    ids = _tensor(file_of("ids"), "ids")[0] if "ids" in names else None
    weights, kind = _tensor(file_of(chosen), chosen)
    if kind == "BF16":
        return _of_arrays(ids, weights, lambda bits: (bits.astype(np.uint32) << 16).view(np.float32))
    return _of_arrays(ids, weights)


def _id_column(names: list[str]) -> str:
    """Its type is no guide: beside ids that are text, a count or an index of pandas would pass for them."""
    named = ["ids"] if "ids" in names else [name for name in names if _NAME_OF_IDS.search(name)]
    if not names:
        raise BadValue("it has no column of ids; expected one named 'ids'")
    if len(found := named or names) != 1:
        raise BadValue(f"any of the columns {found[:20]} could be the ids; expected one named 'ids'")
    return found[0]


def _parquet(file: Path, key: str | None, stack: contextlib.ExitStack) -> WeightFile:
    try:
        import pyarrow as pa
        from pyarrow.compute import list_value_length
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise BadValue("Parquet needs pyarrow; install pserver with its extra 'parquet'") from None

    opened = stack.enter_context(
        ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
    )
    types = {field.name: field.type for field in opened.schema_arrow}
    lists = pa.ListType, pa.LargeListType, pa.FixedSizeListType
    ids = _id_column([name for name, kind in types.items() if not isinstance(kind, lists)])
    if not (candidates := [name for name, kind in types.items() if isinstance(kind, lists)]):
        raise BadValue(f"it has the columns {list(types)[:20]}, expected one that holds each row as a list")
    weights = _weights_among(candidates, key)

    def pieces(size: int) -> Iterator[tuple[HostArray, HostArray]]:
        for batch in opened.iter_batches(size, columns=[ids, weights]):
            rows, numbers = batch[weights], batch[weights].flatten()
            if batch[ids].null_count or rows.null_count or numbers.null_count:
                raise BadValue(f"{ids!r} or {weights!r} has a missing value; drop or fill such rows")
            flat = numbers.to_numpy(zero_copy_only=False)
            lengths = np.unique(list_value_length(rows).to_numpy())
            if len(lengths) > 1:
                raise BadValue(f"the lists in {weights!r} have from {lengths[0]} to {lengths[-1]} numbers")
            yield batch[ids].to_numpy(zero_copy_only=False), flat.reshape(len(rows), lengths[0])

    return WeightFile(opened.metadata.num_rows, pieces)
