"""Who may call a shard, and what a read-only token may do."""

import enum
import hashlib
import hmac
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import grpc

from pserver_kernels.errors import BadValue
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import AccessDenied
from pserver_proto.wire.tokens import HEADER, header_value

from .stats import Stats

_OPEN_METHODS = "/grpc.health.v1.Health/"
_DECIDED = -1


class Role(enum.Enum):
    """What a caller's token allows."""

    NONE = 0
    READ = 1
    WRITE = 2


def _digest(value: str | bytes) -> bytes:
    """Digests have one length, so comparing them does not give away a token's."""
    return hashlib.sha256(value.encode(errors="replace") if isinstance(value, str) else value).digest()


class Access:
    """A shard's tokens. It finds each caller's role, and signs the commits that a reader may pass on."""

    def __init__(self, shard: int, shards: int, token: str | None, read_token: str | None) -> None:
        if read_token is not None and token in (None, read_token):
            raise BadValue("a read-only token needs a different read-write token beside it")
        self._shard, self._shards = shard, shards
        self._key = (token or "").encode()
        pairs = ((token, Role.WRITE), (read_token, Role.READ))
        self._roles = [(_digest(header_value(text)), role) for text, role in pairs if text is not None]

    @property
    def has_tokens(self) -> bool:
        return bool(self._roles)

    def role(self, metadata: Iterable[Any] | None) -> Role:
        if not self._roles:
            return Role.WRITE
        given = _digest(next((value for key, value in metadata or () if key == HEADER), ""))
        matches = [role for expected, role in self._roles if hmac.compare_digest(given, expected)]
        return matches[0] if matches else Role.NONE

    def _signature(self, commit: pb.Commit, signer: int) -> bytes:
        """The key is the read-write token, so any shard can check a signature and no reader can forge one."""
        facts = (
            signer,
            commit.run,
            commit.round,
            list(commit.attempts),
            commit.refusal,
            commit.out_of_space,
            commit.step,
            *["skipped"] * commit.skipped,  # Left out otherwise, so that shards of release 1 sign alike.
        )
        return hmac.digest(self._key, repr(facts).encode(), "sha256")

    def sign(self, state: pb.Round) -> None:
        if state.HasField("ready"):
            state.ready.seal = self._signature(state.ready, self._shard)
        if state.HasField("last"):
            state.last.seal = self._signature(state.last, _DECIDED)

    def fit_for_reader(self, reply: pb.Reply) -> None:
        """Sign its commits, and leave out the checkpoint root, which is of no use to a reader and may hold a secret."""
        self.sign(reply.round)
        if reply.HasField("info"):
            reply.info.ClearField("checkpoint_root")

    def check_read(self, request: pb.Request, *, for_readers: bool) -> None:
        """Refuse anything but a read, and the finishing of a round that is proven to be decided."""
        if not for_readers:
            raise AccessDenied(
                "this token is read-only; connect with mode='read', or use the read-write token"
            )
        if request.HasField("pin"):
            request.pin.by_reader = True
        if request.HasField("greet"):
            request.greet.ClearField("standing")  # Only the other copy may say how it stands.
        request.brief = False  # Signatures cover the attempts themselves.
        if request.HasField("commit"):
            if not self._proven(request.commit):
                raise AccessDenied("a read-only token may finish only a round that every shard has offered")
            request.commit.ClearField("evidence")
            request.commit.ClearField("seal")
            request.commit.ClearField("digest")

    def _proven(self, commit: pb.Commit) -> bool:
        offers = commit.evidence
        if len(offers) != self._shards:
            return hmac.compare_digest(commit.seal, self._signature(commit, _DECIDED))
        chosen = next((offer for offer in offers if offer.refusal), offers[0])
        return self._signature(chosen, _DECIDED) == self._signature(commit, _DECIDED) and all(
            (offer.run, offer.round, offer.attempts) == (commit.run, commit.round, commit.attempts)
            and hmac.compare_digest(offer.seal, self._signature(offer, shard))
            for shard, offer in enumerate(offers)
        )


class Gate(grpc.aio.ServerInterceptor):
    """An interceptor that turns away calls without a valid token before it reads them. Health checks pass."""

    def __init__(self, access: Access, stats: Stats) -> None:
        self._access, self._stats = access, stats

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        details = handler_call_details
        if (
            details.method.startswith(_OPEN_METHODS)
            or self._access.role(details.invocation_metadata) != Role.NONE
        ):
            return await continuation(details)
        self._stats.refusals["unauthenticated"] += 1
        return grpc.stream_stream_rpc_method_handler(_turn_away)


async def _turn_away(_: Any, context: Any) -> None:
    await context.abort(
        grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong; pass token= or set PSERVER_TOKEN"
    )
