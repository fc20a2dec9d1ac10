"""The bottom layer: rows, optimizer state, and the memory that they take."""
