"""The floor: a step's distinct ids and rows over plain TCP sockets to 2 servers, with no arithmetic."""

import socket
import struct
import time

import numpy as np
from harness import DIM, N, args, make_data, measure, with_servers

PORT, HEAD = 29650, struct.Struct("<QQ")
buffer = memoryview(bytearray(N * (8 + 4 * DIM)))


def connect(shard):
    for _ in range(200):
        try:
            return socket.create_connection(("127.0.0.1", PORT + shard))
        except ConnectionRefusedError:
            time.sleep(0.05)
    raise TimeoutError(f"server {shard} did not start")


def trainer(pids):
    batches, grad = make_data()
    halves = {id(ids): len(np.unique(ids)) // 2 for ids in batches}
    links = [connect(shard) for shard in range(2)]
    for link in links:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def step(ids):
        count = halves[id(ids)]
        for out, back in ((8 * count, 4 * DIM * count), ((8 + 4 * DIM) * count, 1)):
            for link in links:
                link.sendmsg([HEAD.pack(out, back), buffer[:out]])
            for link in links:
                link.recv_into(buffer, back, socket.MSG_WAITALL)

    return measure("bare-socket", step, pids, batches, grad, rule=None)


if args.shard is None:
    with_servers(trainer)
link = socket.create_server(("127.0.0.1", PORT + args.shard)).accept()[0]
link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
while head := link.recv(HEAD.size, socket.MSG_WAITALL):
    size, back = HEAD.unpack(head)
    link.recv_into(buffer, size, socket.MSG_WAITALL)
    link.sendall(buffer[:back])
