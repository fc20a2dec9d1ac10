"""Starts one shard, serves until told to stop, and stops cleanly."""

import asyncio
import contextlib
import importlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import grpc

from pserver_kernels.arrays import as_integer
from pserver_kernels.backend import get_backend
from pserver_proto.channels import SERVER_OPTIONS, SERVICE, keep_freed_memory, split_address
from pserver_proto.errors import PServerError
from pserver_proto.limits import MAX_SHARDS

from . import memory

if TYPE_CHECKING:
    from .core import ShardCore
    from .storage import Storage

logger = logging.getLogger("pserver.shard")
_GRACE_SECONDS = 0.2


@dataclass(frozen=True)
class Settings:
    shard: int
    shards: int
    listen: str
    data_dir: Path | None = None
    fsync: bool = False
    log_limit: int | None = None
    device: str = "cpu"
    max_memory: int | None = None
    parent_fd: int | None = None

    def __post_init__(self) -> None:
        as_integer(self.shards, "--shards", 1, MAX_SHARDS)
        as_integer(self.shard, "--shard", 0, self.shards - 1)
        if self.fsync and self.data_dir is None:
            raise ValueError("--fsync needs --data-dir")


def serve(settings: Settings) -> None:
    _check_port(settings.listen)
    # Until the loop runs, nothing is in flight and a stop can be abrupt.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    if settings.parent_fd is not None:
        threading.Thread(target=_stop_with_parent, args=(settings.parent_fd,), daemon=True).start()
    keep_freed_memory()
    with _open_core(settings) as (core, storage):
        asyncio.run(_run(settings, core, storage))


def _stop_with_parent(descriptor: int) -> None:
    while os.read(descriptor, 4096):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def _check_port(address: str) -> None:
    """Fail before the slow part of a start, and with the system's reason, which gRPC would not pass on."""
    host, port = split_address(address, "--listen")
    try:
        family, _, _, _, place = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(place)
    except OSError as error:
        raise PServerError(f"cannot listen on {address}: {error.strerror}; choose another --listen") from None


@contextlib.contextmanager
def _open_core(settings: Settings) -> Iterator[tuple["ShardCore", "Storage | None"]]:
    """Compile every kernel and recover the data, so that neither takes from a request's deadline."""
    backend = get_backend(settings.device)
    backend.warm_up()
    get_backend("cpu")
    importlib.import_module("pserver_kernels.cpu.halves")
    from .catalog import Catalog
    from .core import ShardCore, new_lineage

    limit = settings.max_memory or memory.default_limit()
    catalog = Catalog(settings.shard, settings.shards, backend, limit, memory.available_memory)
    with contextlib.ExitStack() as stack:
        storage = None
        if settings.data_dir is not None:
            from .storage import Storage

            storage = Storage(settings.data_dir, catalog, fsync=settings.fsync, log_limit=settings.log_limit)
            stack.callback(storage.close)
        core = storage.core if storage else ShardCore(catalog, new_lineage())
        core.operation_limit = memory.total_memory() // 2
        yield core, storage


async def _run(settings: Settings, core: "ShardCore", storage: "Storage | None") -> None:
    from .runner import Runner
    from .service import Service

    runner, server = Runner(core, storage), grpc.aio.server(options=SERVER_OPTIONS)
    server.add_generic_rpc_handlers([Service(runner).handler()])
    _add_reflection(server)
    try:
        port = server.add_insecure_port(settings.listen)
    except RuntimeError:
        raise PServerError(f"cannot listen on {settings.listen}: the port is in use") from None
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, runner.stopping.set)
    await server.start()
    maintenance = asyncio.create_task(runner.maintain())
    maintenance.add_done_callback(lambda _: runner.stopping.set())
    print(
        f"shard {settings.shard} of {settings.shards} listening on {settings.listen.rpartition(':')[0]}:{port}",
        flush=True,
    )
    await runner.stopping.wait()
    await server.stop(_GRACE_SECONDS)
    maintenance.cancel()
    await runner.close()
    if runner.failure:
        raise PServerError(f"the shard has stopped: {runner.failure}") from runner.failure
    with contextlib.suppress(asyncio.CancelledError):
        await maintenance


def _add_reflection(server: grpc.aio.Server) -> None:
    try:
        from grpc_reflection.v1alpha import reflection
    except ImportError:
        logger.warning("grpcio-reflection is not installed, so this shard has no server reflection")
    else:
        reflection.enable_server_reflection([SERVICE, reflection.SERVICE_NAME], server)
