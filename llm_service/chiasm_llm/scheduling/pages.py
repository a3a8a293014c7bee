"""Shares out the pages of the feature arena."""

import itertools
from collections import deque
from collections.abc import Iterable

from chiasm_llm.messages import Fetch
from chiasm_llm.scheduling.sequence import FeatureSlice, SequenceState


class PagePool:
    """The arena's pages, granted in the order of asking. One grant is one call to an encoder.

    No request holds more than half of them, so a huge picture leaves room for small ones.

    It cannot deadlock. A waiting request keeps its pages until it gets cache blocks, so waiting
    requests together must leave a quarter alone. A running request has blocks for its whole prompt,
    so it uses up whatever pages it gets, and that quarter always comes free for it.

    That is not so for a prompt that may be cut only at some lengths: it keeps the pages since the
    last cut until it has those up to the next. Such a request gets any page that is free.
    """

    def __init__(self, total: int, page_rows: int) -> None:
        assert total >= 2
        self.total = total
        self._page_rows = page_rows
        self._half, self._quarter = total // 2, max(1, total // 4)
        self._free = list(range(total))
        # Per request, the runs of consecutive rows of one image that have no pages yet.
        self._wanted: dict[SequenceState, deque[list[FeatureSlice]]] = {}
        # Per request, the pages whose rows no step has taken yet.
        self._held: dict[SequenceState, int] = {}
        self._awaited: dict[int, FeatureSlice] = {}
        self._tickets = itertools.count()

    @property
    def free(self) -> int:
        return len(self._free)

    def want(self, sequence: SequenceState) -> None:
        """Queues the rows that the prefix cache does not cover."""
        runs: deque[list[FeatureSlice]] = deque()
        following = None
        for span in sequence.spans:
            done = max(0, sequence.computed - span.position)
            while done < span.length:
                row = span.row_start + done
                rows = min(span.length - done, self._page_rows - row % self._page_rows)
                if following != (span.image, row):
                    runs.append([])
                runs[-1].append(FeatureSlice(span.image, row, span.position + done, rows))
                sequence.slices.append(runs[-1][-1])
                following, done = (span.image, row + rows), done + rows
        self._wanted[sequence], self._held[sequence] = runs, 0

    def grant(self, lookahead_tokens: int) -> list[Fetch]:
        """A request's later pictures wait until its prefill is within `lookahead_tokens`."""
        fetches: list[Fetch] = []
        if not self._wanted:
            return fetches
        held_by_waiting = sum(pages for holder, pages in self._held.items() if not holder.blocks)
        for sequence in sorted(self._wanted, key=lambda sequence: not sequence.blocks):
            runs, running = self._wanted[sequence], bool(sequence.blocks)
            while runs:
                distance = runs[0][0].position - sequence.computed
                if self._held[sequence] and distance >= lookahead_tokens:
                    break
                # Each call makes the encoder decode the picture again, so none is tiny.
                least = min(len(runs[0]), self._quarter if running else self._half)
                own_room = self._half - self._held[sequence]
                if self._is_stalled(sequence):
                    least, own_room = 1, max(1, own_room)
                if own_room < least:
                    break
                room = self.free
                if not running:
                    room = min(room, self.total - self._quarter - held_by_waiting)
                if room < least:
                    return fetches
                fetches.append(self._grant_run(sequence, min(room, own_room)))
                held_by_waiting += 0 if running else len(fetches[-1].slices)
            if not runs:
                del self._wanted[sequence]
        return fetches

    def deadlocked(self) -> SequenceState | None:
        """A request that must end for others to go on. Ask only if no step runs, or can."""
        if self._free or self._awaited:
            return None
        return max(filter(self._is_stalled, self._wanted), key=self._held.__getitem__, default=None)

    def _is_stalled(self, sequence: SequenceState) -> bool:
        """Whether a running request needs more pages to reach its next cut."""
        distance = self._wanted[sequence][0][0].position - sequence.computed
        return bool(sequence.blocks) and sequence.cut_multiple > max(1, distance)

    def arrived(self, ticket: int, float32: bytes | None) -> None:
        if part := self._awaited.pop(ticket, None):
            part.arrived, part.float32 = True, float32

    def consume(self, sequence: SequenceState) -> int:
        """A step has taken the request's first slice. Returns its page, for later `release`."""
        page = sequence.slices.popleft().page
        assert page is not None
        self._held[sequence] -= 1
        if not sequence.slices:
            del self._held[sequence]
        return page

    def forget(self, sequence: SequenceState) -> list[int]:
        """Withdraws the request's claims, and returns its pages for the caller to release."""
        self._wanted.pop(sequence, None)
        self._held.pop(sequence, None)
        slices, sequence.slices = sequence.slices, deque()
        for part in slices:
            if part.ticket is not None:
                self._awaited.pop(part.ticket, None)
        return [part.page for part in slices if part.page is not None]

    def release(self, pages: Iterable[int]) -> None:
        self._free += pages

    def _grant_run(self, sequence: SequenceState, most: int) -> Fetch:
        runs = self._wanted[sequence]
        granted, runs[0] = runs[0][:most], runs[0][most:]
        if not runs[0]:
            runs.popleft()
        slices = []
        for part in granted:
            part.ticket, part.page = next(self._tickets), self._free.pop()
            self._awaited[part.ticket] = part
            slices.append((part.ticket, part.page, part.rows))
        self._held[sequence] += len(granted)
        return Fetch(sequence.id, granted[0].image, granted[0].row_start, slices)
