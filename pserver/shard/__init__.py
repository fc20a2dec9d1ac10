"""The server: tables, rounds, the log and the gRPC service."""
