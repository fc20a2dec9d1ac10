"""A standby's side of a pair: it logs the primary's records, says so, and then applies them."""

import functools
from collections.abc import Callable

from pserver_kernels.errors import BadValue
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import REFUSALS, Busy, PServerError
from pserver_proto.wire.payload import Payload

from ..core import dispatch
from ..core.feed import unpack
from ..core.pair import PRIMARY
from ..core.shard import ShardCore
from .contact import Contact
from .host import Host, Settings
from .joiner import Joiner
from .leader import HOLD_SECONDS
from .succession import Succession

_FIRST_PAUSE_SECONDS, _LAST_PAUSE_SECONDS = 0.01, 0.25
_FIRST_REST_SECONDS, _LAST_REST_SECONDS = 1.0, 300.0


class Follower:
    """Keeps a copy that is not the primary up with the one that is."""

    def __init__(
        self, core: ShardCore, host: Host, settings: Settings, contact: Contact, succession: Succession
    ) -> None:
        self._core, self._pair, self._host = core, core.pair, host
        self._settings, self._contact, self._succession = settings, contact, succession
        self.joiner = Joiner(core, host, settings, succession)
        self._beat = 0
        self._rest = _FIRST_REST_SECONDS
        self.problem = ""

    @property
    def _can_follow(self) -> bool:
        pair = self._pair
        return not (pair.role == PRIMARY or pair.stands_down or pair.pairing.gave_way)

    async def run(self, standing: Callable[[], pb.Standing]) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            address = self._contact.address
            if self._pair.role == PRIMARY or self._succession.may_claim or not address:
                self.problem = ""
                await self._succession.changed.wait()
                continue
            try:
                if self._can_follow:
                    await self._follow(address)
                else:
                    await self.joiner.take_pass(address, standing())
                    self._succession.changed.notify()
                self.problem, pause = "", _FIRST_PAUSE_SECONDS
            except (*REFUSALS, OSError) as error:
                self.problem = f"it cannot follow {address}: {error}"
                await self._host.sleep(pause)
                pause = min(2 * pause, _LAST_PAUSE_SECONDS)

    async def _follow(self, address: str) -> None:
        pair, host = self._pair, self._host
        await host.sync()
        if not self._can_follow:
            return
        follow = pb.Follow(copy=pair.copy, number=pair.number, beat=self._beat, durable=host.is_durable)
        patience = HOLD_SECONDS + self._settings.failover_after
        request = pb.Request(follow=follow, lineage=self._core.lineage)
        reply, packed = await host.ask("records", address, request, patience)
        if reply.HasField("failure"):
            raise PServerError(reply.failure.message)
        if reply.batch.gap and self._can_follow:
            await self._succession.give_way()
        for record, payload in unpack(reply.batch, packed):
            await self._take(record, payload)
        self._beat = reply.batch.beat

    async def _take(self, record: pb.Request, payload: Payload) -> None:
        self.joiner.start_afresh()
        try:
            work = functools.partial(self._log, record, payload)
            await self._host.alone(work, slow=self._host.is_slow(record, payload))
        except Busy:
            raise  # The same records will come again.
        except REFUSALS as refusal:
            await self._step_aside(refusal)
        if record.HasField("pairing"):
            self._succession.changed.notify()

    def _log(self, record: pb.Request, payload: Payload) -> None:
        if not self._can_follow:
            raise Busy("its role has changed")
        number = self._pair.number
        self._core.check_backlog()
        dispatch.take_record(self._core, record, payload, self._host.now())
        if record.HasField("pairing"):
            self._core.catch_up()
        if self._pair.number != number + 1:
            raise BadValue(f"record {number + 1} means nothing to this copy; run the same version on both")

    async def _step_aside(self, refusal: Exception) -> None:
        """Let the primary go on at once. Joining again is costly, and may well end the same way."""
        self.problem = f"it cannot take its primary's records: {refusal}"
        if self._can_follow:
            await self._succession.give_way()
        await self._host.sleep(self._rest)
        self._rest = min(2 * self._rest, _LAST_REST_SECONDS)
        raise refusal
