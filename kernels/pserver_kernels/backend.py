"""The one interface that the CPU and the CUDA kernels stand behind.

Every implementation rounds each operation to the arrays' own precision, in the order stated here, and
never fuses a multiply with an add. That is what makes results independent of device and sharding.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from .arrays import Array, HostArray, Indices
from .rules import Coefficients, RowFormat


class Staged(NamedTuple):
    """A gradient that is where a store's kernels can read it."""

    values: Any
    """In the store's own form."""
    peak: float
    """The largest magnitude that the update will see; not finite if any component of the input was not."""


class Contribution(NamedTuple):
    """One member's share of an update."""

    gradient: Staged
    positions: Indices | None = None
    """For each gradient row, a distinct index into the update's slots. None: one row per slot, in order."""


class RowStore(Protocol):
    """Numbered slots, each holding one row's values and its optimizer state.

    Slots, ids, values and results are C-contiguous host arrays, real and of the format's dtype unless stated.
    Values are 16 bits wide only in `read` and `write`, which take the format's `stored_dtype`.
    Inputs may be read-only. Results are ready on return. A store does not check slots: its caller must.
    Only `reserve` and `stage` may raise MemoryError for a lack of device memory that a caller can act on.
    """

    @property
    def capacity(self) -> int: ...

    def release(self) -> None:
        """Forget the rows of a growing store, and give back their host memory. Its capacity stays."""

    def reserve(self, capacity: int) -> None:
        """Make a growing store hold at least `capacity` slots, without moving any row."""

    def initialize(self, slots: Indices, ids: Indices) -> None:
        """Give each slot the first values of its id, and fresh optimizer state."""

    def gather(self, slots: Indices, ids: Indices, out: HostArray) -> None:
        """Copy each slot's values to `out`. A negative slot gives the first values of its id."""

    def read(self, slots: Indices, values: HostArray | None, state: HostArray | None) -> None:
        """Copy each slot's stored values and its optimizer state to those of the arrays that are given."""

    def write(self, slots: Indices, values: HostArray, state: HostArray | None = None) -> None:
        """Set the stored values of distinct slots, and their optimizer state if it is given."""

    def stage(self, gradient: HostArray) -> Staged:
        """Take a gradient of `width` columns. Of a complex one, the update uses the real part.

        The caller leaves `gradient` unchanged until the result is dropped. This may run beside other calls.
        """

    def update(
        self,
        slots: Indices,
        contributions: Sequence[Contribution],
        coefficients: Coefficients,
        seeds: HostArray | None = None,
    ) -> None:
        """Sum `contributions` in order, scale, and make one optimizer update to each distinct, non-negative slot.

        With 16-bit storage, `seeds` has a uint32 for each slot, which decides how its values are rounded.
        """


class Backend(Protocol):
    """Kernels on one device. Array arguments are C-contiguous and on that device."""

    @property
    def name(self) -> str: ...

    @property
    def xp(self) -> Any:
        """The array module: numpy or cupy."""

    def to_host(self, array: Array) -> HostArray: ...

    def take(self, values: Array, index: Array) -> Array:
        """`values[index]` for a matrix of any dtype and int64 indices that are in range."""

    def merge(self, ids: Array, values: Array) -> tuple[Array, Array]:
        """The distinct int64 ids, ascending, and the sums of their float32 or float64 rows in given order."""

    def split(self, ids: Array, starts: Indices) -> tuple[Array, Indices]:
        """A stable order that groups ids by the section holding them, and each section's count."""

    def add(self, arrays: Sequence[Array]) -> Array:
        """A new array: the sum, left to right, of flat float32 or float64 arrays of one size and dtype."""

    def real_part(self, values: Array) -> Array:
        """A new flat array of the real contributions of a flat complex64 or complex128 array."""

    def peak(self, values: Array) -> float:
        """The largest magnitude in a flat float32 or float64 array; not finite if any element is not."""

    def store(self, row_format: RowFormat, capacity: int | None) -> RowStore:
        """Uninitialised slots: exactly `capacity`, or with None an empty store that `reserve` grows."""

    def warm_up(self) -> None:
        """Compile or load every kernel that a shard uses, so that no request waits for a compiler."""

    def check_alive(self) -> None:
        """Raise DeviceError if the device will fail every call until this process ends."""
