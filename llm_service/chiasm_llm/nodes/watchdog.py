"""Tells from the ranks' heartbeats which of them is stuck."""

from chiasm_llm.messages import Beat

# While loading, a native call may hold the GIL, and with it the heartbeat, for a long time.
_LOADING_TIMEOUT_S = 300.0


class Watchdog:
    """Tracks each rank's heartbeat and progress.

    One frozen rank blocks the rest in a collective, where their heartbeats go on.
    """

    def __init__(self, ranks: int, stall_timeout_s: float, now: float) -> None:
        self.loading = True
        self._timeout_s = stall_timeout_s
        self._beats = [Beat(0, False)] * ranks
        self._heard = [now] * ranks
        self._progressed = now

    def record(self, rank: int, beat: Beat, now: float) -> None:
        if beat.progress != self._beats[rank].progress or not self._beats[0].busy:
            self._progressed = now
        self._beats[rank], self._heard[rank] = beat, now

    def verdict(self, now: float) -> str | None:
        """Names the silent rank, else the one furthest behind."""
        ranks = range(len(self._beats))
        quietest = min(ranks, key=self._heard.__getitem__)
        silence_s = now - self._heard[quietest]
        if self.loading:
            stuck = silence_s > max(self._timeout_s, _LOADING_TIMEOUT_S)
        else:
            stuck = max(silence_s, now - self._progressed) > self._timeout_s
        if not stuck:
            return None
        if silence_s > self._timeout_s / 2:
            return f"Rank {quietest} has been silent for {silence_s:.0f} s (--stall-timeout)."
        slowest = min(ranks, key=lambda rank: self._beats[rank].progress)
        return f"Rank {slowest} has made no progress for {self._timeout_s:g} s (--stall-timeout)."
