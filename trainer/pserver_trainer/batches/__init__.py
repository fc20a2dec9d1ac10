"""Turns a caller's ids and gradients into one message per shard, and the shards' answers into rows."""
