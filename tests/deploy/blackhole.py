"""`ip route add|delete blackhole ADDRESS` for each address, in a container whose image has no `ip`."""

import os
import socket
import struct
import sys

# From linux/netlink.h and linux/rtnetlink.h.
RTM_NEWROUTE, RTM_DELROUTE = 24, 25
NLM_F_REQUEST, NLM_F_ACK, NLM_F_CREATE = 0x1, 0x4, 0x400
RT_TABLE_MAIN, RTPROT_BOOT, RTN_BLACKHOLE, RTA_DST = 254, 3, 6, 1

verb, *addresses = sys.argv[1:]
kind, flags = {"add": (RTM_NEWROUTE, NLM_F_CREATE), "delete": (RTM_DELROUTE, 0)}[verb]
with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
    for address in addresses:
        route = struct.pack("8BI", socket.AF_INET, 32, 0, 0, RT_TABLE_MAIN, RTPROT_BOOT, 0, RTN_BLACKHOLE, 0)
        route += struct.pack("HH4s", 8, RTA_DST, socket.inet_aton(address))
        kernel.send(
            struct.pack("IHHII", 16 + len(route), kind, NLM_F_REQUEST | NLM_F_ACK | flags, 0, 0) + route
        )
        (error,) = struct.unpack_from("i", kernel.recv(4096), 16)
        assert not error, f"{address}: {os.strerror(-error)}"
