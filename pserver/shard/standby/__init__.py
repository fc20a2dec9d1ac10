"""What the two copies of a shard do for each other. It has no socket, clock or file: a `Host` lends it those."""
