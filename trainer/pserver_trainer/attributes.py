"""The attributes that every kind of table shows its users."""

from pserver_kernels.arrays import DType
from pserver_proto.tables.initializers import Initializer
from pserver_proto.tables.optimizers import Optimizer
from pserver_proto.tables.spec import TableSpec


class TableAttributes:
    """A read-only view of a table's spec: the base of the blocking table, `aio`'s and a checkpoint's."""

    _spec: TableSpec

    @property
    def name(self) -> str:
        return self._spec.name

    @property
    def height(self) -> int | None:
        return self._spec.height

    @property
    def dim(self) -> int:
        return self._spec.dim

    @property
    def dtype(self) -> DType:
        return self._spec.dtype

    @property
    def storage_dtype(self) -> str | None:
        """The 16-bit type that the shards keep the values in, or None if they keep `dtype`."""
        return self._spec.storage_dtype

    @property
    def tier(self) -> str:
        return self._spec.tier

    @property
    def optimizer(self) -> Optimizer:
        """Its `lr` is the rate of a push through this handle that gives none."""
        return self._spec.optimizer

    @property
    def init(self) -> Initializer:
        return self._spec.init

    @property
    def tag(self) -> str | None:
        """The text that the table had been given when this handle was made, if any."""
        return self._spec.tag
