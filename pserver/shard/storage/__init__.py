"""The second layer: the data directory, with the log and the snapshots that let a shard restart."""
