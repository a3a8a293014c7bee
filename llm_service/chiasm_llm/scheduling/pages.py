"""Shares out the pages of the feature arena."""

import itertools
from collections import OrderedDict, deque
from collections.abc import Iterable

from chiasm_llm.messages import Fetch
from chiasm_llm.scheduling.sequence import FeatureSlice, SequenceState


class PagePool:
    """Grants pages strictly in the order of admission, a window at a time.

    That cannot deadlock: an admitted request already has blocks for its whole prompt, so whoever
    holds a page can use it up once its rows arrive.
    """

    def __init__(self, total: int, page_rows: int) -> None:
        self.total = total
        self._page_rows = page_rows
        self._free = list(range(total))
        # Per request, the runs of consecutive rows of one image that have no pages yet.
        self._wanted: OrderedDict[int, deque[list[FeatureSlice]]] = OrderedDict()
        self._awaited: dict[int, FeatureSlice] = {}
        self._tickets = itertools.count()

    @property
    def free(self) -> int:
        return len(self._free)

    def want(self, request: SequenceState) -> None:
        """Queues the rows that the prefix cache has not covered."""
        runs: deque[list[FeatureSlice]] = deque()
        following = None
        for span in request.spans:
            done = max(0, request.computed - span.position)
            while done < span.length:
                row = span.row_start + done
                rows = min(span.length - done, self._page_rows - row % self._page_rows)
                if following != (span.image, row):
                    runs.append([])
                runs[-1].append(FeatureSlice(span.image, row, span.position + done, rows))
                request.pieces.append(runs[-1][-1])
                following, done = (span.image, row + rows), done + rows
        if runs:
            self._wanted[request.id] = runs

    def grant(self) -> list[Fetch]:
        fetches = []
        while self._wanted:
            request, runs = next(iter(self._wanted.items()))
            # Each window makes the encoder decode the image again, so none is tiny.
            if self.free < min(len(runs[0]), max(1, self.total // 2)):
                break
            window, runs[0] = runs[0][: self.free], runs[0][self.free :]
            grants = []
            for piece in window:
                piece.ticket, piece.page = next(self._tickets), self._free.pop()
                self._awaited[piece.ticket] = piece
                grants.append((piece.ticket, piece.page, piece.rows))
            fetches.append(Fetch(request, window[0].image, window[0].row_start, grants))
            if not runs[0]:
                runs.popleft()
            if not runs:
                del self._wanted[request]
        return fetches

    def arrived(self, ticket: int, wide: bytes | None) -> None:
        if piece := self._awaited.pop(ticket, None):
            piece.arrived, piece.wide = True, wide

    def forget(self, request: SequenceState) -> list[int]:
        """Withdraws the request's claims, and returns its pages for the caller to release."""
        self._wanted.pop(request.id, None)
        pieces, request.pieces = request.pieces, deque()
        for piece in pieces:
            if piece.ticket is not None:
                self._awaited.pop(piece.ticket, None)
        return [piece.page for piece in pieces if piece.page is not None]

    def release(self, pages: Iterable[int]) -> None:
        self._free += pages
