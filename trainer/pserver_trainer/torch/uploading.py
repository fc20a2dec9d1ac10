"""Copies a model's weights into its new tables, and leaves alone the rows that anything else has put there."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from pserver_kernels.arrays import HostArray

from ..batches.pushes import assign_fingerprint
from ..client import Client
from ..connection import connection_of
from ..protocol.resizing import any_ids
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
            continue
        elif not choice.weight.is_meta:
            logger.warning(
                "table %r has been filled already, so it keeps its rows rather than the model's; "
                "if those are of another model, give offload a prefix",
                table.name,
            )
        _pass_over(client, choice, table)


def _is_unfinished(table: Table, height: int) -> bool:
    marker = _UNFINISHED[table.storage_dtype]
    return height > 0 and bool((rows.exact(table).pull(height - 1) == marker).all())


def _upload(client: Client, choice: Choice, table: Table) -> None:
    for ids, source in _assigns(choice, table):
        # As in DDP, rank 0's weights count. The other ranks join each round with no rows.
        count = len(ids) if client.rank == 0 else 0
        values = source[:count]
        table.assign(ids[:count], values if isinstance(values, np.ndarray) else to_host(values))


def _pass_over(client: Client, choice: Choice, table: Table) -> None:
    """After a resize, the job's record of an upload would otherwise answer for the script's next assign or delete."""
    member = connection_of(client).session.member
    if member and (member.earlier(any_ids(table.name)) or member.earlier(any_ids(""))):
        for ids, _ in _assigns(choice, table):
            member.is_repeat(assign_fingerprint(table.name, ids))


def _assigns(choice: Choice, table: Table) -> Iterator[tuple[HostArray, HostArray | torch.Tensor]]:
    """The ids and the values of each assign of an upload."""
    weight = choice.weight.detach()
    if weight.is_meta:
        if padding := sorted({m.padding_idx for m in choice.modules.values() if m.padding_idx is not None}):
            yield np.array(padding), np.zeros((len(padding), table.dim))
        return
    chunks = list(rows.chunks(table, 0, len(weight)))
    if len(chunks) > 1:
        yield np.array([len(weight) - 1]), np.full((1, table.dim), _UNFINISHED[table.storage_dtype])
    for chunk in chunks:
        yield np.arange(chunk.start, chunk.stop), weight[chunk]
