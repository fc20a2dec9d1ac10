"""Starts one shard, serves until told to stop, and stops cleanly."""

import asyncio
import contextlib
import gc
import importlib
import logging
import os
import resource
import signal
import threading
import time
from typing import TYPE_CHECKING

import grpc

from pserver_kernels.devices import get_backend
from pserver_proto.errors import PServerError
from pserver_proto.limits import MAX_STREAMS
from pserver_proto.wire.allocator import keep_freed_memory
from pserver_proto.wire.grpc_options import SERVER_OPTIONS
from pserver_proto.wire.tokens import find_token, read_pem

from .config import Config
from .net.access import Access, Gate
from .net.connections import Connections
from .net.grpc_methods import grpc_handler
from .net.service import Service
from .net.standard_services import StandardServices
from .net.startup import Startup
from .net.stats import Stats
from .tables import memory

if TYPE_CHECKING:
    from .arbiters import Arbiter
    from .core.shard import ShardCore
    from .net.copy_host import CopyHost, NewCaller
    from .standby.host import Settings
    from .storage.checkpoint_root import CheckpointRoot
    from .storage.data_dir import DataDir

logger = logging.getLogger("pserver.shard")
_GRACE_SECONDS = 0.2
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def serve(config: Config, new_caller: "NewCaller") -> None:
    _fill_standard_descriptors()
    access = Access(
        config.shard,
        config.shards,
        find_token(config.token_file, "PSERVER_TOKEN"),
        find_token(config.read_token_file, "PSERVER_READ_TOKEN"),
    )
    loopback = config.probe_port()
    if not (loopback or access.has_tokens or config.tls_client_ca or config.insecure):
        raise ValueError(
            f"anyone who can reach {config.listen} could read and change the tables; "
            "set --token-file or --tls-client-ca, or pass --insecure"
        )
    root, arbiter = _open_root(config), _open_arbiter(config)
    # Until the shard serves, nothing is in flight and a stop can be abrupt.
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: os._exit(0))
    if config.parent_fd is not None:
        threading.Thread(target=_stop_with_parent, args=(config.parent_fd,), daemon=True).start()
    _tune_process()
    with asyncio.Runner(loop_factory=_new_loop) as runner:
        runner.run(_run(config, access, root, config.kernel_threads(loopback=loopback), arbiter, new_caller))


def _open_root(config: Config) -> "CheckpointRoot | None":
    if config.checkpoint_root is None:
        return None
    from .storage.checkpoint_root import CheckpointRoot

    return CheckpointRoot(config.checkpoint_root)


def _open_arbiter(config: Config) -> "Arbiter | None":
    if config.arbiter is None:
        return None
    from .arbiters import open_arbiter

    return open_arbiter(config.arbiter)


def _fill_standard_descriptors() -> None:
    """Where one is closed, a socket or a log would take its number, and libuv aborts on closing such a one."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def _new_loop() -> asyncio.AbstractEventLoop:
    """uvloop takes less CPU for each message. A source tree without it still serves."""
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()


def _tune_process() -> None:
    keep_freed_memory()
    # Each client takes a socket, and its shared memory two more descriptors.
    with contextlib.suppress(ValueError, OSError):
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    # A shard that wakes must not take the core from a trainer that has yet to write to the other shards.
    with contextlib.suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _stop_with_parent(descriptor: int) -> None:
    while os.read(descriptor, 4096):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def _open_core(config: Config, threads: int, startup: Startup) -> tuple["ShardCore", "DataDir | None"]:
    """Compile every kernel and recover the data, so that neither takes from a request's deadline."""
    startup.watch_this_thread()
    startup.progress.begin("compiling its kernels")
    backend = get_backend(config.device)
    backend.warm_up()
    get_backend("cpu")
    importlib.import_module("pserver_kernels.cpu.halves")
    importlib.import_module("pserver_kernels.cpu.ranking")
    importlib.import_module("pserver_kernels.cpu.threads").set_threads(threads)
    from .core.shard import ShardCore, new_lineage
    from .disk.store import DiskTier
    from .tables.catalog import Catalog

    # A full garbage collection holds up every request while it visits Numba's many objects, which live for good.
    # This must come before any table, since the collector could then not free it.
    gc.freeze()
    limit = config.max_memory or memory.default_limit()
    disk = None
    if config.disk_dir is not None and backend.name == "cpu":
        disk = DiskTier(config.disk_dir, config.cache_bytes(limit))
    catalog = Catalog(
        config.shard, config.shards, backend, limit, memory.available_memory, memory.shared_pools, disk
    )
    if config.data_dir is None:
        return ShardCore(catalog, new_lineage()), None
    from .storage.data_dir import DataDir

    started = time.monotonic()
    storage = DataDir(
        config.data_dir, catalog, fsync=config.fsync, log_limit=config.log_limit, progress=startup.progress
    )
    if tables := len(list(catalog)):
        logger.info("recovered %d tables in %.1f s", tables, time.monotonic() - started)
    return storage.core, storage


def _listen(server: grpc.aio.Server, config: Config) -> str:
    try:
        if config.tls_cert and config.tls_key:
            pair = read_pem(config.tls_key, "--tls-key"), read_pem(config.tls_cert, "--tls-cert")
            authority = read_pem(config.tls_client_ca, "--tls-client-ca") if config.tls_client_ca else None
            port = server.add_secure_port(
                config.listen, grpc.ssl_server_credentials([pair], authority, bool(authority))
            )
        else:
            port = server.add_insecure_port(config.listen)
    except RuntimeError:
        cause = "the port is in use" + (
            ", or the key does not suit the certificate" if config.tls_cert else ""
        )
        raise PServerError(f"cannot listen on {config.listen}: {cause}") from None
    return f"{config.listen.rpartition(':')[0]}:{port}"


async def _start_copy(
    service: Service, standard: StandardServices, host: "CopyHost", core: "ShardCore", settings: "Settings"
) -> list[asyncio.Task[None]]:
    """Settle this copy's first role. Returns the tasks that keep it in touch with the other copy."""
    from .standby.copy import Copy

    service.copy = copy = Copy(core, host, settings)
    if service.early_greeting:
        await copy.greeter.hear(service.early_greeting)
    await host.report(copy.standings.own())
    await standard.follow(copy.standings.own)
    return [asyncio.create_task(task) for task in copy.tasks()]


async def _run(
    config: Config,
    access: Access,
    root: "CheckpointRoot | None",
    threads: int,
    arbiter: "Arbiter | None",
    new_caller: "NewCaller",
) -> None:
    stats = Stats()
    connections = Connections(config.max_pending or memory.total_memory() // 2, stats)
    service = Service(access, connections)
    gates = [Gate(access, stats)] if access.has_tokens else []
    server = grpc.aio.server(None, [grpc_handler(service)], gates, SERVER_OPTIONS, MAX_STREAMS)
    standard, address = StandardServices(server), _listen(server, config)
    await standard.follow(None)
    await server.start()
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(server.stop, None)
        stack.callback(service.doors.close)
        service.doors.open(config.listen, config.direct_port)
        core, storage = await asyncio.to_thread(_open_core, config, threads, service.startup)
        from .net.copy_host import CopyHost
        from .net.rankings import Rankings
        from .net.root_requests import RootRequests
        from .net.runner import Runner
        from .standby.host import Settings

        if storage:
            stack.callback(storage.close)
        core.pull_limit = connections.limit
        runner = Runner(core, storage, stats)
        host = CopyHost(runner, storage, arbiter, new_caller, standard.refresh)
        stack.callback(host.close)
        if config.metrics:
            from .net.metrics import serve_metrics

            serve_metrics(config.metrics, core, storage, stats, lambda: host.standing)
        standby_of = config.standby_of or (storage and storage.joining) or ""
        settings = Settings(
            config.own_address(address), standby_of, arbiter.name if arbiter else "", config.failover_after
        )
        chores = await _start_copy(service, standard, host, core, settings)
        service.open(runner, root_requests := RootRequests(runner, root), rankings := Rankings(runner))
        stack.callback(root_requests.close)
        stack.callback(rankings.close)
        for number in _STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, runner.stopping.set)
        chores += [asyncio.create_task(runner.maintain()), asyncio.create_task(connections.drop_stalled())]
        for chore in chores:
            chore.add_done_callback(lambda _: runner.stopping.set())
        print(f"shard {config.shard} of {config.shards} listening on {address}", flush=True)
        await runner.stopping.wait()
        for chore in chores:
            chore.cancel()
        await standard.follow(None)
        await server.stop(_GRACE_SECONDS)
        await runner.close()
    if runner.failure:
        raise PServerError(f"the shard has stopped: {runner.failure}") from runner.failure
    for chore in chores:
        with contextlib.suppress(asyncio.CancelledError):
            await chore
