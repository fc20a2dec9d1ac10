"""Turns the rows of a request into updates that are known to be valid, and applies those to the tables."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pserver_kernels import SelectedRows, add_n, check_finite, complex_to_real, merge_rows
from pserver_kernels.arrays import HostArray, Indices, as_real
from pserver_kernels.cpu.ids import has_repeats
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import InvalidValue
from pserver_proto.limits import MAX_IDS
from pserver_proto.tables.gradients import check_gradient, last_of_each
from pserver_proto.tables.optimizers import check_rate
from pserver_proto.tables.stored_values import to_stored
from pserver_proto.wire.payload import EMPTY, Payload, components_of, ids_of, in_precision

from ..tables.catalog import Catalog
from ..tables.table import Gradient, Table


class Update(NamedTuple):
    """One sender's validated rows for one table, with each id once. Without a `gradient` it is an assign."""

    table: Table
    ids: Indices
    values: HostArray
    """Those of an assign are as the table stores them."""
    gradient: Gradient | None = None
    lr: float = 0.0
    deletes: bool = False
    """Whether it is the kind of assign that has no values, and deletes its ids."""
    counted: bool = False
    """As in `Rows`."""


def checked_ids(table: Table, rows: pb.Rows, payload: Payload) -> Indices:
    if rows.count > MAX_IDS:
        raise InvalidValue(f"{table.spec}: there are {rows.count} ids, over the limit of {MAX_IDS}")
    table.check_spec_hash(rows.layout)
    ids = ids_of(rows, payload)
    table.check_ids(ids)
    return ids


def prepare_update(table: Table, rows: pb.Rows, payload: Payload, operation: str, *, assign: bool) -> Update:
    """Check one table's rows. This reads nothing that a step changes."""
    spec = table.spec
    ids = checked_ids(table, rows, payload)
    if rows.delete:
        if rows.dim or not assign:
            raise InvalidValue(f"{spec}: ids to delete must come in an assign, as rows that are 0 wide")
        table.traffic[operation].received(len(ids), ids.nbytes)
        return Update(table, np.unique(ids) if has_repeats(ids) else ids, EMPTY, deletes=True)
    if rows.dim != spec.dim:
        raise InvalidValue(f"{spec}: rows are {rows.dim} wide, expected {spec.dim}")
    components = components_of(rows, payload)
    table.traffic[operation].received(len(ids), ids.nbytes + components.nbytes)
    values = in_precision(rows, components, spec.precision)
    if spec.dtype.kind == "c":
        values = as_real(complex_to_real(values, spec.dtype))
    if assign:
        if values.dtype.kind == "c":
            raise InvalidValue(f"{spec}: complex values cannot be assigned to a {spec.dtype} table")
        check_finite(values, str(spec))
        ids, values = last_of_each(ids, values)
        return Update(table, ids, to_stored(spec, ids, values))
    lr = spec.optimizer.lr
    if rows.lr != lr and rows.HasField("lr"):
        lr = check_rate(spec.optimizer, rows.lr, str(spec))
    if has_repeats(ids):
        merged = merge_rows(SelectedRows(ids, values, None))
        ids, values = merged.rows, merged.values
    staged = table.store.stage(values)
    if not staged.peak < spec.gradient_limit:
        check_gradient(spec, ids, values)
    return Update(table, ids, values, Gradient(ids, staged), lr, counted=rows.counted)


def by_table(updates: Iterable[Update]) -> dict[Table, list[Update]]:
    groups: dict[Table, list[Update]] = {}
    for update in updates:
        groups.setdefault(update.table, []).append(update)
    return groups


def _scale(table: Table, members: int) -> float:
    return 1 / members if table.spec.reduce == "mean" else 1.0


def check_together(updates: Iterable[Update], members: int) -> None:
    """Refuse gradients that are valid one by one, but not as one step."""
    if members == 1:
        return
    for table, group in by_table(updates).items():
        spec, scale = table.spec, _scale(table, members)
        if len(rates := {update.lr for update in group}) > 1:
            raise InvalidValue(f"{spec}: the ranks disagree on lr: {sorted(rates)}")
        # The sum is worked out twice only where the ranks' peaks, with room for rounding, leave a doubt.
        peaks = sum(update.gradient.staged.peak for update in group if update.gradient)
        if 2 * scale * peaks >= spec.gradient_limit:
            total = add_n(SelectedRows(u.ids, complex_to_real(u.values, spec.precision), None) for u in group)
            check_gradient(spec, total.rows, total.values * scale)


def apply_updates(catalog: Catalog, updates: Iterable[Update], members: int) -> None:
    """Apply, in order, the updates of one round or of one asynchronous write."""
    groups = by_table(updates)
    for table, group in groups.items():
        if gradients := [update.gradient for update in group if update.gradient]:
            table.step(gradients, group[0].lr, _scale(table, members), counted=group[0].counted)
        else:
            for update in group:
                if update.deletes:
                    table.delete(update.ids)
                else:
                    table.assign(update.ids, update.values)
    if catalog.growing:
        catalog.recount(groups)
