"""A drop-in table's entry in a state dict: its rows if they fit, and otherwise a record of which rows they were."""

import numpy as np
import torch
import xxhash

from pserver_proto.errors import CheckpointError

from ...table import Table
from .. import rows
from .whole_table import WholeTable

_FORMAT = int.from_bytes(b"pserver1", "little")
_SAMPLED_ROWS = 256


class StateEntry:
    """Saves and loads one table's entry."""

    def __init__(self, whole: WholeTable) -> None:
        self._whole = whole
        self.awaits_restore = False
        """Whether a callback may yet restore the table that a loaded record names."""
        self._unverified: list[int] | None = None

    def save(self) -> torch.Tensor:
        whole = self._whole
        whole.stand_in.check_value()
        self.verify()
        if whole.fits:
            return whole.fresh_copy().watched()
        return torch.tensor(_identity(whole.stand_in.table), device="cpu")

    def load(self, value: object) -> str:
        """Returns what is wrong with a value that is no entry for this table, as torch collects such errors."""
        whole = self._whole
        if not isinstance(value, torch.Tensor):
            return f"expected a tensor, but it is a {type(value).__name__}"
        if value.dtype == torch.int64 and value.shape == (4,) and value[0] == _FORMAT:
            self._unverified = value.tolist()
            if not self.awaits_restore:
                self.verify()
        elif value.shape == whole.shape:
            self._unverified = None
            values = value.full_tensor() if hasattr(value, "full_tensor") else value
            # In a narrower dtype than the model's, rows that differ would pass for equal.
            dtype = torch.promote_types(values.dtype, whole.stand_in.dtype)
            rows.write_changes(whole.stand_in.table, 0, values.to(dtype))
        elif hasattr(value, "full_tensor"):
            return (
                "it was cut up for FSDP2 as if it were the stand-in parameter; load without full_state_dict"
            )
        else:
            return (
                f"size mismatch: it has shape {tuple(value.shape)}, and the model's table has {whole.shape}"
            )
        return ""

    def verify(self) -> None:
        """Raise unless the shards hold the table that the last loaded record names."""
        saved, self._unverified = self._unverified, None
        if saved is None or saved == (present := _identity(table := self._whole.stand_in.table)):
            return
        if saved[1] != present[1]:
            found = "another table's"
        elif saved[2] != present[2]:
            found = f"that of step {saved[2]}, while the shards hold step {present[2]}"
        else:
            found = "that of other rows than the shards hold"
        raise CheckpointError(
            f"table {table.name!r} was too large for the state dict, which holds only its identity, and that is "
            f"{found}; first restore the table with client.load, or use pserver's callback for your trainer"
        )


def _identity(table: Table) -> list[int]:
    """A format number, a hash of the name and shape, the count of steps, and a hash of some rows."""
    span = _SAMPLED_ROWS if table.height is None else table.height
    sample = rows.exact(table).pull(np.arange(0, span, max(1, span // _SAMPLED_ROWS)))
    description = repr((table.name, table.height, table.dim, table.dtype.name)).encode()
    return [_FORMAT, _hash(description), table.steps(), _hash(sample.tobytes())]


def _hash(data: bytes) -> int:
    return xxhash.xxh3_64_intdigest(data) >> 1
