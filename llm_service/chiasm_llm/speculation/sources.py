"""What a source of drafts is. Each request has its own instance of each."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from chiasm_llm.scheduling.sequence import SequenceState


class Guess(NamedTuple):
    """What may follow the tokens of a request that the host has read."""

    tokens: Sequence[int]
    # How many of the latest tokens the guess is a continuation of. Longer matches earn more trust.
    run: int = 0
    # Whether every step brings a new guess. Waiting for a step's tokens then leads to a draft.
    renewed: bool = False


# Takes the most tokens wanted. It is not called after every token.
Guesser = Callable[[int], Guess | None]


class Source(Protocol):
    """One way of guessing."""

    name: str
    # The chance that a guessed token is right, until the request's own tokens say otherwise.
    prior: float

    def guesser(self, sequence: SequenceState) -> Guesser | None:
        """None if the source has nothing for this request."""
