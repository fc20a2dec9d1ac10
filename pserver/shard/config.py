"""A shard's settings, and the checks that come before the slow part of a start."""

import ipaddress
import re
import socket
from dataclasses import dataclass
from pathlib import Path

from pserver_kernels.arrays import as_integer
from pserver_proto.checks import as_number, split_address
from pserver_proto.errors import PServerError
from pserver_proto.limits import MAX_SHARDS, size_text

from .cpu_limit import usable_cores

_MAX_DEFAULT_THREADS = 8
_MAX_DEFAULT_CACHE_BYTES = 1 << 30


@dataclass(frozen=True)
class Config:
    """How a shard is to run, with one field for each flag of `pserver serve`."""

    shard: int
    shards: int
    listen: str
    data_dir: Path | None = None
    fsync: bool = False
    log_limit: int | None = None
    device: str = "cpu"
    threads: int | None = None
    max_memory: int | None = None
    max_pending: int | None = None
    token_file: Path | None = None
    read_token_file: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    insecure: bool = False
    metrics: str | None = None
    parent_fd: int | None = None
    direct_port: int | None = None
    checkpoint_root: str | None = None
    disk_dir: Path | None = None
    cache_memory: int | None = None
    standby_of: str | None = None
    arbiter: str | None = None
    advertise: str | None = None
    failover_after: float = 3.0

    def __post_init__(self) -> None:
        as_integer(self.shards, "--shards", 1, MAX_SHARDS)
        if as_integer(self.shard, "--shard") >= self.shards:
            raise ValueError(
                f"--shard is {self.shard}, but --shards is {self.shards}; "
                "shards count from 0, and each needs --shards, the size of the cluster"
            )
        if self.threads is not None:
            as_integer(self.threads, "--threads", 1, 1024)
        for flag, address in (
            ("--metrics", self.metrics),
            ("--standby-of", self.standby_of),
            ("--advertise", self.advertise),
        ):
            if address:
                split_address(address, flag)
        if self.standby_of and self.standby_of in (self.listen, self.advertise):
            raise ValueError(
                f"--standby-of is {self.standby_of}, which is this copy's own address; name the primary"
            )
        as_number(self.failover_after, "--failover-after", 0.5, 3600)
        if self.fsync and self.data_dir is None:
            raise ValueError("--fsync needs --data-dir")
        if self.disk_dir and re.match(r"\w+:/|~", str(self.disk_dir)):
            raise ValueError(
                f"--disk-dir is {str(self.disk_dir)!r}, expected a folder on a local disk, with no URL scheme or ~"
            )
        if self.cache_memory and self.disk_dir is None:
            raise ValueError("--cache-memory needs --disk-dir")
        if (self.tls_cert is None) != (self.tls_key is None) or (self.tls_client_ca and not self.tls_cert):
            raise ValueError("TLS needs both --tls-cert and --tls-key")
        if self.direct_port is not None:
            as_integer(self.direct_port, "--direct-port", 0, 65535)
            if self.tls_cert:
                raise ValueError(
                    "--direct-port is not encrypted, so it cannot go with --tls-cert; leave one out"
                )

    def probe_port(self) -> bool:
        """Fail with the system's reason, which gRPC would not pass on. Returns whether it is on loopback."""
        host, port = split_address(self.listen, "--listen")
        try:
            places = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
            places.sort(key=lambda place: place[0] != socket.AF_INET)
            with socket.socket(places[0][0]) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(places[0][4])
        except OSError as error:
            raise PServerError(
                f"cannot listen on {self.listen}: {error.strerror}; choose another --listen"
            ) from None
        return all(ipaddress.ip_address(place[4][0]).is_loopback for place in places)

    def own_address(self, listening: str) -> str:
        """Where the shard's other copy can reach this one."""
        host, port = split_address(listening, "--listen")
        return self.advertise or f"{socket.gethostname() if host in ('0.0.0.0', '[::]') else host}:{port}"

    def cache_bytes(self, memory_limit: int) -> int:
        """The disk tier's part of the memory that the tables may take."""
        if self.cache_memory and self.cache_memory >= memory_limit:
            raise ValueError(
                f"--cache-memory is {size_text(self.cache_memory)}, but it is part of --max-memory, which is "
                f"{size_text(memory_limit)}; leave room for the tables' indexes"
            )
        return self.cache_memory or min(memory_limit // 4, _MAX_DEFAULT_CACHE_BYTES)

    def kernel_threads(self, *, loopback: bool) -> int:
        """On loopback, every shard and the trainers share this host, so a shard takes only its share of cores."""
        cores = usable_cores()
        return self.threads or max(
            1, min(cores // (self.shards + 1 if loopback else 2), _MAX_DEFAULT_THREADS)
        )
