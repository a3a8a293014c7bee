"""Rough estimates of a step's time, in units of one batch row's matrix products.

Only their ratios matter, and they decide only speed. They are those of an 8B model on an H200,
where the unit is about 22 µs.
"""

from dataclasses import dataclass

from chiasm_llm.scheduling.sequence import SequenceState

# Attention costs an answer one unit for so many tokens. A draft's rows share that pass over the
# keys.
_TOKENS_PER_UNIT, _TOKENS_PER_DRAFT_UNIT = 2048, 8192


@dataclass(frozen=True, kw_only=True)
class StepCosts:
    """What a step costs besides its rows."""

    weights: float
    # How long the device is idle if the step waits for the last one's tokens, while the host plans.
    wait: float
    wait_per_answer: float
    # Each row of a draft copies its grammar's matcher, in about 40 ns for each token of the answer.
    copy_per_token: float

    @classmethod
    def of(cls, *, on_gpu: bool, has_experts: bool) -> "StepCosts":
        if not on_gpu:
            return cls(weights=16, wait=1, wait_per_answer=0, copy_per_token=0)
        if has_experts:  # a row's unit is larger, since it reads experts of its own
            return cls(weights=24, wait=5, wait_per_answer=0.3, copy_per_token=1 / 4096)
        return cls(weights=192, wait=56, wait_per_answer=1.5, copy_per_token=1 / 512)

    def without_drafts(self, answers: int, tokens: int) -> float:
        """`tokens` is the sum of the answers' lengths, prompts included."""
        return self.weights + answers + tokens / _TOKENS_PER_UNIT

    def waiting(self, answers: int) -> float:
        return self.wait + self.wait_per_answer * answers

    def draft_row(self, sequence: SequenceState) -> float:
        length = sequence.computed
        copied = length - sequence.prompt_tokens if sequence.sampling.grammar else 0
        return 1 + length / _TOKENS_PER_DRAFT_UNIT + copied * self.copy_per_token
