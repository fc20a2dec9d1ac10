"""The client for asyncio programs. docs/asyncio.md describes it."""

from pserver_trainer.aio import Client, Table, connect

__all__ = ["Client", "Table", "connect"]
