"""The disk tier: rows in a file, with the recently used ones in memory. docs/architecture.md gives the design."""
