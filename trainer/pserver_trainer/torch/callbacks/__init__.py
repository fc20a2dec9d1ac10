"""Callbacks that keep a model's tables beside the checkpoints of other libraries' trainers."""
