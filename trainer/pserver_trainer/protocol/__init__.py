"""What a client says to the shards, and what it does about each answer. No socket, clock or file is in here.

Each operation is a generator: it yields a message for some shards and is sent their answers, or has
an error such as ShardUnavailable thrown into it. Whoever drives it may deliver a message more than once.
"""
