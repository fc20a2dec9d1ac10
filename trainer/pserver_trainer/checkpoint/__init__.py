"""Checkpoints: folders of safetensors row files that stream through the client. docs/storage.md has the format."""
