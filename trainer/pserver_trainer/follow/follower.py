"""One poll: freeze the source, read what the serving tables lack, and give it to them."""

import contextlib
import dataclasses
import logging
import time
from pathlib import Path

from pserver_kernels.errors import BadValue
from pserver_proto.errors import CheckpointError, ClusterMismatch, OutOfSpace
from pserver_proto.formats.row_files import check_contents
from pserver_proto.wire.payload import number_of

from ..batches.routing import Router
from ..copies import close_reader
from ..protocol.views import Piece, Reader, View, Wanted
from .clusters import CannotFollow, Cluster
from .comparison import Comparison
from .difference import Difference
from .metrics import Progress
from .plan import Plan, Served, make_plan, origin_of
from .serving import Serving
from .spool import spool, temporary_folder

logger = logging.getLogger("pserver")


class _Reading:
    """The taker of a view's pieces, which collects those of the tables that a round will change."""

    def __init__(self, serving: Serving, served: Served, view: View, plan: Plan, buffer: int) -> None:
        self._view = view
        self.difference = Difference(served.shards, buffer)
        self.routers = {
            name: Router(spec, served.shards, number_of(spec.precision)) for name, spec in plan.specs.items()
        }
        self._loaded = set(plan.load)
        self.comparisons = {
            name: Comparison(
                serving,
                router,
                view.tables[name].written_only,
                sum(s.rows for s in served.sections[name]),
                self.difference,
            )
            for name, router in self.routers.items()
            if name not in self._loaded and not view.tables[name].changes_only
        }

    def see(self, piece: Piece) -> None:
        router, ids = self.routers[piece.table], piece.records["ids"]
        if not len(ids):
            return
        if piece.removed:
            self.difference.add(router, ids, None)
            return
        try:
            check_contents(router.spec, piece.records)
        except BadValue as error:
            raise CheckpointError(f"the source's step is not fit to be served: {error}") from None
        if comparison := self.comparisons.get(piece.table):
            comparison.add(ids, piece.records["values"])
        elif piece.table not in self._loaded:
            self.difference.add(router, ids, piece.records["values"])

    def finish(self) -> None:
        for comparison in self.comparisons.values():
            comparison.finish()


class Follower:
    """The keeper of one serving cluster. It stores nothing, so it may be killed at any moment."""

    def __init__(self, source: Cluster, target: Cluster, *, buffer: int, takeover: bool = False) -> None:
        self._source, self._serving = source, Serving(target, takeover=takeover)
        self._buffer = buffer
        self._cursors: dict[str, str] = {}
        """A round whose outcome is unknown leaves these valid, since changes may be applied twice."""
        self._kept: set[str] = set()
        self._is_open = False
        self.is_loading = False
        """Whether ending the process now would leave serving tables without rows."""
        self.progress = Progress()

    def poll(self) -> None:
        """Bring the serving cluster to the source's present step. After any error but CannotFollow, call it again."""
        was_open, self._is_open = self._is_open, False
        if not was_open:
            self._open()
        try:
            self._catch_up(load_all=False)
        except OutOfSpace as error:
            self._catch_up(load_all=True)
            logger.warning("every table had to be loaded, while readers waited: %s", error)
        self._is_open = True

    def _open(self) -> None:
        # The serving shards are not touched until they are known not to be the source, and it can be read.
        self._source.open()
        if mismatch := self._source.shards.mismatch:
            raise ClusterMismatch(mismatch)
        self._serving.join(self._source.shards.lineages)
        if not self._serving.has_all_written:
            self._cursors = {}

    def _catch_up(self, *, load_all: bool) -> None:
        served, origin = Served(self._serving.look()), origin_of(self._source.shards.lineages)
        usable = () if load_all else served.sections.keys() - served.unreadable
        since = {n: c for n, c in self._cursors.items() if n in usable and served.origins.get(n) == origin}
        wanted = Wanted(values_only=True, track=True, since=since, written_only=True)
        reader = Reader(self._source.shards)
        frozen_at = time.monotonic()
        with contextlib.ExitStack() as stack:
            try:
                view = self._freeze(reader, wanted)
                self._note_kept(served.to_keep(view, origin))
                if self._kept and not (view.tables.keys() - self._kept or served.needs_load):
                    # There is no step to serve, but the source may have dropped the last table that was followed.
                    self._drop(sorted(served.sections.keys() - self._kept))
                    return
                if self._kept & view.tables.keys():
                    wanted = _narrowed(wanted, view.tables.keys() - self._kept)
                    view = self._freeze(reader, wanted)
                plan = make_plan(view, served, self._kept, load_all=load_all)
                if any(view.tables[name].changes_only for name in plan.load):
                    view = self._freeze(reader, dataclasses.replace(wanted, since={}))
                    plan = make_plan(view, served, self._kept, load_all=load_all)
                self._serving.check_can_hold(served.infos, plan.specs.values())
                reading = _Reading(self._serving, served, view, plan, self._buffer)
                folder = stack.enter_context(temporary_folder()) if plan.load or served.needs_load else None
                self._read(view, plan, reading, folder)
            finally:
                close_reader(self._source.transport, reader)
            reading.finish()
            self._apply(plan, reading, folder, served, view.step)
        self._serving.note_written()
        self._cursors = {name: table.cursor for name, table in view.tables.items()}
        self.progress.frozen_at, self.progress.step = frozen_at, view.step

    def _freeze(self, reader: Reader, wanted: Wanted) -> View:
        if not (view := self._source.do(reader.freeze(wanted))):
            raise CannotFollow("--from: some shard is too old for pserver follow; upgrade it")
        return view

    def _note_kept(self, kept: set[str]) -> None:
        if new := sorted(kept - self._kept):
            logger.warning(
                "still serving the old rows of %s: the source has never dropped them, and has no rows to put in "
                "their place, as when it has come back empty",
                _listed(new),
            )
        self._kept = kept
        self.progress.kept_tables = len(kept)

    def _read(self, view: View, plan: Plan, reading: _Reading, folder: Path | None) -> None:
        if folder:
            spool(self._source, view, {name: plan.specs[name] for name in plan.load}, reading.see, folder)
        while not view.is_read:
            for piece in self._source.run(view.read):
                reading.see(piece)

    def _drop(self, names: list[str]) -> None:
        for name in names:
            self._serving.drop(name)
            logger.info("dropped table %r", name)

    def _apply(self, plan: Plan, reading: _Reading, folder: Path | None, served: Served, step: int) -> None:
        serving, difference = self._serving, reading.difference
        origin = origin_of(self._source.shards.lineages)
        self._drop(plan.drop)
        for name in plan.tag:
            serving.give_tag(plan.specs[name])
        staying = plan.specs.keys() - plan.load
        for name in staying:
            if served.origins.get(name) != origin:
                difference.name(reading.routers[name])
        if difference.names_a_table or (step != served.step and (staying or not folder)):
            serving.apply(difference, origin, step)
        self.progress.rows += difference.rows
        self.progress.comparisons += len(reading.comparisons)
        if reading.comparisons:
            logger.info("compared %s with the source at step %d", _listed(sorted(reading.comparisons)), step)
        if not folder:
            return
        try:
            self.is_loading = True
            serving.load(folder)
            loaded = Difference(served.shards, self._buffer)
            for name in plan.load:
                loaded.name(reading.routers[name])
            serving.apply(loaded, origin, step)
        finally:
            self.is_loading = False
        self.progress.loads += len(plan.load)
        logger.info("loaded %s at step %d", _listed(plan.load), step)


def _narrowed(wanted: Wanted, names: set[str]) -> Wanted:
    since = {name: cursor for name, cursor in wanted.since.items() if name in names}
    return dataclasses.replace(wanted, names=sorted(names), since=since)


def _listed(names: list[str]) -> str:
    return f"table {names[0]!r}" if len(names) == 1 else f"{len(names)} tables {names[:20]}"
