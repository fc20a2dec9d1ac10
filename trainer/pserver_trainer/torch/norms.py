"""The norm of a step's gradient, which is the sum of every rank's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from pserver_kernels import SelectedRows, merge_rows
from pserver_kernels.arrays import HostArray, as_real


def squares(values: torch.Tensor) -> float:
    """In double precision, where a float32 gradient cannot overflow."""
    if hasattr(values, "full_tensor"):  # A DTensor, of which this rank may hold only a part.
        values = values.full_tensor()
    values = values.coalesce().values() if values.is_sparse else values
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    wide = torch.float32 if values.device.type == "mps" else torch.float64
    return float(torch.linalg.vector_norm(values, dtype=wide).square())


def exchange_device(group: Any) -> torch.device:
    """A group's backend may be named "undefined", but its configuration says which devices it serves."""
    devices = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return torch.device("cpu" if "cpu" in devices else devices[0])


def joint_squares(gradients: Sequence[SelectedRows], scales: Sequence[float], group: Any) -> float:
    """The squared norm of each table's sum over the ranks, times its scale. Collective.

    Ranks' rows overlap, so their norms do not add. Each id goes to one rank, which sums its rows.
    """
    ranks = dist.get_world_size(group)
    device = exchange_device(group)

    def exchange(sent: HostArray, sizes: list[int], expected: list[int]) -> HostArray:
        source = torch.from_numpy(np.ascontiguousarray(sent)).to(device)
        target = source.new_empty((sum(expected), *sent.shape[1:]))
        dist.all_to_all_single(target, source, expected, sizes, group)
        return target.numpy(force=True)

    owners = [gradient.rows % ranks for gradient in gradients]
    counts = np.stack([np.bincount(each, minlength=ranks) for each in owners], axis=1)
    incoming = exchange(counts, [1] * ranks, [1] * ranks)
    total = 0.0
    for position, (gradient, scale) in enumerate(zip(gradients, scales, strict=True)):
        order = np.argsort(owners[position], kind="stable")
        sizes = counts[:, position].tolist(), incoming[:, position].tolist()
        ids = exchange(gradient.rows[order], *sizes)
        values = exchange(as_real(gradient.values)[order], *sizes)
        total += scale**2 * squares(torch.from_numpy(merge_rows(SelectedRows(ids, values, None)).values))
    summed = torch.tensor(total, dtype=torch.float64, device=device)
    dist.all_reduce(summed, group=group)
    return float(summed)
