"""`pserver move`: takes a running cluster to other shards. docs/protocol.md explains the stages."""
