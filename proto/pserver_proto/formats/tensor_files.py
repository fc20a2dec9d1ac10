"""Records as a safetensors file, without a copy. The library copies every array, and holds the GIL meanwhile."""

import json
import math

import numpy as np

from pserver_kernels.errors import BadValue

from ..wire.payload import Payload, Records
from .atomic_files import Buffer

_DTYPES = {
    "BF16" if (kind, size) == ("u", 2) else f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for size in (8, 4, 2, 1)
    for kind in "uif"
    if (kind, size) != ("f", 1)
}
"""In the library's order of arrays, the widest first, which keeps each one aligned. A uint16 holds a bfloat16."""
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_MAX_HEADER_BYTES = 1 << 20


def to_buffers(records: Records) -> list[Buffer]:
    """The file's bytes, in pieces that share the records' memory."""
    order, header, end = list(_NAMES), {}, 0
    buffers: list[Buffer] = []
    for name in sorted(records, key=lambda name: (order.index(records[name].dtype), name)):
        array = np.ascontiguousarray(records[name])
        start, end = end, end + array.nbytes
        header[name] = {"dtype": _NAMES[array.dtype], "shape": array.shape, "data_offsets": (start, end)}
        buffers.append(array.reshape(-1).view(np.uint8).data)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little") + text, *buffers]


def from_bytes(data: Payload) -> Records:
    """The file's arrays, which share its memory. Raises ValueError unless they fill it exactly."""
    size = int.from_bytes(data[:8].tobytes(), "little")
    if size > min(len(data) - 8, _MAX_HEADER_BYTES):
        raise BadValue("its header is too long")
    records, body, end = {}, data[8 + size :], 0
    try:
        header = json.loads(data[8 : 8 + size].tobytes())
        header.pop("__metadata__", None)
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            dtype, shape = _DTYPES[entry["dtype"]], entry["shape"]
            if len(shape) > 8 or not all(type(length) is int and length >= 0 for length in shape):
                raise ValueError(f"{name!r} has no valid shape")
            start, end = end, end + math.prod(shape) * dtype.itemsize
            if entry["data_offsets"] != [start, end]:
                raise ValueError(f"{name!r} does not lie where its shape puts it")
            records[name] = np.require(body[start:end].view(dtype).reshape(shape), requirements="A")
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
        raise BadValue(f"its header is wrong: {error}") from None
    if end != len(body):
        raise BadValue("its arrays do not fill it")
    return records
