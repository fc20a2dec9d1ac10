"""Ties tables to the run that trained them, so that no run goes on from another's rows."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import asdict
from typing import TYPE_CHECKING

from pserver.models.recipe import Recipe, digest
from pserver_proto.errors import TableConflict
from pserver_proto.tables.initializers import Normal
from pserver_proto.tables.optimizers import SGD

if TYPE_CHECKING:
    from pserver_trainer.client import Client

MARK_TABLE = "train-settings"
_OTHER_RUN = (
    "the shards hold a run with other data or settings; repeat its command "
    "(--epochs may grow), or use a new --data-dir or fresh shards"
)


def mark_of(recipe: Recipe) -> Normal:
    """The mark is the seed in the spec of a one-row table, which shards and checkpoints keep for us."""
    return Normal(seed=int(digest(asdict(recipe))[:8], 16))


def inspect(reader: Client, recipe: Recipe, names: Collection[str], *, saving: bool) -> bool:
    """Refuse shards that the run must not join, since joining ends their last job. Say if they have trained it."""
    tables = {info.spec.name: info for info in reader._describe()[0].tables}
    if MARK_TABLE in tables and tables[MARK_TABLE].spec.init.seed != mark_of(recipe).seed:
        raise ValueError(_OTHER_RUN)
    if saving and (others := sorted(tables.keys() - {MARK_TABLE, *names})):
        raise ValueError(
            f"the shards also hold table {others[0]!r}, which --out would save and a resumed run would rewind; "
            "use shards of the run's own"
        )
    return any(tables[name].steps for name in names if name in tables)


def claim(client: Client, recipe: Recipe) -> None:
    try:
        client.table(MARK_TABLE, height=1, dim=1, optimizer=SGD(), init=mark_of(recipe))
    except TableConflict:
        raise ValueError(_OTHER_RUN) from None
