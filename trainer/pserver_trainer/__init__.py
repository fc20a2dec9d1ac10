"""The trainer's side: the client, the autograd tape, the torch adapter and the bundled models."""
