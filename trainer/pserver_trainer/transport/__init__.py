"""Carries the protocol's messages to the shards, and their answers back."""
