"""What a client makes of the greetings of a shard's two copies."""

from pserver_proto import shard_pb2 as pb
from pserver_trainer.standings import claim_of, why_no_pair


def test_an_empty_primary_is_passed_over_only_at_the_address_of_an_earlier_copy():
    primary = pb.Standing(copy=1, address="a:1", serves=True, has_data=True)
    empty = pb.Standing(copy=2, address="b:1", serves=True)
    assert why_no_pair([primary, empty]) == "both its copies are primaries; start b:1 with --standby-of"
    primary.pairing.other_address = empty.address
    assert why_no_pair([empty, primary]) == ""
    assert max([empty, primary], key=claim_of) is primary
