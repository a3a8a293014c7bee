"""What happens to every request, whichever protocol brought it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass, field

from chiasm.core.errors import ChiasmError, Code, internal
from chiasm.observe.origin import Origin
from chiasm_gateway.api.auth import Quota
from chiasm_gateway.api.ignored import IgnoredFields
from chiasm_gateway.api.records import Record, Records
from chiasm_gateway.backend.llm_client import LlmClient
from chiasm_gateway.generation.answers import Answers
from chiasm_gateway.generation.job import Delta, Job, Usage
from chiasm_gateway.generation.model import ServedModel
from chiasm_gateway.generation.preparer import Preparer
from chiasm_gateway.generation.request import Request
from chiasm_gateway.memory import Account, Memory

log = logging.getLogger(__name__)

# The LLM service's own timeout says where the time went, so the gateway's comes this much later.
GRACE_S = 2.0


@dataclass(frozen=True)
class Gateway:
    """The parts that a protocol needs to serve requests."""

    model: ServedModel
    llm: LlmClient
    memory: Memory
    preparer: Preparer
    answers: Answers
    records: Records
    timeout_s: float
    ignored: IgnoredFields = field(default_factory=IgnoredFields)

    @contextlib.asynccontextmanager
    async def handle(
        self, name: str, origin: Origin, quota: Quota, timeout_s: float | None = None
    ) -> AsyncIterator["Handling"]:
        """Admits and records one request. The block ends in time, and raises only `ChiasmError`."""
        timeout_s = self.timeout_s if timeout_s is None else min(self.timeout_s, timeout_s)
        deadline = time.monotonic() + timeout_s
        with self.records.keep(name, origin, quota.tenant) as record:
            try:
                async with asyncio.timeout(timeout_s + GRACE_S):
                    with quota.request(), self.memory.account() as account:
                        try:
                            yield Handling(self, record, quota, account, deadline)
                        finally:
                            quota.spend(record.usage.completion_tokens if record.usage else 0)
            except ChiasmError:
                raise
            except TimeoutError:
                message = f"The request's {timeout_s:g} s (--request-timeout) ran out."
                raise ChiasmError(Code.TIMEOUT, message) from None
            except Exception as error:
                log.exception("a request failed")
                raise internal(error) from None


@dataclass
class Handling:
    """One request that has been admitted."""

    gateway: Gateway
    record: Record
    quota: Quota
    account: Account
    deadline: float
    # The value of the header that names them.
    ignored_fields: str = ""

    async def prepare(
        self, parse: Callable[[], Request], parsing_bytes: int, *, must_fit: bool = True
    ) -> Job:
        job = await self.gateway.preparer.prepare(
            parse, parsing_bytes, self.quota.tenant, self.account, must_fit=must_fit
        )
        if job.ignored_fields:
            self.ignored_fields = self.gateway.ignored.report(job.ignored_fields)
        return job

    def answer(self, job: Job) -> tuple[AsyncGenerator[Delta], Usage]:
        """Starts the job. The caller adds each delta to the usage."""
        # Checked again, because a burst is admitted before any of it has spent a token.
        self.quota.check_tokens()
        usage = self.record.prepared(job)
        deltas = self.gateway.answers.stream(job, self.deadline, self.account)
        self.quota.spend(usage.prompt_tokens)
        return deltas, usage
