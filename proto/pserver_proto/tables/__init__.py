"""What defines a table: its spec, optimizer and first values, and which shard holds each id."""
