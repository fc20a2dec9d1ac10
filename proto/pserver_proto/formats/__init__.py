"""The files that checkpoints and snapshots share, and how they reach the disk."""
