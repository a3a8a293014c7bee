"""Continuous batching with chunked prefill, prefix caching and preemption."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence

from chiasm.core.generation import Logprobs, Token
from chiasm_llm.messages import Admitted, DropFetches, Load, Notice, Submit
from chiasm_llm.scheduling.blocks import BlockPool
from chiasm_llm.scheduling.budget import Budget
from chiasm_llm.scheduling.pages import PagePool
from chiasm_llm.scheduling.sequence import SequenceState
from chiasm_llm.scheduling.step import Chunk, Features, Step


class Scheduler:
    """Call `admit` and `plan`, launch the step, and hand its draws to `complete`.

    One more step may be planned before that: steps run in order on the device. So a block can be
    freed while a launched step names it, since its next owner's writes come later.
    """

    def __init__(
        self,
        budget: Budget,
        blocks: BlockPool,
        pages: PagePool,
        block_tokens: int,
        *,
        prefix_caching: bool,
        rope_switch: int | None = None,
        state_blocks: int = 0,
    ) -> None:
        self._budget = budget
        self._blocks = blocks
        self._pages = pages
        self._block_tokens = block_tokens
        self._prefix_caching = prefix_caching
        self._rope_switch = rope_switch
        self._state_blocks = state_blocks
        self._waiting: OrderedDict[int, SequenceState] = OrderedDict()
        # In the order of admission.
        self._running: dict[int, SequenceState] = {}
        self._copies: dict[int, int] = {}
        self._newest_step: Step | None = None
        self._notices: list[Notice] = []
        self._preemptions = 0

    def add(self, submit: Submit) -> None:
        assert submit.limit <= self._blocks.total * self._block_tokens
        self._waiting[submit.request] = SequenceState(submit, self._block_tokens)
        if submit.canary:
            self._waiting.move_to_end(submit.request, last=False)

    def abort(self, request_id: int) -> None:
        if request := self._running.get(request_id) or self._waiting.get(request_id):
            self._end(request)

    def arrived(self, ticket: int, wide: bytes | None) -> None:
        self._pages.arrived(ticket, wide)

    def take_notices(self) -> list[Notice]:
        notices, self._notices = self._notices, []
        return notices

    def load(self) -> Load:
        counts = len(self._running), len(self._waiting), self._blocks.used, self._blocks.total
        return Load(*counts, self._preemptions)

    def admit(self) -> None:
        """Gives blocks to the head of the queue, and only then asks for the rows that it lacks."""
        while self._waiting and len(self._running) < self._budget.requests:
            request = next(iter(self._waiting.values()))
            if request.unread or not self._reserve(request):
                break
            self._running[request.id] = self._waiting.pop(request.id)
            self._notices.append(Admitted(request.id, request.computed))
            self._pages.want(request)
        self._notices += self._pages.grant()

    def plan(self) -> Step | None:
        work: list[tuple[SequenceState, int]] = []
        prefilling = []
        for request in list(self._running.values()):
            known = request.known
            if not request.blocks or known >= request.limit:
                continue  # preempted just now, or its last token is on its way
            if self._rope_offset(known) != request.rope_offset:
                self._requeue(request)  # its keys were rotated by angles that no longer hold
            elif request.pieces or known - request.computed > 1:
                prefilling.append(request)
            elif known <= len(request.blocks) * self._block_tokens or self._grow(request):
                work.append((request, 1))

        budget, decodes = self._budget, len(work)
        used, most = decodes, budget.tokens_while_decoding if work else budget.tokens
        if work and len(prefilling) == 1 and not self._waiting:
            most -= budget.slack
        growing = False
        for request in prefilling:
            if used >= most or len(work) - decodes == budget.prefills:
                break
            count, more_coming = request.computable(most - used)
            growing |= more_coming and self._in_newest_step(request)
            if count := self._worth_starting(count, used) if more_coming else count:
                work.append((request, count))
                used += count
        # A step launched early would leave out the rows that arrive during the one before it.
        if not work or (growing and decodes and used < most - budget.stride):
            return None

        step, self._copies, row = Step(self._copies), {}, 0
        for request, count in sorted(work, key=lambda item: item[1] > 1):
            self._add_chunk(step, request, count, row)
            row += count
        self._newest_step = step
        return step

    def complete(
        self, step: Step, draws: Sequence[int], logprobs: dict[int, Logprobs]
    ) -> list[tuple[int, Token | None]]:
        """Takes one draw per chunk, negative if its logits were not finite."""
        outputs: list[tuple[int, Token | None]] = []
        for index, (chunk, draw) in enumerate(zip(step.chunks, draws, strict=True)):
            request = chunk.request
            request.unread -= chunk.draws
            if request.ended:
                continue
            if draw < 0:
                outputs.append((request.id, None))
                self._end(request)
                continue
            if chunk.blocks is request.blocks:
                self._publish(chunk)
            if chunk.draws:
                finish_reason = request.append(draw)
                outputs.append((request.id, Token(draw, finish_reason, logprobs.get(index))))
                if finish_reason:
                    self._end(request)
        self._pages.release(step.spent_pages)
        if step is self._newest_step:
            self._newest_step = None
        return outputs

    def _worth_starting(self, count: int, used: int) -> int:
        """How many of `count` tokens join a step of `used`, when later rows could go with them."""
        budget = self._budget
        alone_too_soon = not used and (self._newest_step or count < budget.least_tokens)
        if budget.patient or alone_too_soon:
            return 0
        return max(0, count - (used + count) % budget.stride)

    def _in_newest_step(self, request: SequenceState) -> bool:
        step = self._newest_step
        return step is not None and any(chunk.request is request for chunk in reversed(step.chunks))

    def _reserve(self, request: SequenceState) -> bool:
        """Holds the cached prefix, and new blocks for all the other known tokens."""
        size, shared = self._block_tokens, []
        cached, partial = 0, None
        request.rope_offset = self._rope_offset(len(request.tokens))
        request.prefixes.rename(b"long" if request.rope_offset else b"")
        if self._caches(request):
            # The last token is always computed, for its logits.
            for length in request.prefixes.lengths(0, len(request.tokens) - 1):
                block = self._blocks.find(request.prefixes.name(length))
                if block is None:
                    if length % size == 0:
                        break
                elif length % size:
                    cached, partial = length, block
                else:
                    cached, partial = length, None
                    shared.append(block)
        blocks = self._blocks.acquire(shared, -(-len(request.tokens) // size) - len(shared))
        if blocks is None:
            return False
        if partial is not None:
            # The source needs no pin: nothing writes to the cache before the next step's copies.
            self._copies[blocks[len(shared)]] = partial
        request.blocks, request.computed = array("i", blocks), cached
        request.published = len(shared) * size
        return True

    def _grow(self, request: SequenceState) -> bool:
        """Adds a block, preempting the latest arrivals for it, down to the request itself."""
        while (block := self._blocks.acquire((), 1)) is None:
            victim = next(reversed(self._running.values()))
            self._requeue(victim)
            self._preemptions += 1
            if victim is request:
                return False
        request.blocks.extend(block)
        return True

    def _requeue(self, request: SequenceState) -> None:
        self._release(request)
        self._waiting[request.id] = request
        self._waiting.move_to_end(request.id, last=False)

    def _rope_offset(self, length: int) -> int:
        return self._rope_switch if self._rope_switch and length > self._rope_switch else 0

    def _add_chunk(self, step: Step, request: SequenceState, count: int, row: int) -> None:
        start, stop = request.computed, request.computed + count
        tokens = request.tokens[start:stop] or array("i", [-1 - request.unread_row])
        pieces = request.pieces
        while pieces and (piece := pieces[0]).position < stop:
            assert piece.page is not None
            first, end = max(start, piece.position), piece.position + piece.rows
            rows, offset = min(stop, end) - first, first - piece.position
            step.features.append(
                Features(row + first - start, rows, piece.page, offset, piece.wide)
            )
            if end > stop:
                break
            step.spent_pages.append(piece.page)
            pieces.popleft()
        draws = stop == request.known
        request.computed = stop
        if draws:
            request.unread, request.unread_row = request.unread + 1, len(step.chunks)
        step.chunks.append(
            Chunk(request, start, count, request.rope_offset, request.blocks, tokens, draws)
        )

    def _publish(self, chunk: Chunk) -> None:
        """Finite logits at a chunk's end vouch for every key and value that they attended to."""
        request, stop = chunk.request, chunk.start + chunk.count
        if self._caches(request):
            for length in request.prefixes.lengths(request.published, stop):
                block = request.blocks[(length - 1) // self._block_tokens]
                self._blocks.publish(request.prefixes.name(length), block)
            request.published = stop

    def _caches(self, request: SequenceState) -> bool:
        return self._prefix_caching and not request.canary

    def _end(self, request: SequenceState) -> None:
        request.ended = True
        if self._waiting.pop(request.id, None) is None:
            self._release(request)

    def _release(self, request: SequenceState) -> None:
        """The one place where a request gives up its blocks and pages."""
        del self._running[request.id]
        if self._copies:
            for block in request.blocks:
                self._copies.pop(block, None)
        self._blocks.release(reversed(request.blocks))
        request.blocks, request.computed = array("i"), 0
        if pages := self._pages.forget(request):
            self._notices.append(DropFetches(request.id))
            if self._newest_step is None:
                self._pages.release(pages)
            else:
                self._newest_step.spent_pages += pages
