"""Chooses each step's drafts: from which source, for which requests, and how long."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from chiasm_llm.scheduling.sequence import SequenceState
from chiasm_llm.scheduling.step import Draft
from chiasm_llm.scheduling.verifier import Proposal
from chiasm_llm.speculation.costs import StepCosts
from chiasm_llm.speculation.odds import Odds
from chiasm_llm.speculation.sources import Guess, Guesser, Source

# A token that is less likely than this is never verified, however cheap its row.
_LEAST_CHANCE = 0.1
# A guess that promises this many tokens is taken without asking the later sources.
_AMPLE_GAIN = 5.0
# If the batch does not wait for it, a request with a draft misses the next step. That takes this
# many more tokens to repay.
_GAIN_TO_MISS_A_STEP = 2.0
# A request without a draft is looked at less often by one token for each so many answers in the
# batch, and each so many tokens of its own. That bounds the host's time for each step.
_ANSWERS_PER_PAUSE, _TOKENS_PER_PAUSE = 24, 4096


@dataclass(slots=True)
class _Track:
    """One source's record with one request."""

    name: str
    guesser: Guesser
    odds: Odds
    guess: Guess | None = None


@dataclass(slots=True)
class _Request:
    tracks: list[_Track]
    # Its length when the tracks last guessed, and when they are next to.
    guessed_at: int = 0
    next_look: int = 0


class _Candidate(NamedTuple):
    """A request's best guess, with the chance of each token to be accepted.

    A chance without a token is that of a guess which the next step will have, if it waits.
    """

    sequence: SequenceState
    source: str
    tokens: list[int]
    chances: list[float]


class Speculator:
    """The scheduler's `Drafter`.

    Every guess is scored against the tokens that follow, whether a step verified it or not. So a
    source that fails is not tried again until it would have been right.
    """

    def __init__(self, sources: Sequence[Source], longest_draft: int, costs: StepCosts) -> None:
        self._sources = sources
        self._longest_draft = longest_draft
        self._costs = costs
        self._requests: dict[SequenceState, _Request] = {}

    def forget(self, sequence: SequenceState) -> None:
        self._requests.pop(sequence, None)

    def propose(self, decodes: list[SequenceState], rows: int) -> Proposal:
        if rows <= 0:
            return Proposal({})
        answers, requests, candidates = len(decodes), self._requests, []
        for sequence in decodes:
            request, length = requests.get(sequence) or self._open(sequence), len(sequence.tokens)
            if length >= request.next_look:
                pause = answers // _ANSWERS_PER_PAUSE + length // _TOKENS_PER_PAUSE
                request.next_look = length + pause
                if candidate := self._look(sequence, request):
                    candidates.append(candidate)
        if not candidates:
            return Proposal({})

        plain_cost = self._costs.without_drafts(answers, sum(s.computed for s in decodes))
        cost = plain_cost + self._costs.waiting(answers)
        chosen, rate = self._worth_their_rows(candidates, rows, answers, cost)
        awaited = rate > answers / plain_cost
        drafts = {}
        for sequence, source, tokens, chances in chosen:
            if tokens and (awaited or sum(chances) >= _GAIN_TO_MISS_A_STEP):
                drafts[sequence] = Draft(source, tokens)
                requests[sequence].next_look = 0
        return Proposal(drafts, awaited)

    def _open(self, sequence: SequenceState) -> _Request:
        request = self._requests[sequence] = _Request([])
        for source in () if sequence.canary else self._sources:
            if guesser := source.guesser(sequence):
                request.tracks.append(_Track(source.name, guesser, Odds(source.prior)))
        return request

    def _look(self, sequence: SequenceState, request: _Request) -> _Candidate | None:
        """Scores each source's last guess, and asks it for another."""
        tokens, unread, best, best_gain = sequence.tokens, sequence.unread, None, 0.0
        for track in request.tracks:
            if track.guess:
                _score(track.odds, track.guess, tokens[request.guessed_at :])
            # One token more than a draft, for the one that is sampled before it or after it.
            guess = track.guesser(self._longest_draft + 1) if best_gain < _AMPLE_GAIN else None
            track.guess = guess
            if not guess:
                continue
            count = min(len(guess.tokens), unread + self._longest_draft)
            chances = track.odds.chances(guess.run, count, _LEAST_CHANCE)
            # The guess at a token that is still on the device needs no row.
            if not (guess.renewed and count <= unread):
                del chances[:unread]
            if chances:
                draft = list(guess.tokens[unread : unread + len(chances)])
                for stop in sequence.stop_token_ids.intersection(draft):
                    if stop in draft:
                        del chances[draft.index(stop) :], draft[draft.index(stop) :]
                if (gain := sum(chances)) > best_gain:
                    best, best_gain = _Candidate(sequence, track.name, draft, chances), gain
        request.guessed_at = len(tokens)
        return best

    def _worth_their_rows(
        self, candidates: list[_Candidate], rows: int, tokens: float, cost: float
    ) -> tuple[list[_Candidate], float]:
        """Takes the best tokens first, while each raises a step's expected `tokens` per `cost`.

        Returns what is left of the candidates, and that rate.
        """
        offers = []
        for index, candidate in enumerate(candidates):
            row_cost = self._costs.draft_row(candidate.sequence)
            offers += [(chance / row_cost, chance, row_cost, index) for chance in candidate.chances]
        taken = []
        for rate, chance, row_cost, index in sorted(offers, reverse=True)[:rows]:
            if rate * cost < tokens:
                break
            tokens, cost = tokens + chance, cost + row_cost
            taken.append(index)
        chosen = []
        for index, count in Counter(taken).items():
            sequence, source, draft, chances = candidates[index]
            chosen.append(_Candidate(sequence, source, draft[:count], chances[:count]))
        return chosen, tokens / cost


def _score(odds: Odds, guess: Guess, actual: Sequence[int]) -> None:
    right = 0
    for guessed, token in zip(guess.tokens, actual, strict=False):
        if guessed != token:
            odds.record(guess.run, right, wrong=True)
            return
        right += 1
    odds.record(guess.run, right, wrong=False)
