"""The scheduler's side of speculative decoding: where drafts come in, and how they are checked."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from chiasm.core.generation import Logprobs, Token
from chiasm_llm.scheduling.sequence import SequenceState
from chiasm_llm.scheduling.step import Draft


class Proposal(NamedTuple):
    """The drafts of one step."""

    drafts: dict[SequenceState, Draft]
    # As `Step.awaited`.
    awaited: bool = False


class Drafter(Protocol):
    """Decides which guesses a step verifies."""

    def propose(self, decodes: list[SequenceState], rows: int) -> Proposal:
        """Drafts of at most `rows` tokens in all, none of them a stop token."""

    def forget(self, sequence: SequenceState) -> None:
        """The request has ended."""


def verify(
    draft: Draft, sampled: Sequence[int], first_row: int, logprobs: dict[int, Logprobs]
) -> list[Token]:
    """The draft's tokens up to the first wrong one.

    A token depends only on its logits, the seed and its position. So a draft token is right exactly
    if it is what was sampled before it, at any temperature.
    """
    predicted, tokens = int(draft.is_prediction), []
    for row, token in enumerate(draft.tokens, first_row):
        if token != sampled[row]:
            break
        tokens.append(Token(token, None, logprobs.get(row), accepted_prediction_tokens=predicted))
    return tokens
