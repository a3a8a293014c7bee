"""The loops that ranks run: rank 0 schedules and samples, and the others follow its plans."""

import time
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple, NoReturn

import msgspec
from torch import Tensor

from chiasm.core.generation import Token
from chiasm.runtime.gpu_claim import GpuClaim
from chiasm_llm.messages import Abort, Arrived, EncodersUp, Load, Notice, Predict, Report, Submit
from chiasm_llm.rank.distributed.group import Group
from chiasm_llm.rank.features import FeatureReader
from chiasm_llm.rank.inputs import StepHeader
from chiasm_llm.rank.link import Link
from chiasm_llm.rank.mtp import Guessed, MtpDrafts
from chiasm_llm.rank.runner import ModelRunner
from chiasm_llm.rank.sampling.sampler import SampledTokens, Sampler
from chiasm_llm.rank.sampling.scoring import PromptScores
from chiasm_llm.scheduling.scheduler import Scheduler
from chiasm_llm.scheduling.step import Step

# How often to look whether the device has finished a step, or a thread a grammar.
_POLL_S = 0.0001
_GRAMMAR_POLL_S = 0.001
# The longest that answers wait for a tower on their GPU. With the step that follows, that is about
# the gap between tokens that a chunk of prefill causes.
_YIELD_S = 0.02


class _Launched(NamedTuple):
    """A step whose results are on their way to the host."""

    step: Step
    sampled: SampledTokens
    scores: PromptScores | None
    guessed: Guessed | None


class Engine:
    """Rank 0's step loop: it takes requests from the front, and plans, runs and samples steps."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: ModelRunner,
        features: FeatureReader,
        sampler: Sampler,
        group: Group,
        link: Link,
        mtp: MtpDrafts | None,
    ) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._features = features
        self._sampler = sampler
        self._group = group
        self._link = link
        self._mtp = mtp
        self._reported = Load()
        self._tower = GpuClaim()

    def run(self, *, overlap: bool) -> NoReturn:
        """With `overlap`, forward N+1 is launched before token N is read: the GPU never waits."""
        launched: _Launched | None = None
        while True:
            self._listen(0)
            step = self._plan()
            # Work that comes while the last step runs can still follow it without a gap.
            while step is None and launched and not launched.sampled.ready():
                if self._listen(_POLL_S):
                    step = self._plan()
            self._link.busy = bool(step or launched)
            if not self._link.busy:
                self._listen(None)
                continue
            if step and step.chunks[-1].decoding and self._tower.is_set():
                if launched:
                    self._complete(*launched)
                launched = None
                self._yield_to_tower()
            forward = (step, *self._forward(step)) if step else None
            if launched:
                self._complete(*launched)
            launched = self._sample(*forward) if forward else None
            if launched and not overlap:
                self._complete(*launched)
                launched = None

    def _plan(self) -> Step | None:
        step = self._scheduler.plan()
        # Planning may have moved requests between queues, and no later event need come for them.
        if step is None:
            self._report([])
            step = self._scheduler.plan()
        while self._scheduler.has_news():
            self._report([])
            step = step or self._scheduler.plan()
        return step

    def _yield_to_tower(self) -> None:
        """Before a step without prefill. A tower's work is part of a prompt, and goes first too."""
        until = time.monotonic() + _YIELD_S
        while self._tower.is_set() and time.monotonic() < until:
            self._listen(_POLL_S)

    def _forward(self, step: Step) -> tuple[Tensor, PromptScores | None]:
        plan = self._runner.packer.pack(step)
        self._group.send_plan(plan)
        scores = self._sampler.prompt_scores(step)
        fill = partial(self._features.fill, step)
        return self._runner.forward(plan, fill, scores.add if scores else None), scores

    def _sample(self, step: Step, logits: Tensor, scores: PromptScores | None) -> _Launched:
        sampled = self._sampler.sample(step, logits)
        self._runner.share_tokens(len(logits), sampled.on_device)
        return _Launched(step, sampled, scores, self._mtp.launch() if self._mtp else None)

    def _complete(
        self,
        step: Step,
        sampled: SampledTokens,
        scores: PromptScores | None,
        guessed: Guessed | None,
    ) -> None:
        # Listening meanwhile lets a new request's image start through the encoder.
        while not sampled.ready():
            self._listen(_POLL_S)
        outputs = self._scheduler.complete(step, *sampled.read())
        self._report(outputs, scores.read() if scores else ())
        if self._mtp and guessed:
            self._mtp.complete(step, guessed)

    def _listen(self, timeout_s: float | None) -> bool:
        """Hands the front's messages to the scheduler. Returns whether there were any."""
        grammars = self._sampler.grammars
        if timeout_s is None and grammars.compiling:
            timeout_s = _GRAMMAR_POLL_S
        messages = self._link.receive(timeout_s)
        heard = bool(messages)
        if heard or grammars.compiling:
            messages = grammars.gate(messages)
        for message in messages:
            if isinstance(message, Submit):
                self._scheduler.add(message)
            elif isinstance(message, Predict):
                self._scheduler.predict(message.request, message.prediction)
            elif isinstance(message, Abort):
                self._scheduler.abort(message.request)
            elif isinstance(message, Arrived):
                self._scheduler.arrived(message.ticket, message.float32)
            elif isinstance(message, EncodersUp):
                self._scheduler.set_encoders(message.count)
        if heard or messages:
            self._report([])
        return bool(messages)

    def _report(
        self, outputs: list[tuple[int, Token | None]], scored: Iterable[Notice] = ()
    ) -> None:
        self._scheduler.admit()
        notices, load = self._scheduler.take_notices(), self._scheduler.load()
        grammars = self._sampler.grammars
        notices += [*grammars.take_refusals(), *scored]
        if grammars.compiling:
            load = msgspec.structs.replace(load, waiting=load.waiting + len(grammars.compiling))
        if notices or outputs or load != self._reported:
            self._link.send(Report(notices, outputs, load))
            self._reported = load


def follow(runner: ModelRunner, group: Group) -> NoReturn:
    """The loop of every rank but 0: it runs whatever plan rank 0 sends."""
    while True:
        plan = group.receive_plan()
        if runner.has_mtp and StepHeader.of(plan).mtp_only:
            runner.predict_further(plan)
            continue
        runner.share_tokens(len(runner.forward(plan)))
        if runner.has_mtp:
            runner.predict()
