"""Exporting one table's weights to a single file, and importing them from one."""
