"""Tracks the replicas behind a list of targets, and chooses one for each call."""

import asyncio
import contextlib
import hashlib
import ipaddress
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

import grpc

from chiasm.core.errors import ChiasmError, Code, FatalError
from chiasm.models.checkpoint import Identity
from chiasm.transport.addresses import address, split_address
from chiasm.transport.codec import error_of_call
from chiasm.transport.dns import resolve
from chiasm.transport.rpc import open_channel
from chiasm.transport.tls import Tls

log = logging.getLogger(__name__)

# A replica that leaves a probe unanswered for this long gets no new calls.
PROBE_TIMEOUT_S = 5.0
# After this long, its calls fail. gRPC's own deadlines and pings cannot be relied on for that: once
# a frozen peer's socket is full, they wait behind the write that is stuck.
_MAX_SILENCE_S = 10.0
# Errors that another replica may not have. Attempts are few, since a request may be the cause.
RETRYABLE = (Code.BACKEND_UNAVAILABLE, Code.OVERLOADED)
_MAX_ATTEMPTS = 3
_RESOLVE_EVERY_S = 2.0
_PROBE_EVERY_S = 0.5
_PROBE_DOWN_EVERY_S = 0.1
# A call goes where its cache is, unless that replica has this many more calls than the idlest.
_MAX_IMBALANCE = 4


class Described(Protocol):
    """What a probe must learn of a replica."""

    @property
    def identity(self) -> Identity: ...


Info = TypeVar("Info", bound=Described)


@dataclass(eq=False)
class Replica(Generic[Info]):
    """One instance of a service, as its callers see it."""

    address: str
    channel: grpc.aio.Channel
    # Set exactly while the replica takes work; `problem` says why it does not.
    info: Info | None = None
    problem: str = "not reached yet"
    load: int = 0
    # When the first of the probes was sent that it has not answered.
    silent_since: float | None = None
    _watchers: set[asyncio.Timeout] = field(default_factory=set)

    @contextlib.asynccontextmanager
    async def while_responsive(self) -> AsyncIterator[None]:
        """Interrupts the block with an error if the replica falls silent."""
        try:
            async with asyncio.timeout(None) as watcher:
                self._watchers.add(watcher)
                try:
                    yield
                finally:
                    self._watchers.discard(watcher)
        except TimeoutError:
            message = f"it has not answered for {_MAX_SILENCE_S:g} s"
            raise ChiasmError(Code.BACKEND_UNAVAILABLE, message) from None

    def missed_probe(self, sent: float) -> None:
        """One miss is never enough, since it may be this process that was paused."""
        if self.silent_since is None:
            self.silent_since = sent
        elif time.monotonic() - self.silent_since >= _MAX_SILENCE_S:
            while self._watchers:
                self._watchers.pop().reschedule(0)

    @contextlib.contextmanager
    def loaded(self) -> Iterator[None]:
        """Counts a call in its `load` while the block runs."""
        self.load += 1
        try:
            yield
        finally:
            self.load -= 1


class Replicas(Generic[Info]):
    """The pool of one service's replicas, which `run` keeps current.

    `targets` is a comma-separated list of HOST:PORT or unix:PATH.
    """

    def __init__(
        self,
        kind: str,
        targets: str,
        identity: Identity,
        probe: Callable[[grpc.aio.Channel], Awaitable[Info]],
        tls: Tls | None = None,
        probe_timeout_s: float = PROBE_TIMEOUT_S,
        objection: Callable[[Info], str | None] = lambda _: None,
    ) -> None:
        """`objection` says why a replica that has the right model will still not do."""
        self._objection = objection
        self._probe_timeout_s = probe_timeout_s
        self._tls = tls
        self._kind = kind
        self._identity = identity
        self._probe = probe
        self._addresses: dict[str, list[str]] = {_checked(t): [] for t in targets.split(",")}
        self._replicas: dict[str, Replica[Info]] = {}
        self._ever_up = False
        self.retries = 0
        # A name's replicas come and go, as in an upgrade. A fault at a fixed address will stay.
        self.fixed = all(map(_is_fixed, self._addresses))

    def known(self) -> int:
        """How many replicas there are, up or down."""
        return len(self._replicas)

    def up(self) -> list[tuple[Replica[Info], Info]]:
        return [(r, r.info) for r in self._replicas.values() if r.info is not None]

    def problem(self) -> str | None:
        """Why no call can be made now."""
        if self.up():
            return None
        reasons = [f"{r.address}: {r.problem}" for r in self._replicas.values()]
        reasons += [f"{t}: name not resolved" for t, found in self._addresses.items() if not found]
        return f"No {self._kind} is available ({'; '.join(reasons)})."

    def choose(self, affinity: bytes, avoid: Collection[Replica[Info]] = ()) -> Replica[Info]:
        """The same `affinity` picks the same replica, in every caller, while it is not too busy."""
        candidates = [replica for replica, _ in self.up() if replica not in avoid]
        if not candidates:
            message = self.problem() or f"No other {self._kind} can take this request."
            raise ChiasmError(Code.BACKEND_UNAVAILABLE, message)
        limit = min(replica.load for replica in candidates) + _MAX_IMBALANCE
        return max(
            (replica for replica in candidates if replica.load <= limit),
            key=lambda replica: hashlib.sha256(affinity + replica.address.encode()).digest(),
        )

    async def all_up(self) -> None:
        while not self._replicas or len(self.up()) < len(self._replicas):
            await asyncio.sleep(_PROBE_DOWN_EVERY_S)

    def may_retry(self, error: ChiasmError, tried: Collection[Replica[Info]]) -> bool:
        retry = error.code in RETRYABLE and len(tried) < _MAX_ATTEMPTS and self.has_other(tried)
        self.retries += retry
        return retry

    def has_other(self, tried: Collection[Replica[Info]]) -> bool:
        return any(replica not in tried for replica, _ in self.up())

    def mark_down(self, replica: Replica[Info], problem: str) -> None:
        """Takes a replica out until its next good probe."""
        if replica.info is not None:
            log.warning("the %s at %s is unavailable: %s", self._kind, replica.address, problem)
        replica.info, replica.problem = None, problem

    async def refresh(self, replica: Replica[Info]) -> None:
        """Probes it now, so that health is never better than what a caller has just been told."""
        if replica.info is not None:
            await self._check(replica)

    async def run(self) -> None:
        """Raises if the only address given has another model: that is a wrong command line."""
        try:
            async with asyncio.TaskGroup() as watchers:
                while True:
                    await asyncio.gather(*map(self._resolve, self._addresses))
                    wanted = {a: target for target, found in self._addresses.items() for a in found}
                    self._replicas = {a: r for a, r in self._replicas.items() if a in wanted}
                    for new in wanted.keys() - self._replicas.keys():
                        channel = open_channel(new, self._tls, _host_of(wanted[new]))
                        self._replicas[new] = Replica(new, channel)
                        watchers.create_task(self._watch(self._replicas[new]))
                    await asyncio.sleep(_RESOLVE_EVERY_S)
        except* FatalError as errors:
            raise errors.exceptions[0] from None

    async def _resolve(self, target: str) -> None:
        if target.startswith("unix:"):
            self._addresses[target] = [target]
            return
        host, port = split_address(target, "The target")
        # When the resolver fails, the last answer stands; the probes tell whether it still holds.
        with contextlib.suppress(OSError):
            self._addresses[target] = [address(ip, port) for ip in await resolve(host, port)]

    async def _watch(self, replica: Replica[Info]) -> None:
        async with replica.channel:
            while self._replicas.get(replica.address) is replica:
                await self._check(replica)
                urgent = not any(other.info for other in self._replicas.values())
                await asyncio.sleep(_PROBE_DOWN_EVERY_S if urgent else _PROBE_EVERY_S)
            while replica.load:  # it left the name's addresses, and is draining
                await asyncio.sleep(_PROBE_EVERY_S)

    async def _check(self, replica: Replica[Info]) -> None:
        sent = time.monotonic()
        try:
            async with asyncio.timeout(self._probe_timeout_s):
                info = await self._probe(replica.channel)
        except (TimeoutError, grpc.aio.AioRpcError) as failure:
            error = None if isinstance(failure, TimeoutError) else error_of_call(failure)
            if error is None or error.code == Code.TIMEOUT:
                self.mark_down(replica, f"no answer within {self._probe_timeout_s:g} s")
                replica.missed_probe(sent)
            else:
                self.mark_down(replica, error.message)
                replica.silent_since = None
            return
        replica.silent_since = None
        if conflict := self._identity.conflict(info.identity) or self._objection(info):
            message = f"The {self._kind} at {replica.address} {conflict}."
            if self.fixed and not self._ever_up and len(self._replicas) == 1:
                raise FatalError(message)
            if replica.problem != conflict:
                log.error("%s", message)
            self.mark_down(replica, conflict)
            return
        if replica.info is None:
            log.debug("the %s at %s is ready", self._kind, replica.address)
        replica.info, self._ever_up = info, True


def _host_of(target: str) -> str:
    return target.rpartition(":")[0].strip("[]")


def _checked(target: str) -> str:
    target = target.strip()
    if not target.startswith("unix:"):
        split_address(target, "The target")
    return target


def _is_fixed(target: str) -> bool:
    with contextlib.suppress(ValueError):
        return bool(ipaddress.ip_address(_host_of(target)))
    return target.startswith("unix:")
