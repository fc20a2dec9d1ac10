"""A table's rows in GPU memory, and the kernels on them. Arguments are on the GPU too.

Each kernel is queued on the current stream. Nothing but the constructor and `reserve` allocates.
"""

from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array, DType
from ..rules import Coefficients, RowFormat, Rule, Storage
from .device import Device, c_type, pack_size
from .sources import ROWS_AT_ONCE

BLOCK_BYTES = 64 << 20
_ONE_BLOCK = 62
_PLANE_ALIGNMENT = 64
"""In elements."""


class Terms(NamedTuple):
    """Where the gradient rows of an update are: `Gradient` in optimizers.cu.

    Each must lie a whole number of rows into a CuPy allocation, to be aligned as the table's rows are.
    The caller keeps them alive until the update has run.
    """

    matrix: int
    """The `tagged_address` of a matrix with one row per slot; or 0, to use the others."""
    bounds: Array
    addresses: Array
    """Slot i sums the rows at `addresses[bounds[i]:bounds[i + 1]]`, which are tagged too."""

    @classmethod
    def one_row_per_slot(cls, gradient: Array, slots: Array) -> "Terms":
        # The kernel does not read the last two, so any array will do.
        return cls(tagged_address(gradient), slots, slots)


def tagged_address(gradient: Array) -> int:
    """Odd for a complex array."""
    return int(gradient.data.ptr) + int(gradient.dtype.kind == "c")


class Plane:
    """Rows of one width, in blocks of `2**shift`. Values and state have one each, to stay aligned.

    Rows start `pitch` elements apart. Arrays of 16-bit values are given as uint16.
    """

    def __init__(
        self, device: Device, dtype: DType, width: int, pitch: int, shift: int, blocks: list[Array]
    ) -> None:
        self._device = device
        self.c_type = c_type(dtype)
        self._shift = shift
        self.width, self.pitch, self.blocks = width, pitch, blocks
        self.addresses = device.upload(np.array([block.data.ptr for block in blocks], np.int64))

    def read(self, slots: Array, out: Array) -> None:
        """Skips negative slots."""
        self._copy("gather", -(-len(slots) // ROWS_AT_ONCE), slots, out)

    def write(self, slots: Array, rows: Array) -> None:
        self._copy("scatter", len(slots), slots, rows)

    def _copy(self, kernel: str, threads: int, slots: Array, rows: Array) -> None:
        pack = pack_size(rows.itemsize, self.width, rows)
        arguments = (self.addresses, self._shift, self.pitch, slots, len(slots), self.width, rows)
        self._device.launch(f"{kernel}<{self.c_type},{pack}>", threads, self.width // pack, *arguments)


class Rows:
    """A table's values and optimizer state on a GPU, with the kernels that work on them."""

    def __init__(self, device: Device, form: RowFormat, capacity: int | None) -> None:
        self._device = device
        self._form = form
        self._real = c_type(form.dtype)
        self._brain = int(form.storage == Storage.BFLOAT16)
        self._pack = pack_size(form.dtype.itemsize, form.width)
        # RowwiseAdam's `v` would put the next row's `m` off the grid of packs.
        padding = -form.state_width % self._pack if form.state_width > form.width else 0
        self._state_pitch = form.state_width + padding
        row_bytes = form.row_bytes + padding * form.dtype.itemsize
        self._shift = (BLOCK_BYTES // row_bytes | 1).bit_length() - 1 if capacity is None else _ONE_BLOCK
        self.capacity = 0
        self.values, self.state = self._planes([], [])
        self._add_blocks([] if capacity is None else [capacity])

    def _planes(self, values: list[Array], state: list[Array]) -> tuple[Plane, Plane]:
        device, form = self._device, self._form
        return (
            Plane(device, form.stored_dtype, form.width, form.width, self._shift, values),
            Plane(device, form.dtype, form.state_width, self._state_pitch, self._shift, state),
        )

    def reserve(self, capacity: int) -> None:
        if capacity > self.capacity:
            self._add_blocks([1 << self._shift] * (((capacity - self.capacity - 1) >> self._shift) + 1))

    def _add_blocks(self, heights: list[int]) -> None:
        """All of them, or with a MemoryError none."""
        device, form = self._device, self._form
        values, state = list(self.values.blocks), list(self.state.blocks)
        for height in heights:
            start = -(-height * form.width * form.stored_dtype.itemsize // form.dtype.itemsize)
            start += -start % _PLANE_ALIGNMENT
            block = device.empty((start + height * self._state_pitch,), form.dtype, "table rows")
            values.append(block)
            state.append(block[start:])
        self.values, self.state = self._planes(values, state)
        self.capacity += sum(heights)

    def initialize(self, slots: Array, ids: Array) -> None:
        form = self._form
        state = (self.state.pitch, form.accumulator_width, form.dtype.type(form.accumulator))
        planes = (self.values.addresses, self.state.addresses, self._shift)
        name = f"initialize<{self._real},{self.values.c_type}>"
        self._device.launch(name, len(slots), form.width, *planes, *self._draws(slots, ids), *state)

    def gather(self, slots: Array, out: Array) -> None:
        """Copy values to `out`, in the table's precision. Skips negative slots."""
        if not self._form.storage:
            self.values.read(slots, out)
            return
        width = self._form.width
        pack = pack_size(out.itemsize, width, out)
        arguments = (self.values.addresses, self._shift, slots, len(slots), width, self._brain, out)
        name = f"gather_widened<{self._real},{pack}>"
        self._device.launch(name, -(-len(slots) // ROWS_AT_ONCE), width // pack, *arguments)

    def draw_unseen(self, slots: Array, ids: Array, out: Array) -> None:
        """Put first values in the rows of `out` whose slot is negative."""
        name = f"draw_unseen<{self._real},{self.values.c_type}>"
        self._device.launch(name, len(slots), self._form.width, *self._draws(slots, ids), out)

    def _draws(self, slots: Array, ids: Array) -> tuple[Any, ...]:
        distribution, key, offset, spread = self._form.first
        numbers = (int(distribution), key, np.float64(offset), np.float64(spread), self._brain)
        return (slots, ids, len(slots), self._form.width, *numbers)

    def update(
        self, slots: Array, terms: Terms, coefficients: Coefficients, seeds: Array | None = None
    ) -> None:
        """With 16-bit storage, `seeds` has a uint32 for each slot."""
        form, launch = self._form, self._device.launch
        assert (seeds is not None) == bool(form.storage)
        count, packs = len(slots), f"{self._real},{self._pack}"
        c = Coefficients(*np.array(coefficients, form.dtype))
        shared = (self.state.addresses, self._shift, self.state.pitch, slots, count, form.width, *terms)
        if form.rule == Rule.ROWWISE_ADAGRAD:
            launch(f"add_mean_squares<{packs}>", count, 1, *shared, c.scale)
        elif form.rowwise_name:
            v_column = form.state_width - 1
            launch(f"average_mean_squares<{packs}>", count, 1, *shared, v_column, c.scale, c.beta2, c.rest2)
        # A kernel that does not round reads no seeds, so any array will do.
        rounding = (self._brain, slots if seeds is None else seeds)
        name = f"update<{packs},{int(form.rule)},{self.values.c_type}>"
        launch(name, count, form.width // self._pack, self.values.addresses, *shared, *rounding, *c)
