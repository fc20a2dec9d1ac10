"""A parameter server for sparse gradients. docs/api.md describes these names."""

import importlib
from typing import TYPE_CHECKING, Any

from pserver_kernels import SelectedRows, add_n, complex_to_real, merge_rows, split_selected_rows
from pserver_kernels.bags import Bags
from pserver_proto.errors import (
    AccessDenied,
    CheckpointError,
    ClusterMismatch,
    CursorExpired,
    DiskError,
    JobConflict,
    OutcomeUnknown,
    OutOfSpace,
    PServerError,
    ShardUnavailable,
    StepRefused,
    StepSkipped,
    StepTimeout,
    TableConflict,
    TableNotFound,
)
from pserver_proto.tables.initializers import Normal, Uniform, Zeros
from pserver_proto.tables.optimizers import FTRL, SGD, Adagrad, Adam, RowwiseAdagrad, RowwiseAdam
from pserver_trainer.connect import connect
from pserver_trainer.transport.credentials import TLS

if TYPE_CHECKING:
    from pserver.launch.local_cluster import LocalCluster
    from pserver_kernels.hashing import hash_ids
    from pserver_trainer.changes import Changes
    from pserver_trainer.checkpoint.reading import Checkpoint, CheckpointTable, open_checkpoint
    from pserver_trainer.client import Client
    from pserver_trainer.series import Checkpoints
    from pserver_trainer.table import Table

__version__ = "0.1.0"

# Loaded at first use, which keeps Numba and gRPC out of `import pserver`.
_LAZY = {
    "Changes": "pserver_trainer.changes",
    "Checkpoint": "pserver_trainer.checkpoint.reading",
    "CheckpointTable": "pserver_trainer.checkpoint.reading",
    "Checkpoints": "pserver_trainer.series",
    "Client": "pserver_trainer.client",
    "LocalCluster": "pserver.launch.local_cluster",
    "Table": "pserver_trainer.table",
    "hash_ids": "pserver_kernels.hashing",
    "open_checkpoint": "pserver_trainer.checkpoint.reading",
}
_SUBMODULES = ("aio", "autograd", "ray", "torch")

__all__ = [
    "FTRL",
    "SGD",
    "TLS",
    "AccessDenied",
    "Adagrad",
    "Adam",
    "Bags",
    "Changes",
    "Checkpoint",
    "CheckpointError",
    "CheckpointTable",
    "Checkpoints",
    "Client",
    "ClusterMismatch",
    "CursorExpired",
    "DiskError",
    "JobConflict",
    "LocalCluster",
    "Normal",
    "OutOfSpace",
    "OutcomeUnknown",
    "PServerError",
    "RowwiseAdagrad",
    "RowwiseAdam",
    "SelectedRows",
    "ShardUnavailable",
    "StepRefused",
    "StepSkipped",
    "StepTimeout",
    "Table",
    "TableConflict",
    "TableNotFound",
    "Uniform",
    "Zeros",
    "add_n",
    "complex_to_real",
    "connect",
    "hash_ids",
    "merge_rows",
    "open_checkpoint",
    "split_selected_rows",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(_LAZY[name]), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__all__, "__version__"})
