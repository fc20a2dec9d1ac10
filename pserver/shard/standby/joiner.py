"""Takes a copy of a primary that goes on serving."""

import functools
import itertools
import math

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import PServerError
from pserver_proto.wire.payload import Payload, decode_records

from ..core.feed import unpack
from ..core.moves import take_piece
from ..core.pair import JOINING
from ..core.shard import ShardCore
from .host import Host, Settings
from .succession import Succession

_FREE_PASSES = 2


class Joiner:
    """Copies in passes. If too many records have piled up behind one, the next takes only the rows that changed."""

    def __init__(self, core: ShardCore, host: Host, settings: Settings, succession: Succession) -> None:
        self._core, self._host, self._succession = core, host, succession
        self._patience = settings.longest_wait
        self.is_copying = False
        self.start_afresh()

    def start_afresh(self) -> None:
        """Call this when the tables are no longer just what the last pass has brought."""
        self._since: dict[str, pb.Moment] = {}
        self._sizes: list[int] = []
        """The bytes of each pass."""

    @property
    def _is_gaining(self) -> bool:
        before, last = [math.inf, math.inf, *self._sizes][-2:]
        return len(self._sizes) < _FREE_PASSES or last < before / 2

    async def take_pass(self, address: str, standing: pb.Standing) -> None:
        wanted = pb.Enlist(
            standing=standing,
            since=self._since,
            copy=self._host.new_id(),
            holds_writers=not self._is_gaining,
            primary_address=address,
        )
        enlisted, parts = await self._ask(address, pb.Request(enlist=wanted))
        if self._succession.is_founding or self._core.pair.role != JOINING:
            return
        self.is_copying = True
        try:
            await self._copy(address, enlisted, parts)
        finally:
            self.is_copying = False

    async def _copy(self, address: str, enlisted: pb.Reply, parts: Payload) -> None:
        core, host = self._core, self._host
        self._since = {}
        await host.alone(lambda: self._check_and_stand_down(enlisted.snapshot))
        await host.discard_data(address)
        kept = [name for name, table in enlisted.view.tables.items() if table.changes_only]
        await host.alone(lambda: core.thaw(enlisted.snapshot, host.now(), kept), slow=True)
        self._sizes.append(await self._read_view(address, enlisted.view.key))
        await self._ask(address, pb.Request(close_view=pb.CloseView(reader=core.pair.copy)))
        await host.alone(lambda: self._finish(enlisted.batch, parts), slow=True)
        self._since = {name: table.moment for name, table in enlisted.view.tables.items()}
        await host.keep_data()
        core.pair.stand_down(False)

    def _check_and_stand_down(self, state: pb.Snapshot) -> None:
        self._core.catalog.check_fit(list(state.info.tables), alone=True)
        self._core.pair.stand_down()

    async def _read_view(self, address: str, key: int) -> int:
        size = 0
        for number in itertools.count(1):
            request = pb.Request(read_view=pb.ReadView(key=key, piece=number, hurried=True))
            reply, payload = await self._ask(address, request)
            if reply.piece.table:
                await self._host.alone(functools.partial(self._take_piece, reply, payload), slow=True)
            size += len(payload)
            if reply.piece.last:
                break
        return size

    def _take_piece(self, reply: pb.Reply, payload: Payload) -> None:
        with self._core.catalog.unlimited():
            take_piece(self._core, reply.piece, decode_records(reply.records, payload))

    def _finish(self, parts: pb.Batch, packed: Payload) -> None:
        for record, payload in unpack(parts, packed):
            self._core.thaw_part(record.part, payload)

    async def _ask(self, address: str, request: pb.Request) -> tuple[pb.Reply, Payload]:
        reply, payload = await self._host.ask("records", address, request, self._patience)
        if reply.HasField("failure"):
            raise PServerError(reply.failure.message)
        return reply, payload
