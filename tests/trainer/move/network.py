"""A real client and a real mover on cores in this process, so that a move can be put between any two messages."""

import itertools
import time

import pserver
from pserver.shard.core.dispatch import handle
from pserver_proto import shard_pb2 as pb
from pserver_proto.wire.payload import EMPTY
from pserver_trainer.client import Client
from pserver_trainer.connection import Connection
from pserver_trainer.move.mover import Mover
from pserver_trainer.move.progress import Progress
from pserver_trainer.protocol.session import Seat, Session
from pserver_trainer.protocol.shards import Answer, Shards, following
from tests.direct import DirectTransport, new_cores, stored_rows


class Network(DirectTransport):
    """Cores by their addresses. `around` is given each request's core and a function that delivers it."""

    def __init__(self):
        super().__init__({}, None)
        self.around = lambda core, request, deliver: deliver()

    def add(self, count, disk_dir=None):
        added = {f"direct:{len(self.cores) + i}": core for i, core in enumerate(new_cores(count, disk_dir))}
        self.cores |= added
        return list(added)

    def _ask(self, shard, message):
        core, data = self.cores[message.route[shard]], message.request.SerializeToString()

        def deliver():
            return self.deliver(core, pb.Request.FromString(data), message.payload.copy())

        return self.around(core, message.request, deliver)

    def deliver(self, core, request, payload=EMPTY):
        answer = Answer(*handle(core, request, payload, time.monotonic()))
        core.catch_up()
        return answer

    def shards(self, addresses, patience=0.05):
        return Shards(addresses, time.monotonic, 1.0, patience)

    def connect(self, addresses, mode="async", *, world_size=1, resize=False):
        seat = Seat("job", 0, world_size) if mode == "sync" else None
        session = Session(self.shards(addresses), mode, seat, resize=resize)
        self.run(lambda _: following(session, session.open))
        return Client(Connection(session, self))

    def move(self, old, new, progress=None):
        mover = Mover(self.shards(old, 0.01), self.shards(new), progress or Progress())
        try:
            self.run(lambda _: mover.run())
        except pserver.PServerError:
            self.run(lambda _: mover.give_up())
            raise

    def move_at(self, place, old, new):
        """Move at a later message. Returns a list, which then has "moved" or "refused" in it.

        At an even place the move comes first. At an odd one the answer is lost, and the request is sent again.
        """
        places, plain, outcomes = itertools.count(0, 2), self.around, []

        def around(core, request, deliver):
            if next(places) == place - place % 2:
                self.around = plain
                if place % 2:
                    deliver()
                try:
                    self.move(old, new)
                    outcomes.append("moved")
                except pserver.PServerError as error:
                    assert "load" in str(error) or "only some shards" in str(error)
                    outcomes.append("refused")
            return deliver()

        self.around = around
        return outcomes

    def rows(self, addresses):
        return {key: row for address in addresses for key, row in stored_rows(self.cores[address]).items()}
