"""Compiles grammars in threads, so that slow ones hold up neither the steps nor quick ones."""

import heapq
import itertools
import time
import weakref
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from chiasm.core.errors import ChiasmError, Code, invalid
from chiasm_llm.messages import Submit
from chiasm_llm.rank.sampling.grammar_trial import Trial, Verdict

# CPU time. Ordinary schemas take a few milliseconds.
_QUICK_S, _SLOW_S = 0.25, 10.0
_THREADS_PER_LANE = 2
# A grammar queues as if it had come a second later for each this many characters, since long ones
# are the likeliest to be slow.
_CHARACTERS_PER_S = 4096
_CACHED_GRAMMARS = 32
# A grammar that takes more CPU time than this keeps a single lexer, which may be large.
_RECOMPILE_S = 0.05
_LIMITS = LLParserLimits(verbose_errors=False)

# The cache salt and the grammar.
_Key = tuple[str, str]


def refusal(reason: str) -> ChiasmError:
    first_line = reason.partition("\n")[0][:400]
    return invalid(f"The output format cannot be followed: {first_line}")


class CompiledGrammar:
    """Matchers at a grammar's start, which requests copy in turn.

    Even a `deep_copy` shares its original's lexer, and locks it for the whole of a mask. Only
    compiling again makes another lexer, with which masks can be computed in parallel.
    """

    def __init__(self, vocabulary: LLTokenizer, source: str) -> None:
        self._vocabulary, self._source = vocabulary, source
        self._turns = itertools.count()
        self.originals: list[LLMatcher] = []
        self.requests = 0
        began_s = time.thread_time()
        self.add_lexer()
        self.compile_s = time.thread_time() - began_s

    def add_lexer(self) -> None:
        matcher = LLMatcher(self._vocabulary, self._source, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # the first is the slowest, and may show that it is too complex
        self.originals.append(matcher)

    def start(self) -> tuple[LLMatcher, int]:
        """A matcher for a new request, and a number that identifies its lexer."""
        original = self.originals[next(self._turns) % len(self.originals)]
        return original.deep_copy(), id(original)


Compiled = CompiledGrammar | ChiasmError


@dataclass(eq=False)
class _Job:
    """One grammar, and the requests that wait for it."""

    key: _Key
    tenant: str
    due: float
    requests: dict[int, None] = field(default_factory=dict)

    def __lt__(self, other: "_Job") -> bool:
        return self.due < other.due


class _Lane:
    """Threads that give each grammar the same CPU time. Tenants take turns at them."""

    def __init__(self, cpu_s: float) -> None:
        self.cpu_s = cpu_s
        self.threads = ThreadPoolExecutor(_THREADS_PER_LANE, "grammar")
        self.running: dict[_Job, Future[CompiledGrammar | Verdict]] = {}
        self.queues: dict[str, list[_Job]] = {}

    def add(self, job: _Job) -> None:
        heapq.heappush(self.queues.setdefault(job.tenant, []), job)

    def take(self) -> _Job | None:
        """The next job, if a thread is free."""
        if not self.queues or len(self.running) == _THREADS_PER_LANE:
            return None
        queue = self.queues.pop(tenant := next(iter(self.queues)))
        job = heapq.heappop(queue)
        if queue:
            self.queues[tenant] = queue
        return job


class GrammarCompiler:
    """Every new grammar gets a short try in the quick lane. If that runs out, the slow lane has it.

    Only compiling runs in the threads. All else happens on the engine's, so nothing needs a lock.
    """

    def __init__(self, vocabulary: LLTokenizer, lexers: int) -> None:
        """Each of a grammar's first requests gives it another lexer, up to `lexers`."""
        self._vocabulary = vocabulary
        self._lexers = lexers
        self._recompiler = ThreadPoolExecutor(1, "lexer")
        self._trial = Trial()
        self._quick, self._slow = _Lane(_QUICK_S), _Lane(_SLOW_S)
        self._jobs: dict[_Key, _Job] = {}
        self._cache: OrderedDict[_Key, Compiled] = OrderedDict()
        self._results: list[tuple[int, Compiled]] = []

    def add(self, submit: Submit) -> None:
        if (key := _key(submit)) in self._cache:
            self._cache.move_to_end(key)
            self._results.append((submit.request, self._cache[key]))
            return
        if key not in self._jobs:
            due = time.monotonic() + len(submit.sampling.grammar) / _CHARACTERS_PER_S
            self._jobs[key] = _Job(key, submit.tenant, due)
            self._quick.add(self._jobs[key])
        self._jobs[key].requests[submit.request] = None

    def cancel(self, submit: Submit) -> None:
        if job := self._jobs.get(_key(submit)):
            job.requests.pop(submit.request, None)

    def poll(self) -> list[tuple[int, Compiled]]:
        """Starts jobs on the free threads, and returns each request whose grammar is done."""
        for lane in self._quick, self._slow:
            for done in [job for job, future in lane.running.items() if future.done()]:
                outcome = lane.running.pop(done).result()
                if outcome is Verdict.OUT_OF_TIME and lane is self._quick:
                    self._slow.add(done)
                else:
                    self._finish(done, outcome)
            while job := lane.take():
                if job.requests:
                    lane.running[job] = lane.threads.submit(self._compile, job.key[1], lane.cpu_s)
                else:
                    del self._jobs[job.key]
        results, self._results = self._results, []
        for _, result in results:
            if isinstance(result, CompiledGrammar):
                result.requests += 1
                if 1 < result.requests <= self._lexers and result.compile_s < _RECOMPILE_S:
                    self._recompiler.submit(_add_lexer, weakref.ref(result))
        return results

    def _compile(self, grammar: str, cpu_s: float) -> CompiledGrammar | Verdict:
        if (verdict := self._trial.run(grammar, cpu_s)) is Verdict.INTERRUPTED:
            verdict = self._trial.run(grammar, cpu_s)
        return CompiledGrammar(self._vocabulary, grammar) if verdict is Verdict.PASSED else verdict

    def _finish(self, job: _Job, outcome: CompiledGrammar | Verdict) -> None:
        result: Compiled
        if outcome is Verdict.INTERRUPTED:
            message = "The process that checks output formats was killed or cannot start. Retry."
            result = ChiasmError(Code.BACKEND_UNAVAILABLE, message)
        else:
            if isinstance(outcome, Verdict):
                result = refusal("it is too complex.")
            else:
                first = outcome.originals[0]
                result = refusal(first.get_error()) if first.is_error() else outcome
            self._cache[job.key] = result
            if len(self._cache) > _CACHED_GRAMMARS:
                self._cache.popitem(last=False)
        del self._jobs[job.key]
        self._results += zip(job.requests, itertools.repeat(result))


def _add_lexer(reference: weakref.ref[CompiledGrammar]) -> None:
    """The reference is weak, so that a backlog holds no grammars that have left the cache."""
    if grammar := reference():
        grammar.add_lexer()


def _key(submit: Submit) -> _Key:
    return submit.cache_salt, submit.sampling.grammar
