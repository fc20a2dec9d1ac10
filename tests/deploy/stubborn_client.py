"""Runs in a container as a client that knows one copy alone. It does what each line of its input names."""

import sys

import pserver

# A primary holds a reply for 4 s before it says why it cannot give it.
client = pserver.connect(sys.argv[1], mode="async", timeout=7)
users = client.table("users")
actions = {
    "read": lambda: users.pull([0]),
    "write": lambda: client.table("stray", height=1, dim=1, optimizer=pserver.SGD(1)),
}
for line in sys.stdin:
    try:
        actions[line.strip()]()
        print("served")
    except pserver.ShardUnavailable as error:
        print(error)
