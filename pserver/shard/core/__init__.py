"""The third layer: a shard as a state machine. There is no socket, clock or file in it."""
