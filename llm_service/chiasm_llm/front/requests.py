"""Every request from its submission to its end, which comes exactly once and in time."""

import asyncio
import contextlib
import itertools
import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from chiasm.core.errors import ChiasmError, Code, internal, invalid
from chiasm.core.generation import Prefill, Token
from chiasm.observe.observer import Call, Observer, Outcome
from chiasm.observe.origin import Origin
from chiasm.options import CommonOptions, LlmOptions
from chiasm_llm.front.fetcher import Fetcher
from chiasm_llm.front.intake import CheckedImage
from chiasm_llm.front.timeline import Timeline
from chiasm_llm.messages import Abort, Admitted, Fetch, Load, Refused, Report, Submit, ToRank

log = logging.getLogger(__name__)

_MAX_HELD_BYTES = 4 << 30

Sink = Callable[[Token | ChiasmError], None]


@dataclass(eq=False)
class OpenRequest:
    id: int
    sink: Sink
    timeline: Timeline
    # None for a request of the service itself, which is not recorded.
    call: Call | None = None
    size_bytes: int = 0
    deadline: float = math.inf
    timers: list[asyncio.TimerHandle] = field(default_factory=list)
    # Kept to the end, so that a preempted request can fetch again.
    images: list[CheckedImage] = field(default_factory=list)
    fetches: set[asyncio.Task[None]] = field(default_factory=set)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    prefill: Prefill | None = None
    tokens: int = 0

    def current(self) -> contextlib.AbstractContextManager[None]:
        return self.call.origin.current() if self.call else contextlib.nullcontext()


class Requests:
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
        self.fetcher = fetcher
        self._observer = observer
        self._send = send
        self._request_timeout_s = common.request_timeout
        self._options = options
        self._live: dict[int, OpenRequest] = {}
        self._held_bytes = 0
        self._ids = itertools.count()

    def __len__(self) -> int:
        return len(self._live)

    def refuse(self, origin: Origin, error: ChiasmError) -> None:
        """Records a request that was never opened."""
        Call(self._observer, "Generate", origin).end(error)

    def open(self, sink: Sink, origin: Origin, size_bytes: int, timeout_s: float) -> OpenRequest:
        """Starts a request's clocks, before its payload is whole."""
        room = self._options.max_batch_size + self._options.max_queue_size
        if len(self._live) >= room or self._held_bytes + size_bytes > _MAX_HELD_BYTES:
            raise ChiasmError(
                Code.OVERLOADED,
                f"The queue is full, with {len(self._live)} requests and "
                f"{self._held_bytes >> 20} MiB of images. Retry later, or raise --max-queue-size.",
            )
        timeout_s = min(timeout_s or self._request_timeout_s, self._request_timeout_s)
        live, later = self.open_own(sink), asyncio.get_running_loop().call_later
        live.call = Call(self._observer, "Generate", origin)
        live.size_bytes, live.deadline = size_bytes, live.timeline.opened + timeout_s
        live.timers = [
            later(self._options.queue_timeout, self._queue_timed_out, live),
            later(timeout_s, self._timed_out, live),
        ]
        self._held_bytes += size_bytes
        return live

    def open_own(self, sink: Sink) -> OpenRequest:
        """A request of the service itself, which no limit on clients applies to."""
        live = OpenRequest(next(self._ids), sink, Timeline(time.monotonic()))
        self._live[live.id] = live
        return live

    def start(self, live: OpenRequest, submit: Submit, images: list[CheckedImage]) -> None:
        if live.id in self._live:
            live.images, live.prompt_tokens = images, submit.prompt_tokens
            live.timeline.submitted = time.monotonic()
            self._send(submit)

    def cancel(self, live: OpenRequest) -> None:
        """Ends the request, and tells its sink nothing."""
        if self._close(live, "cancelled"):
            self._send(Abort(live.id))

    def fail(self, live: OpenRequest, error: ChiasmError) -> None:
        if self._close(live, error):
            self._send(Abort(live.id))
            live.sink(error)

    def fail_all(self, error: ChiasmError) -> None:
        for live in list(self._live.values()):
            self.fail(live, error)

    def on_report(self, report: Report) -> None:
        self.load = report.load
        for notice in report.notices:
            if (live := self._live.get(notice.request)) is None:
                continue
            if isinstance(notice, Fetch):
                live.timeline.fetching = live.timeline.fetching or time.monotonic()
                with live.current():
                    task = asyncio.ensure_future(self._fetch(live, notice))
                live.fetches.add(task)
                task.add_done_callback(live.fetches.discard)
            elif isinstance(notice, Refused):
                self.fail(live, invalid(notice.message))
            elif not isinstance(notice, Admitted):
                self._drop_fetches(live)
            elif not live.timeline.admitted:
                live.timeline.admitted, live.cached_tokens = time.monotonic(), notice.cached_tokens
                if live.call:
                    self.tokens.update(prompt=live.prompt_tokens, cached=live.cached_tokens)
        for request, token in report.outputs:
            if live := self._live.get(request):
                self._deliver(live, token)

    def _deliver(self, live: OpenRequest, token: Token | None) -> None:
        if token is None:
            message = (
                f"The language model produced NaN or infinity after {live.tokens} tokens of this "
                "answer. With --dtype float16, try bfloat16 or float32; else check the weights."
            )
            self.fail(live, ChiasmError(Code.NUMERIC_FAULT, message))
            return
        if not live.tokens:
            live.prefill = live.timeline.until(time.monotonic(), live.cached_tokens)
            token = msgspec.structs.replace(token, prefill=live.prefill)
        live.tokens += 1
        self.tokens["generated"] += live.call is not None
        if token.finish_reason:
            self._close(live, "ok")
        live.sink(token)

    async def _fetch(self, live: OpenRequest, fetch: Fetch) -> None:
        timeline = live.timeline
        arrivals = self.fetcher.fetch(fetch, live.images[fetch.image], live.deadline, timeline)
        try:
            async with contextlib.aclosing(arrivals):
                async for arrived in arrivals:
                    timeline.first_rows = timeline.first_rows or time.monotonic()
                    self._send(arrived)
        except ChiasmError as error:
            self.fail(live, error.about_image(fetch.image))
        except Exception as error:
            log.exception("fetching features failed")
            self.fail(live, internal(error))

    def _close(self, live: OpenRequest, outcome: Outcome) -> bool:
        if self._live.pop(live.id, None) is None:
            return False
        self._held_bytes -= live.size_bytes
        live.images = []
        for timer in live.timers:
            timer.cancel()
        self._drop_fetches(live)
        if live.call:
            _record(live, live.call, outcome)
        return True

    def _drop_fetches(self, live: OpenRequest) -> None:
        for task in live.fetches:
            task.cancel()

    def _queue_timed_out(self, live: OpenRequest) -> None:
        if live.timeline.admitted:
            return
        message = (
            f"The request waited {self._options.queue_timeout:g} s in the queue (--queue-timeout), "
            f"behind {self.load.running} running ones. Send fewer at once, or add replicas."
        )
        self.fail(live, ChiasmError(Code.TIMEOUT, message))

    def _timed_out(self, live: OpenRequest) -> None:
        if live.tokens:
            stage = f"after {live.tokens} tokens"
        elif live.fetches:
            stage = "while it waited for the encoder"
        else:
            stage = "in prefill" if live.timeline.admitted else "in the queue"
        seconds = live.deadline - live.timeline.opened
        message = f"The request's {seconds:.3g} s (--request-timeout) ran out {stage}."
        self.fail(live, ChiasmError(Code.TIMEOUT, message))


def _record(live: OpenRequest, call: Call, outcome: Outcome) -> None:
    now = time.monotonic()
    stages_s = (live.prefill or live.timeline.until(now, 0)).stages_s()
    # In a trace, the encoder's own span has the parts of the wait for it.
    fetch_s = stages_s["decode"] + stages_s["encode"] + stages_s["transfer"]
    spans = {name: stages_s.get(name, fetch_s) for name in ("hash", "queue", "fetch", "prefill")}
    if live.prefill:
        spans["generate"] = now - live.timeline.opened - sum(spans.values())
    counts = {"prompt_tokens": live.prompt_tokens, "cached_tokens": live.cached_tokens}
    call.end(outcome, spans, **counts, completion_tokens=live.tokens)
