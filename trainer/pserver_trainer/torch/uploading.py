"""Copies a model's weights into its new tables, and leaves alone the rows that anything else has put there."""

import logging
from collections.abc import Sequence

import numpy as np

from pserver_kernels.arrays import HostArray

from ..client import Client
from ..connection import connection_of
from ..protocol.tables import sections_of
from ..table import Table
from . import rows
from .choosing import Choice
from .selections import to_host

logger = logging.getLogger("pserver")

_UNFINISHED = {
    None: float(np.float32(1.2345678e-30)),
    "bfloat16": float.fromhex("0x1.92p-100"),
    "float16": float.fromhex("-0x3p-24"),
}
"""Fills the last row while an upload of several chunks is under way, so that one that was cut off is made again.

Each is an unlikely weight that its `storage_dtype` holds exactly.
"""


def upload(client: Client, choices: Sequence[Choice], tables: Sequence[Table]) -> None:
    # No round can pass without this rank, so every rank of a job comes to the same decisions.
    infos = connection_of(client).describe()
    for choice, table in zip(choices, tables, strict=True):
        sections = sections_of(infos, table.name).values()
        if any(section.steps for section in sections):
            logger.warning(
                "table %r has been trained, so it keeps its rows rather than the model's; "
                "to start from the model's, drop it first or give offload a prefix",
                table.name,
            )
        elif not all(section.written for section in sections) or _is_unfinished(table, len(choice.weight)):
            _upload(client, choice, table)
        elif not choice.weight.is_meta:
            logger.warning(
                "table %r has been filled already, so it keeps its rows rather than the model's; "
                "if those are of another model, give offload a prefix",
                table.name,
            )


def _is_unfinished(table: Table, height: int) -> bool:
    marker = _UNFINISHED[table.storage_dtype]
    return height > 0 and bool((rows.exact(table).pull(height - 1) == marker).all())


def _upload(client: Client, choice: Choice, table: Table) -> None:
    def assign(ids: HostArray, values: HostArray) -> None:
        # As in DDP, rank 0's weights count. The other ranks join each round with no rows.
        count = len(ids) if client.rank == 0 else 0
        table.assign(ids[:count], values[:count])

    weight = choice.weight.detach()
    if weight.is_meta:
        if padding := sorted({m.padding_idx for m in choice.modules.values() if m.padding_idx is not None}):
            assign(np.array(padding), np.zeros((len(padding), table.dim)))
        return
    chunks = list(rows.chunks(table, 0, len(weight)))
    if len(chunks) > 1:
        assign(np.array([len(weight) - 1]), np.full((1, table.dim), _UNFINISHED[table.storage_dtype]))
    for chunk in chunks:
        assign(np.arange(chunk.start, chunk.stop), to_host(weight[chunk] if client.rank == 0 else weight[:0]))
