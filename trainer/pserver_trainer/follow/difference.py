"""The rows to set and the ids to delete that take the serving tables to a later step, in one round."""

import functools

import numpy as np

from pserver_kernels.arrays import HostArray, Indices
from pserver_kernels.errors import BadValue
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import OutOfSpace
from pserver_proto.limits import size_text
from pserver_proto.wire.payload import Payload, PayloadPlan, components_of, ids_of

from ..batches.routing import Router
from ..protocol.session import ShardedWrite
from ..protocol.shards import Lend


class _Share:
    """One shard's rows of one table, or its ids to delete, in the batches in which they came."""

    def __init__(self) -> None:
        self.ids: list[Indices] = []
        self.values: list[HostArray] = []


class Difference:
    """A buffer of at most `limit` bytes. Whatever is too large for it or for a shard raises OutOfSpace."""

    def __init__(self, shards: int, limit: int) -> None:
        self._shards, self._limit = shards, limit
        self._size = 0
        self.rows = 0
        """How many it sets or deletes."""
        self._routers: dict[str, Router] = {}
        self._shares: dict[tuple[str, bool], list[_Share]] = {}
        """By the table's name, and whether they are deletes."""

    @property
    def names_a_table(self) -> bool:
        return bool(self._routers)

    def name(self, router: Router) -> None:
        """Have the round name a table, even if none of its rows change."""
        self._shares_of(router, deletes=False)

    def _shares_of(self, router: Router, *, deletes: bool) -> list[_Share]:
        self._routers[router.spec.name] = router
        return self._shares.setdefault((router.spec.name, deletes), [_Share() for _ in range(self._shards)])

    def add(self, router: Router, ids: Indices, values: HostArray | None) -> None:
        """Without `values`, the ids are to be deleted. No id may be added twice."""
        if not len(ids):
            return
        self.rows += len(ids)
        self._size += ids.nbytes + (0 if values is None else values.nbytes)
        if self._size > self._limit:
            raise OutOfSpace(f"the changes are over the {size_text(self._limit)} of --buffer")
        _, order, counts = router.placement.route(ids)
        shares = self._shares_of(router, deletes=values is None)
        for share, chosen in zip(shares, np.split(order, np.cumsum(counts[:-1])), strict=True):
            share.ids.append(ids[chosen])
            if values is not None:
                share.values.append(values[chosen])

    def cut(self, fingerprint: int, lend: Lend) -> ShardedWrite:
        """The buffer is emptied as the payloads are filled, so that the rows are not held twice."""
        parts = [self._part(shard, lend) for shard in range(self._shards)]
        return ShardedWrite([rows for rows, _ in parts], [data for _, data in parts], fingerprint=fingerprint)

    def _part(self, shard: int, lend: Lend) -> tuple[list[pb.Rows], Payload]:
        plan, listed = PayloadPlan(), []
        # Deletes come first, so that new rows take the slots that they free.
        for name, deletes in sorted(self._shares, key=lambda key: not key[1]):
            router, share = self._routers[name], self._shares[name, deletes][shard]
            spec, count = router.spec, sum(map(len, share.ids))
            rows = pb.Rows(table=name, count=count, ids_at=plan.place(8 * count), layout=router.spec_hash)
            if deletes:
                rows.delete = True
            else:
                rows.dim, rows.number, rows.complex = spec.dim, router.wire_number, spec.dtype.kind == "c"
                rows.values_at = plan.place(count * spec.dim * spec.dtype.itemsize)
            listed.append((rows, share))
        try:
            payload = plan.allocate(functools.partial(lend, shard))
        except BadValue as error:
            raise OutOfSpace(str(error)) from None
        for rows, share in listed:
            if share.ids:
                np.concatenate(share.ids, out=ids_of(rows, payload))
            if share.values:
                np.concatenate(share.values, out=components_of(rows, payload))
            share.ids, share.values = [], []
        return [rows for rows, _ in listed], payload
