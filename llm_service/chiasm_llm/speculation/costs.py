"""Rough estimates of a step's time, in units of one batch row's matrix products.

Only their ratios matter, and they decide only speed. They are those of an 8B model on an H200,
where the unit is about 22 µs.
"""

from dataclasses import dataclass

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

    @classmethod
    def of(cls, *, on_gpu: bool, has_experts: bool) -> "StepCosts":
        if not on_gpu:
            return cls(weights=16, wait=1, wait_per_answer=0)
        if has_experts:  # a row's unit is larger, since it reads experts of its own
            return cls(weights=24, wait=5, wait_per_answer=0.3)
        return cls(weights=192, wait=56, wait_per_answer=1.5)

    def without_drafts(self, answers: int, tokens: int) -> float:
        """`tokens` is the sum of the answers' lengths, prompts included."""
        return self.weights + answers + tokens / _TOKENS_PER_UNIT

    def waiting(self, answers: int) -> float:
        return self.wait + self.wait_per_answer * answers

    def draft_row(self, length: int) -> float:
        return 1 + length / _TOKENS_PER_DRAFT_UNIT
