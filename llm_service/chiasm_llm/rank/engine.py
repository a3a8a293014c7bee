"""The loops that ranks run: rank 0 schedules and samples, and the others follow its plans."""

from functools import partial
from typing import NoReturn

from torch import Tensor

from chiasm.core.generation import Token
from chiasm_llm.messages import Abort, Arrived, Load, Report, Submit
from chiasm_llm.rank.distributed.group import Group
from chiasm_llm.rank.features import FeatureReader
from chiasm_llm.rank.link import Link
from chiasm_llm.rank.runner import ModelRunner
from chiasm_llm.rank.sampling.sampler import SampledTokens, Sampler
from chiasm_llm.scheduling.scheduler import Scheduler
from chiasm_llm.scheduling.step import Step

_POLL_S = 0.0001


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: ModelRunner,
        features: FeatureReader,
        sampler: Sampler,
        group: Group,
        link: Link,
    ) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._features = features
        self._sampler = sampler
        self._group = group
        self._link = link
        self._reported = Load()

    def run(self, *, overlap: bool) -> NoReturn:
        """With `overlap`, forward N+1 is launched before token N is read: the GPU never waits."""
        launched: tuple[Step, SampledTokens] | None = None
        while True:
            self._listen(0)
            step = self._plan()
            # Work that comes while the last step runs can still follow it without a gap.
            while step is None and launched and not launched[1].ready():
                if self._listen(_POLL_S):
                    step = self._plan()
            self._link.busy = bool(step or launched)
            if not self._link.busy:
                self._listen(None)
                continue
            forward = (step, self._forward(step)) if step else None
            if launched:
                self._complete(*launched)
            launched = self._sample(*forward) if forward else None
            if launched and not overlap:
                self._complete(*launched)
                launched = None

    def _plan(self) -> Step | None:
        if step := self._scheduler.plan():
            return step
        # Planning may have requeued a request, and no later event need come to admit it.
        self._report([])
        return self._scheduler.plan()

    def _forward(self, step: Step) -> Tensor:
        plan = self._runner.packer.pack(step)
        self._group.send_plan(plan)
        return self._runner.forward(plan, partial(self._features.fill, step))

    def _sample(self, step: Step, logits: Tensor) -> tuple[Step, SampledTokens]:
        draws = self._sampler.draw(step, logits)
        self._runner.share_draws(len(logits), draws.on_device)
        return step, draws

    def _complete(self, step: Step, draws: SampledTokens) -> None:
        # Listening meanwhile lets a new request's image start through the encoder.
        while not draws.ready():
            self._listen(_POLL_S)
        self._report(self._scheduler.complete(step, *draws.read()))

    def _listen(self, timeout_s: float | None) -> bool:
        """Whether anything came."""
        grammars = self._sampler.grammars
        if timeout_s is None and grammars.compiling:
            timeout_s = _POLL_S
        messages = self._link.receive(timeout_s)
        if messages or grammars.compiling:
            messages = grammars.gate(messages)
        for message in messages:
            if isinstance(message, Submit):
                self._scheduler.add(message)
            elif isinstance(message, Abort):
                self._scheduler.abort(message.request)
            elif isinstance(message, Arrived):
                self._scheduler.arrived(message.ticket, message.wide)
        if messages:
            self._report([])
        return bool(messages)

    def _report(self, outputs: list[tuple[int, Token | None]]) -> None:
        self._scheduler.admit()
        notices, load = self._scheduler.take_notices(), self._scheduler.load()
        notices += self._sampler.grammars.take_refusals()
        if notices or outputs or load != self._reported:
            self._link.send(Report(notices, outputs, load))
            self._reported = load


def follow(runner: ModelRunner, group: Group) -> NoReturn:
    while True:
        runner.share_draws(len(runner.forward(group.receive_plan())))
