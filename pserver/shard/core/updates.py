"""Turns the rows of a request into changes that are known to be valid, and applies those."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pserver_kernels import SelectedRows, add_n, check_finite, complex_to_real, merge_rows
from pserver_kernels.arrays import HostArray, Indices, as_real
from pserver_kernels.cpu.ids import has_repeats
from pserver_proto import shard_pb2 as pb
from pserver_proto.limits import MAX_IDS
from pserver_proto.tables.gradients import check_gradient, last_of_each
from pserver_proto.tables.optimizers import check_rate
from pserver_proto.wire.payload import Payload, ids_of, values_of

from ..tables.table import Gradient, Table


class Change(NamedTuple):
    """Distinct ids of one table with their values: a gradient if there is a `step`, else an assign."""

    table: Table
    ids: Indices
    values: HostArray
    step: Gradient | None = None
    lr: float = 0.0


def checked_ids(table: Table, rows: pb.Rows, payload: Payload) -> Indices:
    if rows.count > MAX_IDS:
        raise ValueError(f"{table.spec}: there are {rows.count} ids, over the limit of {MAX_IDS}")
    table.check_spec_hash(rows.layout)
    ids = ids_of(rows, payload)
    table.check_ids(ids)
    return ids


def prepare(table: Table, rows: pb.Rows, payload: Payload, *, assign: bool) -> Change:
    """Check one table's rows. This reads nothing that a step changes."""
    spec, ids = table.spec, checked_ids(table, rows, payload)
    if rows.dim != spec.dim:
        raise ValueError(f"{spec}: rows are {rows.dim} wide, expected {spec.dim}")
    values = values_of(rows, payload, spec.precision)
    if spec.dtype.kind == "c":
        values = as_real(complex_to_real(values, spec.dtype))
    if assign:
        if values.dtype.kind == "c":
            raise ValueError(f"{spec}: complex values cannot be assigned to a {spec.dtype} table")
        check_finite(values, str(spec))
        return Change(table, *last_of_each(ids, values))
    lr = spec.optimizer.lr
    if rows.lr != lr and rows.HasField("lr"):
        lr = check_rate(spec.optimizer, rows.lr, str(spec))
    if has_repeats(ids):
        merged = merge_rows(SelectedRows(ids, values, None))
        ids, values = merged.rows, merged.values
    staged = table.store.stage(values)
    if not staged.peak < spec.gradient_limit:
        check_gradient(spec, ids, values)
    return Change(table, ids, values, Gradient(ids, staged), lr)


def by_table(changes: Iterable[Change]) -> dict[Table, list[Change]]:
    groups: dict[Table, list[Change]] = {}
    for change in changes:
        groups.setdefault(change.table, []).append(change)
    return groups


def _scale(table: Table, members: int) -> float:
    return 1 / members if table.spec.reduce == "mean" else 1.0


def check_together(changes: Iterable[Change], members: int) -> None:
    """Refuse gradients that are valid one by one, but not as one step."""
    for table, group in by_table(changes).items() if members > 1 else ():
        spec, scale = table.spec, _scale(table, members)
        if len({change.lr for change in group}) > 1:
            raise ValueError(f"{spec}: the ranks disagree on lr: {sorted({change.lr for change in group})}")
        # The sum is worked out twice only where the parts' peaks, with room for rounding, leave a doubt.
        if 2 * scale * sum(change.step.staged.peak for change in group if change.step) >= spec.gradient_limit:
            total = add_n(SelectedRows(c.ids, complex_to_real(c.values, spec.precision), None) for c in group)
            check_gradient(spec, total.rows, total.values * scale)


def apply(changes: Sequence[Change], members: int) -> None:
    """Apply, in order, the changes of one round or of one asynchronous write."""
    for table, group in by_table(changes).items():
        if group[0].step:
            table.step([c.step for c in group if c.step], group[0].lr, _scale(table, members))
        else:
            for change in group:
                table.assign(change.ids, change.values)
