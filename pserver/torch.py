"""PyTorch modules whose weights are on the shards, and their optimizer. docs/torch.md describes them."""

try:
    from pserver_trainer.torch.collection import EmbeddingCollection
    from pserver_trainer.torch.modules import Embedding, EmbeddingBag
    from pserver_trainer.torch.offloading import offload
    from pserver_trainer.torch.onloading import onload
    from pserver_trainer.torch.optimizer import Optimizer
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "pserver.torch needs PyTorch, which is not installed; run: pip install torch", name="torch"
    ) from None

__all__ = ["Embedding", "EmbeddingBag", "EmbeddingCollection", "Optimizer", "offload", "onload"]
