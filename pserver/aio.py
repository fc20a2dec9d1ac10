"""The client for asyncio programs. docs/asyncio.md describes it."""

from pserver_trainer.aio import Changes, Checkpoints, Client, Table, connect

__all__ = ["Changes", "Checkpoints", "Client", "Table", "connect"]
