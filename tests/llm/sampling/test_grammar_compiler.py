"""Who waits for whom while grammars compile, and which failures are remembered."""

import json
import threading
import time

import psutil
import pytest
from llguidance import LLTokenizer

from chiasm.core.errors import Code
from chiasm.core.generation import Sampling
from chiasm_llm.messages import Submit
from chiasm_llm.rank.sampling import grammar_compiler
from chiasm_llm.rank.sampling.grammar_compiler import CompiledGrammar
from chiasm_llm.rank.sampling.grammar_trial import Trial, Verdict


class ScriptedTrial:
    """A grammar that mentions "slow" outlasts the quick lane, and then blocks the slow one."""

    def __init__(self):
        self.tried, self.verdicts, self.slow_may_end = [], [], threading.Event()

    def run(self, grammar, cpu_s):
        self.tried.append(grammar)
        if "slow" in grammar:
            if cpu_s > 1:
                self.slow_may_end.wait(60)
            return Verdict.OUT_OF_TIME
        return self.verdicts.pop(0) if self.verdicts else Verdict.PASSED


class Client:
    def __init__(self):
        self.compiler = grammar_compiler.GrammarCompiler(LLTokenizer("byte"), lexers=3)
        self.submits, self.results = [], {}

    def add(self, word, **fields):
        sampling = Sampling(grammar=f'start: "{word}"')
        self.submits.append(
            Submit(len(self.submits), b"", b"", 1, 2, [], sampling, frozenset(), **fields)
        )
        self.compiler.add(self.submits[-1])
        return len(self.submits) - 1

    def result(self, request):
        deadline = time.monotonic() + 30
        while request not in self.results:
            assert time.monotonic() < deadline
            self.results.update(self.compiler.poll())
            time.sleep(0.001)
        return self.results[request]


@pytest.fixture
def trial(monkeypatch):
    scripted = ScriptedTrial()
    monkeypatch.setattr(grammar_compiler, "Trial", lambda: scripted)
    yield scripted
    scripted.slow_may_end.set()


def test_slow_grammars_hold_up_no_quick_one(trial):
    client = Client()
    slow = [client.add(f"slow {n}", tenant="flood") for n in range(40)]
    assert isinstance(client.result(client.add("quick", tenant="other")), CompiledGrammar)
    assert trial.tried.index('start: "quick"') < 2
    assert isinstance(
        client.result(client.add("its own quick one", tenant="flood")), CompiledGrammar
    )
    assert not client.results.keys() & slow
    trial.slow_may_end.set()
    assert all("too complex" in client.result(request).message for request in slow)


def test_a_short_grammar_passes_long_ones_of_its_own_tenant(trial):
    client = Client()
    for n in range(10):
        client.add(f"slow {n}" + "." * 20_000)
    client.result(client.add("quick"))
    assert trial.tried.index('start: "quick"') < 2


def test_a_grammar_is_compiled_once_for_each_salt_and_not_at_all_if_nobody_waits(trial):
    client = Client()
    client.compiler.cancel(client.submits[client.add("unwanted")])
    for request in [client.add("a", cache_salt=salt) for salt in "xxy"]:
        client.result(request)
    client.result(client.add("a", cache_salt="y"))
    assert trial.tried == ['start: "a"'] * 2


@pytest.mark.parametrize(
    ("requests", "recompile_s", "lexers"), [(1, 60, 1), (2, 60, 2), (9, 60, 3), (9, 0, 1)]
)
def test_the_requests_of_a_quick_grammar_are_spread_over_lexers(
    trial, monkeypatch, requests, recompile_s, lexers
):
    monkeypatch.setattr(grammar_compiler, "_RECOMPILE_S", recompile_s)
    client = Client()
    (grammar,) = {client.result(client.add("ab")) for _ in range(requests)}
    client.compiler._recompiler.shutdown()
    started = [grammar.start() for _ in range(6)]
    assert len({lexer for _, lexer in started}) == lexers
    assert all(each.consume_tokens([*b"ab"]) and each.is_accepting() for each, _ in started)


def test_only_a_true_refusal_is_remembered(trial):
    client = Client()
    trial.verdicts += [Verdict.INTERRUPTED] * 3
    assert client.result(client.add("a")).code == Code.BACKEND_UNAVAILABLE
    assert isinstance(client.result(client.add("a")), CompiledGrammar)
    trial.verdicts.append(Verdict.CRASHED)
    for _ in range(2):
        assert client.result(client.add("b")).code == Code.INVALID_REQUEST
    assert trial.tried.count('start: "b"') == 1


def test_a_trial_tells_a_grammars_fault_from_its_own_end():
    branches = [{"properties": {f"p{n}": {}}, "required": [f"p{n}"]} for n in range(3000)]
    slow, trial = f"start: %json {json.dumps({'anyOf': branches})}", Trial()
    assert trial.run(slow, 0.01) is Verdict.OUT_OF_TIME
    assert trial.run('start: "a"', 10) is Verdict.PASSED
    child = psutil.Process(trial._process.pid)
    child.suspend()
    threading.Timer(0.2, child.kill).start()
    assert trial.run('start: "a"', 10) is Verdict.INTERRUPTED
