from chiasm_llm.messages import Beat
from chiasm_llm.nodes.watchdog import Watchdog


def verdict_after(seconds, beats_at):
    watchdog = Watchdog(ranks=3, stall_timeout_s=10, now=0)
    watchdog.loading = False
    for now in range(seconds + 1):
        for rank, beat in beats_at(now).items():
            watchdog.record(rank, beat, now)
    return watchdog.verdict(seconds)


def test_idle_ranks_and_slow_progress_are_fine():
    assert verdict_after(99, lambda now: {r: Beat(0, False) for r in range(3)}) is None
    assert verdict_after(99, lambda now: {r: Beat(now // 8, r == 0) for r in range(3)}) is None


def test_a_silent_rank_is_named_even_when_idle():
    assert "Rank 1 has been silent" in verdict_after(
        11, lambda _: {r: Beat(0, False) for r in (0, 2)}
    )


def test_of_ranks_that_beat_but_are_stuck_the_furthest_behind_is_named():
    beats = {0: Beat(8, True), 1: Beat(8, False), 2: Beat(7, False)}
    assert verdict_after(10, lambda _: beats) is None
    assert "Rank 2 has made no progress" in verdict_after(11, lambda _: beats)
