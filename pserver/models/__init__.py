"""The models of `pserver train`, and the readers of their files. None of this is public."""
