"""Reads graphs and click logs as people save them."""
