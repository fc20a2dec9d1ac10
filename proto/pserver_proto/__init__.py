"""What trainers and shards agree on: the wire contract, table specs, placement, errors and stored formats."""
