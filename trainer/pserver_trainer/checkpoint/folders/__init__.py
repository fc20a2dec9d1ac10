"""Where checkpoints lie, on a disk or in an object store, and how they form chains and series."""
