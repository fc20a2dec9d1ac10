"""Ties tables to the run that trained them, so that no run goes on from another's rows.

A run gives each of its tables a tag that is made from its recipe. Release 1 had no tags, and kept 32 bits of the
same digest as the seed of an extra table, which is still recognised.
"""

from collections.abc import Collection, Iterable
from dataclasses import asdict

from pserver import Checkpoint, CheckpointTable, Client, Normal, Table
from pserver.models.recipe import Recipe, digest

_PREFIX = "pserver train "
_SEED_TABLE = "train-settings"


def tag_of(recipe: Recipe) -> str:
    return _PREFIX + digest(asdict(recipe))


def check_shards(reader: Client, recipe: Recipe, names: Collection[str], *, saving: bool) -> bool:
    """Refuse shards that the run must not join, since joining ends their last job. Say if they have trained it."""
    tables = {name: reader.table(name) for name in reader.tables()}
    if not all(_verdicts(recipe, [table.tag for table in tables.values()], tables.get(_SEED_TABLE))):
        raise ValueError(
            "the shards hold a run with other data or settings; repeat its command "
            "(--epochs may grow), or use a new --data-dir or fresh shards"
        )
    if saving and (others := sorted(tables.keys() - {_SEED_TABLE, *names})):
        raise ValueError(
            f"the shards also hold table {others[0]!r}, which --out would save and a resumed run would rewind; "
            "use shards of the run's own"
        )
    return any(tables[name].steps() for name in names if name in tables)


def is_of_run(checkpoint: Checkpoint, recipe: Recipe) -> bool:
    names = checkpoint.tables()
    seed_table = checkpoint.table(_SEED_TABLE) if _SEED_TABLE in names else None
    verdicts = _verdicts(recipe, map(checkpoint.tag, names), seed_table)
    return bool(verdicts) and all(verdicts)


def _verdicts(
    recipe: Recipe, tags: Iterable[str | None], seed_table: Table | CheckpointTable | None
) -> list[bool]:
    """For each sign that some run has left, whether that run is `recipe`'s."""
    ours = tag_of(recipe)
    verdicts = [tag == ours for tag in tags if tag and tag.startswith(_PREFIX)]
    if seed_table:
        verdicts.append(seed_table.init == Normal(seed=int(ours.removeprefix(_PREFIX)[:8], 16)))
    return verdicts
