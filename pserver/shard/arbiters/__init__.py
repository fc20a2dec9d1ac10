"""Arbiters: one compare-and-swap on an existing service, which settles which copy of a shard goes on alone."""

from .interface import Arbiter, ArbiterError
from .urls import open_arbiter

__all__ = ["Arbiter", "ArbiterError", "open_arbiter"]
