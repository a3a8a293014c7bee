"""Every request from its submission to its end, which comes exactly once and in time."""

import asyncio
import contextlib
import itertools
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial

import msgspec

from chiasm.core.errors import ChiasmError, Code, internal
from chiasm.core.generation import Logprobs, Prefill, Token
from chiasm.observe.observer import Call, Observer, Outcome
from chiasm.observe.origin import Origin
from chiasm.options import CommonOptions, LlmOptions
from chiasm.options.llm import DRAFT_SOURCES
from chiasm_llm.front.fetcher import Fetcher
from chiasm_llm.front.intake import CheckedImage
from chiasm_llm.front.repetition import RepetitionDetector
from chiasm_llm.front.timeline import Timeline
from chiasm_llm.messages import (
    Abort,
    EncodersUp,
    Fetch,
    Load,
    Predict,
    Refused,
    Report,
    Scored,
    Started,
    Submit,
    ToRank,
    Verified,
)

log = logging.getLogger(__name__)

_MAX_HELD_BYTES = 4 << 30

# The lists are the scores of a prompt, piece by piece.
Event = Token | list[Logprobs] | ChiasmError
Sink = Callable[[Event], None]


@dataclass(eq=False)
class HeldFiles:
    """The memory that a list of image files takes. Several requests may hold one list."""

    size_bytes: int
    holders: int = 0


@dataclass(eq=False)
class OpenRequest:
    """A request that has not ended, as the front sees it. `sink` gets its tokens, or its error."""

    id: int
    sink: Sink
    timeline: Timeline
    # None for a request of the service itself, which is not recorded.
    call: Call | None = None
    tenant: str = ""
    files: HeldFiles | None = None
    deadline: float = math.inf
    timers: list[asyncio.TimerHandle] = field(default_factory=list)
    # Kept to the end, so that a preempted request can fetch again.
    images: list[CheckedImage] = field(default_factory=list)
    fetches: set[asyncio.Task[None]] = field(default_factory=set)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    prefill: Prefill | None = None
    tokens: int = 0
    repetition: RepetitionDetector | None = None

    def current(self) -> contextlib.AbstractContextManager[None]:
        return self.call.origin.current() if self.call else contextlib.nullcontext()


class Requests:
    """All open requests: their limits and clocks, and the traffic between them and rank 0."""

    def __init__(
        self,
        send: Callable[[ToRank], None],
        fetcher: Fetcher,
        observer: Observer,
        common: CommonOptions,
        options: LlmOptions,
    ) -> None:
        self.load = Load()
        self.tokens: Counter[str] = Counter()
        counter = partial(observer.metrics.counter, source=DRAFT_SOURCES)
        self._drafted = counter("draft_tokens_total", "Guessed tokens that steps have verified.")
        self._accepted = counter("accepted_draft_tokens_total", "Those that were right.")
        self.fetcher = fetcher
        self._observer = observer
        self._send = send
        self._request_timeout_s = common.request_timeout
        self._options = options
        self._open: dict[int, OpenRequest] = {}
        # Clients' requests, the oldest first.
        self._of_tenant: dict[str, dict[OpenRequest, None]] = {}
        self._held_bytes = 0
        self._encoders_up = 1
        self._ids = itertools.count()

    def __len__(self) -> int:
        return len(self._open)

    def refuse(self, origin: Origin, error: ChiasmError) -> None:
        """Records a request that was never opened."""
        Call(self._observer, "Generate", origin).end(error)

    def hold(self, files: HeldFiles) -> None:
        """Counts the files against the limit on memory, once however many hold them."""
        if not files.holders:
            if self._held_bytes + files.size_bytes > _MAX_HELD_BYTES:
                raise self._overloaded()
            self._held_bytes += files.size_bytes
        files.holders += 1

    def release(self, files: HeldFiles) -> None:
        files.holders -= 1
        if not files.holders:
            self._held_bytes -= files.size_bytes

    def open(
        self, sink: Sink, origin: Origin, tenant: str, files: HeldFiles, timeout_s: float
    ) -> OpenRequest:
        """Starts a request's clocks, before its files are whole."""
        if len(self._open) >= self._options.max_batch_size + self._options.max_queue_size:
            self._shed(tenant, len)
        while not files.holders and self._held_bytes + files.size_bytes > _MAX_HELD_BYTES:
            self._shed(tenant, _bytes_of, files.size_bytes)
        self.hold(files)
        timeout_s = min(timeout_s or self._request_timeout_s, self._request_timeout_s)
        request, later = self.open_own(sink), asyncio.get_running_loop().call_later
        request.call = Call(self._observer, "Generate", origin)
        request.tenant, request.files = tenant, files
        request.deadline = request.timeline.opened + timeout_s
        request.timers = [
            later(self._options.queue_timeout, self._queue_timed_out, request),
            later(timeout_s, self._timed_out, request),
        ]
        self._of_tenant.setdefault(tenant, {})[request] = None
        return request

    def _shed(
        self, tenant: str, size: Callable[[Collection[OpenRequest]], int], new: int = 1
    ) -> None:
        """Refuses the newest waiting request of the tenant that fills the queue, or else raises."""
        others = [requests for name, requests in self._of_tenant.items() if name != tenant]
        largest = max(others, key=size, default={})
        if largest and size(largest) > size(self._of_tenant.get(tenant, {})) + new:
            for request in reversed(largest):
                if not request.timeline.started:
                    self.fail(request, self._overloaded())
                    return
        raise self._overloaded()

    def _overloaded(self) -> ChiasmError:
        return ChiasmError(
            Code.OVERLOADED,
            f"The queue is full, with {len(self._open)} requests and "
            f"{self._held_bytes >> 20} MiB of images. Retry later, or raise --max-queue-size.",
        )

    def open_own(self, sink: Sink) -> OpenRequest:
        """A request of the service itself, which no limit on clients applies to."""
        request = OpenRequest(next(self._ids), sink, Timeline(time.monotonic()))
        self._open[request.id] = request
        return request

    def start(self, request: OpenRequest, submit: Submit, images: list[CheckedImage]) -> None:
        if request.id in self._open:
            request.images, request.prompt_tokens = images, submit.prompt_tokens
            request.timeline.submitted = time.monotonic()
            if images and (count := self.fetcher.encoders_up()) != self._encoders_up:
                self._encoders_up = count
                self._send(EncodersUp(count))
            self._send(submit)

    def predict(self, request: OpenRequest, prediction: bytes) -> None:
        """Call it after `start`."""
        self._send(Predict(request.id, prediction))

    def cancel(self, request: OpenRequest) -> None:
        """Ends the request, and tells its sink nothing."""
        if self._close(request, "cancelled"):
            self._send(Abort(request.id))

    def fail(self, request: OpenRequest, error: ChiasmError) -> None:
        if self._close(request, error):
            self._send(Abort(request.id))
            request.sink(error)

    def fail_all(self, error: ChiasmError) -> None:
        for request in list(self._open.values()):
            self.fail(request, error)

    def on_report(self, report: Report) -> None:
        self.load = report.load
        for notice in report.notices:
            if (request := self._open.get(notice.request)) is None:
                continue
            if isinstance(notice, Verified):
                self._drafted.labels(notice.source).inc(notice.drafted)
                self._accepted.labels(notice.source).inc(notice.accepted)
            elif isinstance(notice, Fetch):
                request.timeline.fetching = request.timeline.fetching or time.monotonic()
                with request.current():
                    task = asyncio.ensure_future(self._fetch(request, notice))
                request.fetches.add(task)
                task.add_done_callback(request.fetches.discard)
            elif isinstance(notice, Refused):
                self.fail(request, ChiasmError(notice.code, notice.message))
            elif isinstance(notice, Scored):
                if all(math.isfinite(entry.logprob) for entry in notice.entries):
                    request.sink(notice.entries)
                else:
                    self._deliver(request, None)
            elif not isinstance(notice, Started):
                self._drop_fetches(request)
            elif not request.timeline.started:
                request.timeline.started = time.monotonic()
                request.cached_tokens = notice.cached_tokens
                if request.call:
                    self.tokens.update(prompt=request.prompt_tokens, cached=request.cached_tokens)
        for request_id, token in report.outputs:
            if request := self._open.get(request_id):
                self._deliver(request, token)

    def _deliver(self, request: OpenRequest, token: Token | None) -> None:
        if token is None:
            message = (
                f"The language model produced NaN or infinity after {request.tokens} tokens of "
                "this answer. With --dtype float16, try bfloat16 or float32; else check the "
                "weights."
            )
            self.fail(request, ChiasmError(Code.NUMERIC_FAULT, message))
            return
        if not request.tokens:
            request.prefill = request.timeline.until(time.monotonic(), request.cached_tokens)
            token = msgspec.structs.replace(token, prefill=request.prefill)
        request.tokens += 1
        self.tokens["generated"] += request.call is not None
        if request.repetition and not token.finish_reason and request.repetition.add(token.id):
            token = msgspec.structs.replace(token, finish_reason="repetition")
            self._send(Abort(request.id))
        if token.finish_reason:
            self._close(request, "ok")
        request.sink(token)

    async def _fetch(self, request: OpenRequest, fetch: Fetch) -> None:
        timeline, image = request.timeline, request.images[fetch.image]
        arrivals = self.fetcher.fetch(fetch, image, request.deadline, timeline)
        try:
            async with contextlib.aclosing(arrivals):
                async for arrived in arrivals:
                    timeline.first_rows = timeline.first_rows or time.monotonic()
                    self._send(arrived)
        except ChiasmError as error:
            self.fail(request, error.about_image(fetch.image))
        except Exception as error:
            log.exception("fetching features failed")
            self.fail(request, internal(error))

    def _close(self, request: OpenRequest, outcome: Outcome) -> bool:
        if self._open.pop(request.id, None) is None:
            return False
        if request.files:
            self.release(request.files)
            del self._of_tenant[request.tenant][request]
            if not self._of_tenant[request.tenant]:
                del self._of_tenant[request.tenant]
        request.images = []
        for timer in request.timers:
            timer.cancel()
        self._drop_fetches(request)
        if request.call:
            _record(request, request.call, outcome)
        return True

    def _drop_fetches(self, request: OpenRequest) -> None:
        for task in request.fetches:
            task.cancel()

    def _queue_timed_out(self, request: OpenRequest) -> None:
        if request.timeline.started:
            return
        cause = "for the encoder" if request.fetches else f"behind {self.load.running} running ones"
        message = (
            f"The request waited {self._options.queue_timeout:g} s in the queue (--queue-timeout), "
            f"{cause}. Send fewer at once, or add replicas."
        )
        self.fail(request, ChiasmError(Code.TIMEOUT, message))

    def _timed_out(self, request: OpenRequest) -> None:
        if request.tokens:
            stage = f"after {request.tokens} tokens"
        elif request.fetches:
            stage = "while it waited for the encoder"
        else:
            stage = "in prefill" if request.timeline.started else "in the queue"
        seconds = request.deadline - request.timeline.opened
        message = f"The request's {seconds:.3g} s (--request-timeout) ran out {stage}."
        self.fail(request, ChiasmError(Code.TIMEOUT, message))


def _bytes_of(requests: Collection[OpenRequest]) -> int:
    return sum(files.size_bytes for files in {request.files for request in requests} if files)


def _record(request: OpenRequest, call: Call, outcome: Outcome) -> None:
    now = time.monotonic()
    stages_s = (request.prefill or request.timeline.until(now, 0)).stages_s()
    # In a trace, the encoder's own span has the parts of the wait for it.
    fetch_s = stages_s["decode"] + stages_s["encode"] + stages_s["transfer"]
    spans = {name: stages_s.get(name, fetch_s) for name in ("hash", "queue", "fetch", "prefill")}
    if request.prefill:
        spans["generate"] = now - request.timeline.opened - sum(spans.values())
    counts = {"prompt_tokens": request.prompt_tokens, "cached_tokens": request.cached_tokens}
    tenant = {"tenant": request.tenant} if request.tenant else {}
    call.end(outcome, spans, **tenant, **counts, completion_tokens=request.tokens)
