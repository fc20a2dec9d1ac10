"""The callback that saves a model's tables with the checkpoints of `transformers.Trainer`. See docs/torch.md."""

from pserver_trainer.torch.callbacks.transformers import TableCheckpoints

__all__ = ["TableCheckpoints"]
