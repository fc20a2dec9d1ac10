"""What all modules whose weights are on the shards have in common."""

from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn

from pserver_kernels import SelectedRows

from ..table import Table
from .capture import capture_error, outside_graphs
from .gradients import merge
from .lookups import Batch, Lookup
from .selections import ids_of
from .sources import Source


class Puller(nn.Module):
    """A module whose forward pass is one pull, which `prefetch` may start early."""

    def _lookups(self, *args: Any, **kwargs: Any) -> list[Lookup]:
        raise NotImplementedError

    def _pull(self, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
        lookups = self._lookups(*args, **kwargs)
        return Batch(lookups).pull() if lookups else []

    @outside_graphs
    def prefetch(self, *args: Any, **kwargs: Any) -> None:
        """Start the pull of a coming call with these arguments. That call gives what it would have given."""
        if lookups := self._lookups(*args, **kwargs):
            Batch(lookups).prefetch()

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            f"a pserver {type(self).__name__} holds a connection, so it cannot be pickled or copied; save "
            "model.state_dict() with client.save(path, extra=...), and build the model again after connecting, "
            "or call pserver.torch.onload(model) first"
        )

    def __prepare_scriptable__(self) -> NoReturn:
        raise capture_error(f"{type(self).__name__}:", "torch.jit.script")


class Remote(Puller):
    """A module that looks up the rows of one table."""

    _source: Source

    @property
    def table(self) -> Table:
        return self._source.table

    @table.setter
    def table(self, table: Table) -> None:
        self._source.table = table

    def pending_gradient(self) -> SelectedRows | None:
        """A copy of the gradient that this rank would push now, with each id once and ascending; or None."""
        if not (pieces := self._source.pieces()):
            return None
        merged = merge(pieces, self.table)
        order = np.argsort(ids := ids_of(merged.selection))
        return SelectedRows(ids[order], merged.values[order], self.table.height)


def source_of(module: Remote) -> Source:
    return module._source


def lookup_of(module: Remote, *args: Any) -> Lookup:
    (lookup,) = module._lookups(*args)
    return lookup


def remotes_in(model: nn.Module) -> list[Remote]:
    return [module for module in model.modules() if isinstance(module, Remote)]
