"""Follows a shard's views through its replies, and compares each with the scans that were made at its freeze."""

from typing import NamedTuple

from pserver.shard.core.dispatch import handle
from pserver_kernels.cpu.stored import widened
from pserver_proto import shard_pb2 as pb
from pserver_proto.wire.payload import EMPTY, decode_records
from tests.direct import is_vast, stored_rows


class _View(NamedTuple):
    freeze: pb.Freeze
    tables: dict
    rows: dict
    pieces: dict
    precisions: dict


class ViewChecker:
    """It counts what it has checked in `seen`."""

    def __init__(self, seen):
        self._seen, self._views = seen, {}
        self._moments = {}  # For each table and moment that a view has given, the rows of that time.

    def hear(self, core, request, reply, payload):
        if reply.view.key:
            every = {only: stored_rows(core, written_only=only) for only in (False, True)}
            rows = every[_is_written_only(request.freeze)]
            precisions = {table.spec.name: table.spec.precision for table in core.catalog}
            self._views[reply.view.key] = _View(request.freeze, reply.view.tables, rows, {}, precisions)
            for name, table in reply.view.tables.items():
                self._moments[name, table.moment.SerializeToString()] = every
                if is_vast(found := core.catalog.get(name)) and not _is_written_only(request.freeze):
                    assert table.rows == found.implied_rows
                elif request.freeze.count:
                    assert table.rows == len(_part(rows, name, values_only=True))
        elif request.HasField("rank_view"):
            self._hear_ranking(core, request.rank_view, reply, payload)
        elif request.HasField("read_view") and not reply.HasField("failure"):
            view = self._views[request.read_view.key]
            piece = _entries(reply, payload, view.precisions)
            self._seen["piece again"] += bool(piece) and request.read_view.piece in view.pieces
            assert view.pieces.setdefault(request.read_view.piece, piece) == piece
            if reply.piece.last:
                self._check(view)
                now = stored_rows(core, written_only=_is_written_only(view.freeze))
                self._seen["view of tables that have changed"] += view.rows != now

    def _hear_ranking(self, core, wanted, reply, payload):
        """A ranking takes a piece without showing it, so the piece is read again for the check of the whole view."""
        if not (view := self._views.get(wanted.key)) or reply.failure.code == pb.Failure.VIEW_LOST:
            return
        again = pb.Request(read_view=pb.ReadView(key=wanted.key, piece=wanted.piece))
        self.hear(core, again, *handle(core, again, EMPTY, core.now))
        if reply.piece.table:
            found = decode_records(reply.records, payload)
            assert set(found["ids"].tolist()) <= {key for (_, _, key), _ in view.pieces[wanted.piece]}
            assert found["counts"].sum() == len(found["ids"]) and int(found["counts"].max()) <= wanted.k
            self._seen["ranking"] += len(found["ids"]) > 0

    def _check(self, view):
        entries = [entry for piece in view.pieces.values() for entry in piece]
        given, values_only = dict(entries), view.freeze.values_only
        assert len(given) == len(entries), "each id comes once"
        assert {name for name, _, _ in given} <= set(view.tables)
        for name, table in view.tables.items():
            expected, found = _part(view.rows, name, values_only), _part(given, name, values_only=False)
            if not table.changes_only:
                assert found == expected
                continue
            assert found == {key: expected.get(key) for key in found}
            # A moment that the fuzzer has made up stands for no rows in particular.
            earlier = self._moments.get((name, view.freeze.since[name].SerializeToString()))
            if earlier is not None:
                patched = _part(earlier[_is_written_only(view.freeze)], name, values_only) | found
                assert {key: row for key, row in patched.items() if row} == expected
                self._seen["view of changes"] += any(found.values())
                self._seen["view of removals"] += not all(found.values())


def _is_written_only(freeze):
    """Whether the view leaves out the rows of a dense table on the disk tier that have never been written."""
    return freeze.written_only or not freeze.values_only


def _entries(reply, payload, precisions):
    """In the form of `stored_rows`, with None for an id that is removed."""
    piece, records = reply.piece, decode_records(reply.records, payload)
    if "values" in records:
        records["values"] = widened(records["values"], precisions[piece.table])
    content = pb.Scan.WAITING if piece.content == pb.Scan.WAITING else pb.Scan.ROWS
    return [
        (
            (piece.table, content, int(key)),
            None if piece.removed else {name: array[i].tobytes() for name, array in records.items()},
        )
        for i, key in enumerate(records.get("ids", ()))
    ]


def _part(rows, table, values_only):
    return {
        key: {name: row[name] for name in ("ids", "values")} if values_only else row
        for key, row in rows.items()
        if key[0] == table and not (values_only and key[1] == pb.Scan.WAITING)
    }
