"""The text that an arbiter keeps: a JSON object with one Pairing for each shard, so that a cluster needs one key."""

import json

from google.protobuf import json_format

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import PServerError


def entry_in(text: str, shard: int) -> pb.Pairing | None:
    try:
        found = json.loads(text or "{}").get(str(shard))
        return found and json_format.ParseDict(found, pb.Pairing(), ignore_unknown_fields=True)
    except (ValueError, AttributeError, TypeError, json_format.ParseError):
        raise PServerError("the arbiter's key holds something that pserver has not written") from None


def with_entry(text: str, shard: int, entry: pb.Pairing) -> str:
    fields = json_format.MessageToDict(entry, preserving_proto_field_name=True)
    return json.dumps(json.loads(text or "{}") | {str(shard): fields})


def ids_of(pairing: pb.Pairing) -> tuple[int, int, int, int]:
    """All but the addresses, which are only hints."""
    return pairing.lineage, pairing.epoch, pairing.primary, pairing.standby


def is_later(pairing: pb.Pairing, than: pb.Pairing) -> bool:
    """An epoch begins with a primary alone, and may then gain one standby."""
    if pairing.lineage != than.lineage:
        return False
    return (pairing.epoch, bool(pairing.standby)) > (than.epoch, bool(than.standby))
