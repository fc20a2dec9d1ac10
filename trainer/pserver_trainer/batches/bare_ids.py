"""The calls that send ids without values, other than a pull: `delete`, `contains` and `state`."""

from typing import Any

import numpy as np

from pserver_kernels.arrays import HostArray, Indices, as_ids, is_cupy
from pserver_kernels.cpu.ids import SHARD_SHIFT
from pserver_kernels.devices import backend_of
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import PServerError, TableConflict
from pserver_proto.wire.payload import IDS, Payload, PayloadPlan, Records, decode_records, put_ids

from ..protocol.session import ShardedWrite, fingerprint_of
from ..protocol.shards import Lend, Message, Op, Shards
from .routing import Router


def _host_ids(router: Router, given: Any) -> Indices:
    if is_cupy(given):
        from . import gpu

        with gpu.device_of(given):
            ids = backend_of(given).to_host(as_ids(given, router.subject))
    else:
        ids = as_ids(given, router.subject)
    router.check(ids)
    return ids


def _share(router: Router, ids: Indices, shard: int, lend: Lend) -> tuple[pb.Rows, Payload]:
    room = PayloadPlan()
    room.place(ids.nbytes)
    payload = room.allocate(lambda size: lend(shard, size))
    put_ids(payload, [ids])
    return pb.Rows(table=router.spec.name, count=len(ids), layout=router.spec_hash), payload


def cut_delete(router: Router, given: Any, lend: Lend) -> ShardedWrite:
    # Sorted, so that a restarted rank's delete is known in any order, such as that of a set or a scan.
    plan = router.new_plan(np.unique(_host_ids(router, given)))
    all_rows, payloads = [], []
    for shard, ids in enumerate(plan.ids):
        rows, payload = _share(router, ids, shard, lend)
        rows.delete = True
        all_rows.append([rows])
        payloads.append(payload)
    fingerprint = fingerprint_of(b"delete", router.spec.name.encode(), plan.given.view(np.uint8).data)
    return ShardedWrite(all_rows, payloads, max(map(len, payloads)) + 4096, fingerprint, specs=[router.spec])


def contains(shards: Shards, router: Router, given: Any, lend: Lend) -> Op[HostArray]:
    ids = _host_ids(router, given)
    found = {"stored": np.empty(ids.size, IDS)}
    yield from _inspect(shards, router, ids, found, lend, state=False)
    return found["stored"].astype(np.bool_).reshape(ids.shape)


def state(shards: Shards, router: Router, given: Any, lend: Lend) -> Op[Records]:
    ids, spec, form = _host_ids(router, given), router.spec, router.spec.row_format
    found = {
        name: np.empty((ids.size, columns.stop - columns.start), form.dtype)
        for name, columns in form.state_columns.items()
    }
    yield from _inspect(shards, router, ids, found, lend, state=True)
    return {
        name: part.reshape(ids.shape)
        if name == form.rowwise_name
        else part.view(spec.dtype).reshape(*ids.shape, spec.dim)
        for name, part in found.items()
    }


def _inspect(
    shards: Shards, router: Router, ids: Indices, out: Records, lend: Lend, *, state: bool
) -> Op[None]:
    """Fill each array of `out`, which has a row for each id, from the shards' columns of that name."""
    plan, messages = router.new_plan(ids), {}
    for shard, some in enumerate(plan.ids):
        if len(some):
            rows, payload = _share(router, some, shard, lend)
            messages[shard] = Message(pb.Request(inspect=pb.Inspect(rows=rows, state=state)), payload)
    owners, places = plan.slots >> SHARD_SHIFT, plan.slots & (1 << SHARD_SHIFT) - 1
    for shard, (reply, payload) in (yield from shards.read(messages)).items():
        records = decode_records(reply.records, payload)
        if "stored" not in records:
            call = "state" if state else "contains"
            raise PServerError(f"{router.spec}: {shards.name(shard)} is too old for {call}(); upgrade it")
        if state:
            del records["stored"]
        expected = {name: ((len(plan.ids[shard]), *a.shape[1:]), a.dtype) for name, a in out.items()}
        if {name: (array.shape, array.dtype) for name, array in records.items()} != expected:
            raise TableConflict(
                f"{router.spec} has been made again with another optimizer; attach to it again"
            )
        mine = np.flatnonzero(owners == shard)
        for name, array in records.items():
            out[name][mine] = array[places[mine]]
