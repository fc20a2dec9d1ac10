"""The array codec: where arrays lie in an operation's payload."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from pserver_kernels.arrays import (
    CACHE_LINE,
    DType,
    HostArray,
    Indices,
    address_of,
    aligned_bytes,
    complex_dtype,
)
from pserver_kernels.errors import BadValue

from .. import shard_pb2 as pb

Payload: TypeAlias = HostArray
"""A flat array of bytes."""
Allocate: TypeAlias = Callable[[int], Payload]
Records: TypeAlias = dict[str, HostArray]

EMPTY: Payload = np.empty(0, np.uint8)
IDS = np.dtype("<i8")
HALVES = {"float16": pb.FLOAT16, "bfloat16": pb.BFLOAT16}
_HALF_NUMBERS = frozenset(HALVES.values())
_STORAGE: dict[int, DType] = {
    pb.FLOAT32: np.dtype("<f4"),
    pb.FLOAT64: np.dtype("<f8"),
    pb.FLOAT16: np.dtype("<u2"),
    pb.BFLOAT16: np.dtype("<u2"),
    pb.INT64: IDS,
}
_COLUMNS = _STORAGE | {pb.FLOAT16: np.dtype("<f2")}
"""In records, the dtype tells the two halves apart."""
_NUMBERS: dict[DType, Any] = {dtype: number for number, dtype in _COLUMNS.items()}


def number_of(dtype: DType) -> "pb.Number":
    number: pb.Number = _NUMBERS[dtype]
    return number


def storage_of(number: int) -> DType:
    """The dtype that holds a component; uint16 for both halves."""
    if number not in _STORAGE:
        raise BadValue(f"number type {number} is unknown")
    return _STORAGE[number]


def is_half(number: int) -> bool:
    return number in _HALF_NUMBERS


class PayloadPlan:
    """The offsets of a payload's arrays, chosen first so that it is allocated once and filled in place."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []

    def place(self, size: int) -> int:
        start = -(-self.size // CACHE_LINE) * CACHE_LINE
        if start != self.size:
            self._gaps.append((self.size, start))
        self.size = start + size
        return start

    def allocate(self, allocate: Allocate = aligned_bytes) -> Payload:
        if not self.size:
            return EMPTY
        payload = allocate(self.size)
        for start, stop in self._gaps:
            payload[start:stop] = 0  # Stale memory must not leave the process.
        return payload


def view(payload: Payload, at: int, shape: tuple[int, ...], dtype: DType) -> HostArray:
    try:
        if not at % 8 and at + math.prod(shape) * dtype.itemsize <= len(payload):
            return np.ndarray(shape, dtype, payload, at)
    except (OverflowError, TypeError, ValueError):
        pass
    raise BadValue(
        f"an array of {dtype}, shape {shape}, at offset {at} does not lie, aligned to 8 bytes, "
        f"in a payload of {len(payload)} bytes"
    )


def put_ids(payload: Payload, ids: Sequence[Indices]) -> None:
    """Write arrays of ids that have been placed one after another at the start."""
    if len(ids) == 1:
        payload[: ids[0].nbytes].view(IDS)[:] = ids[0]
    elif size := sum([each.nbytes for each in ids]):
        np.concatenate(ids, out=payload[:size].view(IDS))


def ids_of(rows: pb.Rows, payload: Payload) -> Indices:
    return view(payload, rows.ids_at, (rows.count,), IDS)


def components_of(rows: pb.Rows, payload: Payload) -> HostArray:
    """The values as they are on the wire: a matrix of components."""
    return view(payload, rows.values_at, (rows.count, rows.dim << rows.complex), storage_of(rows.number))


def values_of(rows: pb.Rows, payload: Payload, precision: DType) -> HostArray:
    return in_precision(rows, components_of(rows, payload), precision)


def in_precision(rows: pb.Rows, values: HostArray, precision: DType) -> HostArray:
    """Components as values, real or complex as they were sent. Those too large become infinite."""
    if is_half(rows.number):
        from pserver_kernels.cpu.halves import widen

        values = widen(values, brain=rows.number == pb.BFLOAT16)
    if values.dtype != precision:
        with np.errstate(over="ignore"):
            values = values.astype(precision)
    return values.view(complex_dtype(precision)) if rows.complex else values


def put_halves(values: HostArray, number: int, out: HostArray, subject: object) -> None:
    from pserver_kernels.cpu.halves import narrow

    if not narrow(values, out, brain=number == pb.BFLOAT16):
        raise BadValue(
            f"{subject}: a value of {np.abs(values).max():g} overflows "
            f"{pb.Number.Name(number).lower()}; use a wider wire_dtype"
        )


def encode_records(
    records: Mapping[str, HostArray], allocate: Allocate = aligned_bytes
) -> tuple[pb.Records, Payload]:
    plan, message = PayloadPlan(), pb.Records()
    for name, array in records.items():
        message.columns.add(
            name=name, number=number_of(array.dtype), shape=array.shape, at=plan.place(array.nbytes)
        )
    payload = plan.allocate(allocate)
    for name, target in decode_records(message, payload).items():
        target[...] = records[name]
    return message, payload


def encode_chosen(
    records: Records, chosen: Indices, allocate: Allocate = aligned_bytes
) -> tuple[pb.Records, Payload]:
    """As `encode_records`, for the rows at these places."""
    plan, message = PayloadPlan(), pb.Records()
    for name, array in records.items():
        at, shape = plan.place(len(chosen) * array[:1].nbytes), (len(chosen), *array.shape[1:])
        message.columns.add(name=name, number=number_of(array.dtype), shape=shape, at=at)
    payload = plan.allocate(allocate)
    for name, target in decode_records(message, payload).items():
        records[name].take(chosen, 0, target, "clip")  # Any other mode would go through a buffer.
    return message, payload


def locate_records(records: Records, payload: Payload) -> pb.Records | None:
    """The message that finds these records in `payload`, if they already lie there as the wire needs them to."""
    message = pb.Records()
    for name, array in records.items():
        at = address_of(array) - address_of(payload)
        if at % 8 or not 0 <= at <= len(payload) - array.nbytes:
            return None
        message.columns.add(name=name, number=number_of(array.dtype), shape=array.shape, at=at)
    return message


def decode_records(message: pb.Records, payload: Payload) -> Records:
    return {
        c.name: view(payload, c.at, tuple(c.shape), storage_of(c.number)).view(_COLUMNS[c.number])
        for c in message.columns
    }
