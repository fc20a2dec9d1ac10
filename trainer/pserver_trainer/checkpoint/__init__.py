"""Checkpoints: folders of safetensors parts that stream through the client. docs/storage.md has the format."""
