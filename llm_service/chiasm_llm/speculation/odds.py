"""Learns how often one source guesses right, for one request."""

# Runs of this many right tokens, and all longer ones, are counted together.
_LONGEST_RUN = 32
# How many observations a prior belief is worth.
_PRIOR_WEIGHT = 2.0
# Before any observation, a run of r tokens goes on with the chance r / (r + this).
_EVEN_RUN = 3


class Odds:
    """The chance that a guessed token is right, given how many before it were.

    Counting by the length of the run tells a long copy from a chance match, and finds the rhythm of
    text that differs at regular intervals, such as a table with new numbers.
    """

    def __init__(self, prior: float) -> None:
        self._right, self._tried = _PRIOR_WEIGHT * prior, _PRIOR_WEIGHT
        self._right_after = [0] * (_LONGEST_RUN + 1)
        self._tried_after = [0] * (_LONGEST_RUN + 1)

    def record(self, run: int, right: int, wrong: bool) -> None:
        """After a run of `run`, so many guessed tokens were right, and then maybe one was wrong."""
        self._right, self._tried = self._right + right, self._tried + right + wrong
        for length in range(run, run + right):
            length = length if length < _LONGEST_RUN else _LONGEST_RUN
            self._right_after[length] += 1
            self._tried_after[length] += 1
        self._tried_after[min(run + right, _LONGEST_RUN)] += wrong

    def chances(self, run: int, count: int, least: float) -> list[float]:
        """For up to `count` next tokens, the chance that all so far are right, while >= `least`."""
        overall, chance, chances = self._right / self._tried, 1.0, []
        for length in range(run, run + count):
            length = length if length < _LONGEST_RUN else _LONGEST_RUN
            prior = length / (length + _EVEN_RUN)
            right = self._right_after[length] + _PRIOR_WEIGHT * (
                prior if prior > overall else overall
            )
            chance *= right / (self._tried_after[length] + _PRIOR_WEIGHT)
            if chance < least:
                break
            chances.append(chance)
        return chances
