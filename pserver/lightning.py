"""The callback that saves a model's tables with the checkpoints of Lightning. See docs/torch.md."""

from pserver_trainer.torch.callbacks.lightning import TableCheckpoints

__all__ = ["TableCheckpoints"]
