"""The models of `pserver train`. They are an application: they use pserver's public names, and add none."""
