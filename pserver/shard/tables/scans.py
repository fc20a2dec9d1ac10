"""Reads a table out piece by piece, with the rows that the disk tier has never had to store."""

import numpy as np

from pserver_kernels.arrays import Indices
from pserver_kernels.cpu.stored import first_rows, first_state, widened
from pserver_proto import shard_pb2 as pb
from pserver_proto.wire.payload import Records

from .table import Table


def unwritten(table: Table, content: int, offsets: Indices, slots_then: int) -> tuple[Records, Indices]:
    """Of these `implied_rows`: those that had no slot when there were `slots_then`, and the others' slots.

    A dense table never frees a slot, so the later ones were all given out since.
    """
    form, ids = table.form, table.ids_at(offsets)
    slots = table.rows.find(ids, table.steps)
    written = (slots >= 0) & (slots < slots_then)
    ids = ids[~written]
    records = {"ids": ids, "values": widened(first_rows(form, ids), form.dtype)}
    if content == pb.Scan.ROWS and form.state_width:
        records["state"] = first_state(form, len(ids))
    return records, slots[written]


def is_in_slot_order(table: Table, written_only: bool) -> bool:
    """Whether a scan's order depends on how the rows came to be stored, rather than on their ids alone."""
    return table.spec.grows and (written_only or not table.implied_rows)


def scan_piece(table: Table, content: int, cursor: int, written_only: bool = False) -> tuple[Records, int]:
    """One piece, with its values in the table's precision, and the cursor of the next or 0."""
    slot_map = table.waiting if content == pb.Scan.WAITING else table.rows
    if slot_map is None:
        return {}, 0
    implied_rows = None if written_only else table.implied_rows
    end = implied_rows or slot_map.end
    start = min(cursor, end)
    stop = min(start + table.rows_per_piece, end)
    places = np.arange(start, stop)
    implied, slots = unwritten(table, content, places, slot_map.end) if implied_rows else ({}, places)
    records = table.records(content, slots, table.steps)
    if "values" in records:
        records["values"] = widened(records["values"], table.form.dtype)
    records |= {name: np.concatenate([records[name], more]) for name, more in implied.items()}
    return records, stop if stop < end else 0
