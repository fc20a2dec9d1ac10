"""The top layer: gRPC, access control, and the event loop that feeds the core."""
