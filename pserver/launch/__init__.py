"""Starts shards and trainers as processes, on this machine or on Ray."""
