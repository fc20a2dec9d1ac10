"""Shards as Ray actors. Ray places and restarts them; rows still travel over pserver's own gRPC."""

from __future__ import annotations

import contextlib
import os
import secrets
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from pserver.launch import processes
from pserver.launch.shard_process import START_SECONDS, ShardOptions, ShardProcess, shard_options, stop_shards
from pserver_proto.errors import ClusterMismatch, ShardUnavailable
from pserver_trainer.connect import connect

try:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
except ImportError as error:
    raise ImportError("pserver.ray needs Ray; install it with `pip install ray`") from error

if TYPE_CHECKING:
    from pserver_trainer.client import Client

_LOOKUP_SECONDS = 5.0


class _Report(NamedTuple):
    """A shard's state, as its actor tells it."""

    address: str
    failure: str  # why there is no address
    emptied: bool  # it was restarted away from its data, or never had any on disk


class RayCluster:
    """Shards spread over the nodes of the Ray cluster that this process is connected to.

    They end with `close`, or when this process does. Pass the object to tasks, actors and Ray Train
    workers, and `connect` there. With `data_dir`, shard I keeps its state in `data_dir/shard-I` on its
    node. `resources` is what each shard reserves, and `timeout` bounds the wait for one to be serving.
    """

    def __init__(
        self,
        shards: int,
        *,
        data_dir: str | os.PathLike[str] | None = None,
        device: str = "cpu",
        serve_args: Sequence[str] = (),
        resources: Mapping[str, float] | None = None,
        token: str | None = None,
        timeout: float = START_SECONDS,
    ) -> None:
        planned = shard_options("RayCluster", shards, data_dir, device, serve_args)
        if not ray.is_initialized():
            raise ValueError("RayCluster: this process is not connected to Ray; call ray.init first")
        self._token = token or secrets.token_hex()
        self._timeout = timeout
        self._owner = True
        self._closed = False
        self._actors: list[Any] = []
        bundle = {"CPU": 1.0, "GPU": float(device != "cpu"), **(resources or {})}
        bundle = {name: amount for name, amount in bundle.items() if amount}
        # An actor restarts in its bundle, and so beside its data for as long as that node lives.
        self._group = ray.util.placement_group([bundle] * shards, strategy="SPREAD")
        try:
            if not self._group.wait(timeout):
                raise ShardUnavailable(
                    f"Ray has not found room for {shards} shards of {bundle} each in {timeout:g} s; "
                    "add nodes, or ask for fewer shards or resources"
                )
            for options in planned:
                self._actors.append(self._actor_in(options.shard, bundle).remote(options, self._token))
            self._locate(timeout)
        except BaseException:
            self._remove()
            raise

    def _actor_in(self, index: int, bundle: dict[str, float]) -> Any:
        others = dict(bundle)
        return ray.remote(_Shard).options(
            num_cpus=others.pop("CPU", 0),
            num_gpus=others.pop("GPU", 0),
            memory=others.pop("memory", None),
            resources=others,
            max_restarts=-1,
            max_task_retries=-1,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index),
        )

    @property
    def addresses(self) -> list[str]:
        """`HOST:PORT` of each shard as of now, in order. Waits for a shard that is restarting."""
        return [report.address for report in self._locate(self._timeout)]

    @property
    def token(self) -> str:
        """The shards' read-write token, for `pserver.connect` and the command line."""
        return self._token

    @contextlib.contextmanager
    def connect(self, **options: Any) -> Iterator[Client]:
        """`pserver.connect` to the shards where they are now, for the length of a `with` block."""
        reports = self._locate(self._timeout)
        # A client learns of an emptied shard from the others, so it could not tell this from a new cluster.
        if all(report.emptied for report in reports):
            raise ClusterMismatch(
                "every shard has come back without its tables at some time; start a new RayCluster and load a "
                "checkpoint, and give it a data_dir that outlasts a node"
            )
        addresses = [report.address for report in reports]
        try:
            with connect(addresses, **{"token": self._token, **options}) as client:
                yield client
        except ShardUnavailable as error:
            if news := self._news(addresses):
                raise type(error)(f"{error} ({news})") from None
            raise

    def _news(self, known: list[str]) -> str:
        """What Ray knows of why a client lost a shard."""
        advice = "connect again with cluster.connect() and resume at client.step"
        try:
            current = [report.address for report in self._locate(_LOOKUP_SECONDS)]
        except ShardUnavailable as error:
            return f"{error}; once it is, {advice}"
        moves = [f"shard {i} has moved to {now}" for i, now in enumerate(current) if now != known[i]]
        return "; ".join([*moves, advice]) if moves else ""

    def _locate(self, seconds: float) -> list[_Report]:
        if self._closed:
            raise ValueError("RayCluster: it has been closed")
        deadline, reports = time.monotonic() + seconds, []
        for i, answer in enumerate([actor.report.remote() for actor in self._actors]):
            try:
                report = ray.get(answer, timeout=max(0.1, deadline - time.monotonic()))
            except ray.exceptions.GetTimeoutError:
                raise ShardUnavailable(
                    f"shard {i} is not serving on Ray: it is still starting, or `ray status` shows no room for it"
                ) from None
            except ray.exceptions.RayActorError as error:
                raise ShardUnavailable(
                    f"shard {i} is not serving on Ray: its actor has ended, as it does when the cluster is "
                    "closed or the process that made it exits"
                ) from error
            if report.failure:
                raise ShardUnavailable(report.failure)
            reports.append(report)
        return reports

    def close(self) -> None:
        """Stop the shards and free their resources. In a copy that was sent elsewhere this does nothing."""
        if self._owner and not self._closed:
            if ray.is_initialized():
                stops = [actor.stop.remote() for actor in self._actors]
                ray.wait(stops, num_returns=len(stops), timeout=2 * processes.GRACE_SECONDS)
                self._remove()
            self._closed = True

    def _remove(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        ray.util.remove_placement_group(self._group)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_owner": False}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Shard:
    """The actor. It and its `pserver serve` end together, so that Ray restarts both whichever dies."""

    def __init__(self, options: ShardOptions, token: str) -> None:
        # Other users of the node can read a command line, but not an environment.
        os.environ["PSERVER_TOKEN"] = token
        os.environ.pop("PSERVER_TOKEN_FILE", None)
        self._options, self._index = options, options.shard
        self._shard: ShardProcess | None = None
        self._address = ""
        self._stopping = False
        self._emptied = False
        self._failure = self._start()

    def report(self) -> _Report:
        """Each call gives a shard that failed to restart another try."""
        if not self._address and not self._failure:
            self._failure = self._start()
        failure = self._failure
        self._failure = ""
        return _Report(self._address, failure, self._emptied)

    def stop(self) -> None:
        self._stopping = True
        if self._shard:
            stop_shards([self._shard])

    def _start(self) -> str:
        """Return what went wrong. Ray never again restarts an actor whose constructor has raised."""
        host = ray.util.get_node_ip_address()
        host = f"[{host}]" if ":" in host else host
        note = self._options.folder and self._options.folder.with_suffix(".address")
        try:
            if ray.get_runtime_context().was_current_actor_reconstructed:
                before = note.read_text() if note and note.exists() else None
                self._emptied = before is None
                if before and before.startswith(f"{host}:"):
                    self._take_back(before)
            if not self._address:
                self._serve(f"{host}:0", note)
        except (ShardUnavailable, OSError) as error:
            return str(error) if isinstance(error, ShardUnavailable) else f"shard {self._index}: {error}"
        return ""

    def _take_back(self, address: str) -> None:
        """Serve at the old address, so that clients carry on without noticing."""
        # The last actor's shard may take a moment to let go of its port and its folder.
        deadline = time.monotonic() + processes.GRACE_SECONDS
        while not self._address and time.monotonic() < deadline:
            with contextlib.suppress(ShardUnavailable):
                self._serve(address, None)

    def _serve(self, listen: str, note: Path | None) -> None:
        shard = ShardProcess(self._options, listen)
        try:
            address = shard.wait_until_serving()
            if note:
                note.write_text(address)
        except BaseException:
            shard.reap()
            raise
        self._shard, self._address = shard, address
        threading.Thread(target=self._end_with, args=(shard,), daemon=True).start()

    def _end_with(self, shard: ShardProcess) -> None:
        status = shard.process.wait()
        if not self._stopping:
            processes.write_line(sys.stderr, f"shard {self._index} {processes.describe_exit(status)}")
            os._exit(1)
