"""What a core does for its other copy: it logs who is who, and freezes all of itself for a copy that is joining."""

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import InvalidValue
from pserver_proto.wire.payload import Allocate, Payload

from .feed import Feed, Record, pack
from .freezing import add_table
from .shard import Change, ShardCore


def refuse_request(*_: object) -> None:
    raise InvalidValue("a Pairing is only a record of the log; send Promote to change a copy's role")


def check_pairing(shard: ShardCore, pairing: pb.Pairing, _: Payload) -> Change:
    return Change(pairing, essential=True)


def apply_pairing(shard: ShardCore, pairing: pb.Pairing, _: None) -> None:
    shard.pair.take(pairing)


def enlist(shard: ShardCore, wanted: pb.Enlist, reply: pb.Reply, allocate: Allocate) -> Payload:
    """Open a view of every table, and a feed of the records that come after it."""
    pair, freeze = shard.pair, pb.Freeze(track=True, since=wanted.since, with_expired=True)
    end_feed(shard)
    view = shard.views.open(wanted.copy, shard.now)
    try:
        for table in shard.catalog:
            add_table(shard, view, table, freeze, reply.view.tables[table.spec.name])
        parts = [
            Record(pb.Request(part=each.part).SerializeToString(), each.payload)
            for each in shard.rounds.parts.values()
        ]
        payload = pack(parts, reply.batch, allocate)
    except BaseException:
        shard.views.close(wanted.copy)
        raise
    reply.view.key = view.key
    reply.snapshot.CopyFrom(shard.state())
    reply.snapshot.copy = wanted.copy
    reply.snapshot.pairing.CopyFrom(pair.pairing)
    reply.snapshot.pairing.primary_address = wanted.primary_address
    pairing = pb.Pairing(standby=wanted.copy)
    pairing.MergeFrom(reply.snapshot.pairing)
    pairing.other_address = wanted.standing.address
    pair.feed = Feed(pairing, pair.number, holds_writers=wanted.holds_writers)
    return payload


def end_feed(shard: ShardCore) -> None:
    """Give up on a copy that is joining."""
    if (feed := shard.pair.feed) and not shard.pair.pairing.standby:
        shard.views.close(feed.copy)
        shard.pair.feed = None
