"""Every change of a copy's role, and the arbiter's say in it."""

from collections.abc import Callable

from pserver_proto import shard_pb2 as pb
from pserver_proto.wire.payload import EMPTY

from ..core import dispatch
from ..core.pair import JOINING, PRIMARY, STANDBY
from ..core.shard import ShardCore
from .contact import Contact
from .entries import entry_in, ids_of, is_later, with_entry
from .flusher import Flusher
from .host import Host, Settings

Wish = Callable[[pb.Pairing | None], pb.Pairing | None]
"""Takes the arbiter's entry, and returns the one to put in its place, if any."""


class Succession:
    """Decides which copy goes on alone, and logs it."""

    def __init__(self, core: ShardCore, host: Host, settings: Settings, contact: Contact) -> None:
        self._core, self._pair = core, core.pair
        self._host, self._settings, self._contact = host, settings, contact
        self.changed = host.new_signal()
        """Notified when the copy's role or its partner may have changed."""
        self.entry: pb.Pairing | None = None
        """What the arbiter has last said of this shard."""
        self.may_claim = False
        """This copy is new, and becomes the primary if the arbiter knows no other."""
        self.is_founding = False
        """An operator is making this copy the primary of a new lineage."""
        self.flusher = Flusher(core.pair, host)
        self.problem = ""

    @property
    def is_registered(self) -> bool:
        """Whether the arbiter, if there is one, is known to agree with this copy's log."""
        if not self._settings.arbiter:
            return True
        return self.entry is not None and ids_of(self.entry) == ids_of(self._pair.pairing)

    async def change(self, decide: Callable[[], pb.Pairing | None]) -> None:
        """Log a pairing. It is chosen only once the core is free, since anything may happen until then."""

        def work() -> None:
            if pairing := decide():
                dispatch.replay(self._core, pb.Request(pairing=pairing), EMPTY, self._host.now())

        await self._host.alone(work)
        self.changed.notify()

    async def give_way(self) -> None:
        """Promise to acknowledge nothing more, and to join anew."""
        before = self._pair.pairing
        await self.change(lambda: self._given_way() if self._pair.pairing is before else None)

    def _given_way(self) -> pb.Pairing | None:
        if self._pair.pairing.gave_way or self._pair.stands_down:
            return None
        pairing = pb.Pairing(gave_way=True)
        pairing.MergeFrom(self._pair.pairing)
        return pairing

    def _alone(self) -> pb.Pairing:
        return pb.Pairing(
            lineage=self._core.lineage,
            epoch=self._pair.pairing.epoch + 1,
            primary=self._pair.copy,
            primary_address=self._settings.address,
            other_address=self._contact.address,
        )

    async def go_alone(self, *, is_sure: bool) -> None:
        """Try to take over, or to drop the standby. It `is_sure` if the other copy cannot be doing the same."""
        pair, before = self._pair, self._pair.pairing

        def wish(entry: pb.Pairing | None) -> pb.Pairing | None:
            if pair.pairing is not before or pair.role == JOINING or not before.standby:
                return None
            return self._alone() if self._may_go_alone(entry, is_sure) else None

        if self._settings.arbiter:
            await self._consult(wish)
        elif is_sure:
            await self.change(lambda: wish(before))

    def _may_go_alone(self, entry: pb.Pairing | None, is_sure: bool) -> bool:
        mine = self._pair.pairing
        if entry is None:
            return is_sure
        if ids_of(entry) == ids_of(mine):
            return True
        # The arbiter has not heard of the standby, so a power cut may have made the primary forget it.
        return is_later(mine, entry) and (is_sure or self._pair.role == PRIMARY)

    async def register(self) -> None:
        """Bring the arbiter level with this copy's log, or the log level with the arbiter."""
        await self._consult(self._own_entry)

    def _own_entry(self, entry: pb.Pairing | None) -> pb.Pairing | None:
        pair, mine = self._pair, pb.Pairing(primary_address=self._settings.address)
        mine.MergeFrom(pair.pairing)
        if entry is not None:
            return mine if pair.role == PRIMARY and is_later(mine, entry) else None
        is_agreed = not mine.standby or self._contact.standing.role == STANDBY
        return mine if self.may_claim or (pair.serves and is_agreed) else None

    async def found(self) -> None:
        """Become the primary of a new lineage, whatever the arbiter says of an earlier one."""
        first = self._alone()
        if self._settings.arbiter:
            await self._consult(lambda _: first)

        def decide() -> pb.Pairing | None:
            if self._pair.copy != first.primary:
                return None
            self._pair.stand_down(False)
            return first

        await self.change(decide)

    async def _consult(self, wish: Wish) -> None:
        host, shard = self._host, self._core.catalog.shard
        while True:
            version, text = await host.read_arbiter()
            entry = entry_in(text, shard)
            if not (wanted := wish(entry)):
                break
            if wanted.standby:
                await self.flusher.flush()  # That standby may now take over, so no restart may forget it.
            if await host.swap_arbiter(version, with_entry(text, shard, wanted)):
                entry = wanted
                break
        self.entry, self.problem = entry, ""
        if not entry and self._pair.role == STANDBY:
            self.problem = "its arbiter does not know this shard; give both copies the same --arbiter"
        if entry:
            await self.change(lambda: self._obey(entry))

    def _obey(self, entry: pb.Pairing) -> pb.Pairing | None:
        pair = self._pair
        if self.may_claim:
            self.may_claim = False
            pair.stand_down(entry.primary != pair.copy)
        if pair.role == JOINING and entry.primary != pair.copy:
            self._contact.hint = entry.primary_address
        if pair.stands_down or not is_later(entry, pair.pairing):
            return None
        if entry.primary == pair.copy and not entry.standby:
            return entry  # Even if it has given way since its swap, as the other copy can no longer go on.
        return self._given_way() if pair.is_named else None
