"""How requests and replies travel between a client and a shard."""
