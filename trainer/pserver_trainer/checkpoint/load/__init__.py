"""Loading a checkpoint into shards. `loading.py` gives the order of the steps."""
