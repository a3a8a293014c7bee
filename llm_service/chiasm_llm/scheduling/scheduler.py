"""Continuous batching with chunked prefill, prefix caching and preemption."""

from array import array
from collections.abc import Sequence
from itertools import chain

from chiasm.core.errors import Code
from chiasm.core.generation import Logprobs, Token
from chiasm_llm.messages import DropFetches, Load, Notice, Refused, Started, Submit, Verified
from chiasm_llm.scheduling.admission import Admission
from chiasm_llm.scheduling.blocks import BlockPool
from chiasm_llm.scheduling.budget import Budget
from chiasm_llm.scheduling.cache import CacheManager
from chiasm_llm.scheduling.fairness import victim_for
from chiasm_llm.scheduling.pages import PagePool
from chiasm_llm.scheduling.sequence import FIRST, SequenceState
from chiasm_llm.scheduling.step import Chunk, Draft, Features, Step
from chiasm_llm.scheduling.verifier import Drafter, Proposal, verify


class Scheduler:
    """Decides what each step computes.

    Call `admit` and `plan`, launch the step, and hand its tokens to `complete`. One more step may
    be planned before that. A request gets its blocks and its slot only when a step has room for its
    first chunk.

    How long a request with a draft will be is unknown until its step is complete. So the next step
    either waits for that, or goes on without the request.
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
        log_blocks: int = 0,
        drafter: Drafter | None = None,
    ) -> None:
        """A request's recurrent state takes `state_blocks` blocks, besides those for its KV.

        While it has drafts, it takes `log_blocks` more.
        """
        self._budget = budget
        self._pages = pages
        self._block_tokens = block_tokens
        self._rope_switch = rope_switch
        self._has_state = state_blocks > 0
        self._drafter = drafter
        self._cache = CacheManager(
            blocks, block_tokens, state_blocks, log_blocks, prefix_caching=prefix_caching
        )
        self._admission = Admission(budget, self._cache, pages)
        self._sequences: dict[int, SequenceState] = {}
        # In the order in which they started.
        self._running: dict[int, SequenceState] = {}
        # They return to the queues once the host has read the last token that they sampled.
        self._preempted: list[SequenceState] = []
        # The request that the last plan could not start, for lack of a slot or of blocks.
        self._blocked: SequenceState | None = None
        self._newest_step: Step | None = None
        self._notices: list[Notice] = []
        self._has_news = False
        self._preemptions = 0

    def add(self, submit: Submit) -> None:
        assert self._cache.blocks_for(submit.limit) <= self._cache.pool.total
        sequence = SequenceState(
            submit, self._block_tokens, has_state=self._has_state, invariant=self._budget.invariant
        )
        self._sequences[sequence.id] = sequence
        self._enqueue(sequence)

    def abort(self, request: int) -> None:
        if sequence := self._sequences.get(request):
            self._end(sequence)

    def predict(self, request: int, prediction: bytes) -> None:
        if sequence := self._sequences.get(request):
            sequence.prediction = prediction

    def arrived(self, ticket: int, float32: bytes | None) -> None:
        self._pages.arrived(ticket, float32)

    def set_encoders(self, count: int) -> None:
        self._admission.encoders = count

    def has_news(self) -> bool:
        """Whether the last plan has moved a request or used up rows, so that `admit` has work."""
        return self._has_news

    def take_notices(self) -> list[Notice]:
        notices, self._notices = self._notices, []
        return notices

    def load(self) -> Load:
        running, pool = len(self._running), self._cache.pool
        waiting = len(self._sequences) - running
        return Load(running, waiting, pool.used, pool.total, self._preemptions)

    def admit(self) -> None:
        """Moves waiting requests on, and asks for the feature rows that the next steps need."""
        self._has_news = False
        for sequence in [sequence for sequence in self._preempted if not sequence.unread]:
            self._preempted.remove(sequence)
            self._enqueue(sequence)
        self._admission.prefetch()
        self._notices += self._pages.grant(self._admission.lookahead_steps * self._budget.tokens)

    def plan(self) -> Step | None:
        """A token and any draft for each answer, then prompt chunks as far as the budget goes."""
        if self._newest_step and self._newest_step.awaited:
            return None
        entitled = self._make_way()
        decodes, prefilling = self._plan_decodes()
        drafts, awaited = self._plan_drafts(decodes, len(prefilling))
        rows = len(decodes) + sum(len(draft.tokens) for draft in drafts.values())
        prefills = self._plan_prefills(rows, prefilling, entitled)
        if prefills is None:
            return None
        if not (decodes or prefills):
            self._end_deadlock()
            return None

        work = [*((sequence, 1) for sequence in decodes), *prefills.items()]
        self._admission.prefill_queue.charge(work, next(iter(prefills), None))
        step, row = Step(self._cache.take_copies(), awaited=awaited), 0
        # The LoRA kernels are fastest where one adapter's rows are neighbours.
        work.sort(key=lambda item: (not self._decodes(*item), item[0].adapter))
        for sequence, count in work:
            row += self._add_chunk(step, sequence, count, drafts.get(sequence), row).count
        for sequence in prefills:
            if sequence.unread:
                self._admission.prefill_queue.served(sequence)
        self._cache.plan_states(step.chunks, self._budget.snapshots)
        self._newest_step = step
        return step

    def complete(
        self, step: Step, tokens: Sequence[int], logprobs: dict[int, Logprobs]
    ) -> list[tuple[int, Token | None]]:
        """Takes a token for each row of logits, negative if those were not finite."""
        outputs: list[tuple[int, Token | None]] = []
        row = 0
        for chunk in step.chunks:
            sequence, rejected, mispredicted = chunk.sequence, 0, 0
            sequence.unread -= chunk.samples
            if draft := chunk.draft:
                accepted = verify(draft, tokens, row, logprobs)
                outputs += self._accept(chunk, draft, accepted)
                row, rejected = row + len(accepted), len(draft.tokens) - len(accepted)
                mispredicted = rejected * draft.is_prediction
            token, scores = tokens[row], logprobs.get(row)
            row += 1 + rejected
            if token >= 0 and chunk.blocks is sequence.blocks:
                self._cache.publish(chunk, chunk.start + chunk.count - rejected)
                self._admission.published(sequence)
            else:
                self._cache.discard(chunk)
            if sequence.ended:
                continue
            if token < 0:
                outputs.append((sequence.id, None))
                self._end(sequence)
            elif chunk.samples:
                reason = sequence.append(token)
                output = Token(token, reason, scores, rejected_prediction_tokens=mispredicted)
                outputs.append((sequence.id, output))
                if reason:
                    self._end(sequence)
        self._pages.release(step.spent_pages)
        if step is self._newest_step:
            self._newest_step = None
        return outputs

    def _accept(self, chunk: Chunk, draft: Draft, tokens: list[Token]) -> list[tuple[int, Token]]:
        """Adds the right part of a draft to the answer. Later tokens overwrite the rest's KV."""
        sequence = chunk.sequence
        sequence.verifying = False
        if sequence.ended:
            return []
        for token in tokens:
            finish_reason = sequence.append(token.id)
            assert finish_reason is None
        if chunk.blocks is sequence.blocks:
            sequence.computed, sequence.logged = sequence.computed + len(tokens), len(tokens)
        self._notices.append(Verified(sequence.id, draft.source, len(draft.tokens), len(tokens)))
        return [(sequence.id, token) for token in tokens]

    def _plan_decodes(self) -> tuple[list[SequenceState], set[SequenceState]]:
        """The running requests that need one token, and those that are still in prefill."""
        decodes, prefilling = [], set()
        for sequence in list(self._running.values()):
            known = sequence.known
            if not sequence.blocks or known >= sequence.limit or sequence.verifying:
                continue  # preempted just now, or its last token or its verdict is on its way
            if self._rope_offset(known) != sequence.rope_offset:
                self._preempt(sequence)  # its keys were rotated by angles that no longer hold
            elif not sequence.decoding:
                prefilling.add(sequence)
            elif self._grow(sequence):
                decodes.append(sequence)
        return decodes, prefilling

    def _plan_drafts(self, decodes: list[SequenceState], prefilling: int) -> Proposal:
        """The drafter's proposal, cut to what each request has room for."""
        if self._drafter is None or not decodes:
            return Proposal({})
        budget, running = self._budget, len(self._running)
        # Each chunk of a prompt needs a row of logits too.
        prompts = prefilling + min(len(self._sequences), budget.requests) - running
        rows = budget.decode_rows - len(decodes) - min(budget.prefills, prompts)
        proposed, awaited = self._drafter.propose(decodes, rows)
        drafts = {}
        for sequence, draft in proposed.items():
            last = sequence.limit - 1
            if self._rope_switch and not sequence.rope_offset:
                last = min(last, self._rope_switch)
            wanted = min(len(draft.tokens), last - sequence.known)
            # A free block stays for each answer, so that a draft does not cause a preemption.
            if count := wanted and self._cache.room_for_draft(sequence, wanted, running):
                drafts[sequence] = Draft(draft.source, draft.tokens[:count])
        return Proposal(drafts, awaited and bool(drafts or not proposed))

    def _plan_prefills(
        self, decodes: int, prefilling: set[SequenceState], entitled: SequenceState | None
    ) -> dict[SequenceState, int] | None:
        """The size of each prompt's chunk, in a step that has `decodes` tokens so far.

        None if the whole step had better wait for more feature rows.
        """
        budget = self._budget
        most = budget.tokens_while_decoding if decodes else budget.tokens
        if decodes and len(prefilling) + len(self._sequences) - len(self._running) == 1:
            most -= budget.single_prompt_cut
        chunks: dict[SequenceState, int] = {}
        used, long_chunks, rows_streaming = decodes, 0, False
        rows, least = budget.decode_rows - decodes, self._block_tokens if budget.invariant else 1
        # Blocks that a preemption has freed are not for new requests, or they would cause another.
        may_start = not self._preempted
        for sequence in chain([entitled] if entitled else [], self._admission.prefill_queue):
            if used + least > most or long_chunks == budget.prefills:
                break
            if not rows and len(self._running) < budget.requests:
                break  # in a full batch, the loop goes on to find who is blocked
            if sequence in prefilling:
                prefilling.remove(sequence)
            elif sequence.blocks:
                continue  # the entitled one, met again
            elif may_start or sequence is entitled:
                if not self._can_use_step(sequence, used, most) or not self._start(sequence):
                    may_start &= self._blocked is None
                    continue
            elif not prefilling:
                break
            else:
                continue
            count, more_coming = self._chunk_size(sequence, used, most)
            rows_streaming |= more_coming and self._in_newest_step(sequence)
            if count := rows and self._cut(sequence, count, rows):
                chunks[sequence], decoding = count, self._decodes(sequence, count)
                used, long_chunks = used + count, long_chunks + (not decoding)
                rows -= count if decoding else 1
        # A step launched early would leave out the rows that arrive during the one before it.
        if rows_streaming and decodes and used < most - budget.token_multiple:
            return None
        return chunks

    def _chunk_size(self, sequence: SequenceState, used: int, most: int) -> tuple[int, bool]:
        """The tokens that join a step of `used`, and whether they stop at rows on their way."""
        budget = self._budget
        count, more_coming = sequence.computable(most - used)
        if not more_coming:
            return count, False
        alone_too_soon = not used and (self._newest_step or count < budget.min_partial_tokens)
        if budget.wait_for_rows or alone_too_soon:
            return 0, True
        return max(0, count - (used + count) % budget.token_multiple), True

    def _cut(self, sequence: SequenceState, count: int, decode_rows: int) -> int:
        """The longest chunk, up to `count`, that ends where a chunk may."""
        start, prompt = sequence.computed, sequence.prompt_tokens
        if not self._budget.invariant:
            return count
        if start >= prompt:
            return min(count, decode_rows)
        return (prompt if start + count >= prompt else sequence.cut_before(start + count)) - start

    def _decodes(self, sequence: SequenceState, count: int) -> bool:
        """Whether its next chunk, of so many tokens, takes the decode kernels."""
        return sequence.computed >= sequence.prompt_tokens if self._budget.invariant else count == 1

    def _end_deadlock(self) -> None:
        is_settled = not (self._newest_step or self._preempted or self._has_news)
        if is_settled and (sequence := self._pages.deadlocked()):
            message = (
                "With --batch-invariant, the feature buffer must hold all pictures that share a "
                f"block of {self._block_tokens} tokens, and it is full. Raise --feature-buffer-mib."
            )
            self._notices.append(Refused(sequence.id, message, Code.OVERLOADED))
            self._end(sequence)

    def _can_use_step(self, sequence: SequenceState, used: int, most: int) -> bool:
        """A request starts before its first rows have come only for a long text ahead of them."""
        budget = self._budget
        if sequence.slices and not (first := sequence.slices[0]).arrived:
            text = first.position - sequence.computed
            if budget.wait_for_rows or text < budget.min_partial_tokens:
                return False
        return self._chunk_size(sequence, used, most)[0] > 0

    def _in_newest_step(self, sequence: SequenceState) -> bool:
        step = self._newest_step
        return step is not None and any(c.sequence is sequence for c in reversed(step.chunks))

    def _start(self, sequence: SequenceState) -> bool:
        """Gives a request its slot and blocks. If they are lacking, later requests must wait."""
        if len(self._running) < self._budget.requests:
            hit = self._cache.find(sequence)
            if sequence.has_rows(hit.length, sequence.computed):
                self._release(sequence)  # the rows that it expected in the cache have been evicted
                self._enqueue(sequence)
                return False
            if self._admission.defer(sequence, hit):
                return False
            if self._cache.reserve(sequence, hit):
                self._running[sequence.id] = sequence
                self._admission.started(sequence)
                self._has_news = True
                self._notices.append(Started(sequence.id, hit.length))
                return True
        # Nobody waits behind a request that is itself waiting for an encoder.
        if not sequence.awaits_rows():
            self._blocked = sequence
        return False

    def _make_way(self) -> SequenceState | None:
        """Preempts tenants that have more than their share, for the request that could not start.

        Returns that request if it did, since the room is meant for it.
        """
        sequence, self._blocked = self._blocked, None
        if sequence is None or sequence.ended or sequence.canary:
            return None
        cache, running, slots = self._cache, self._running.values(), self._budget.requests
        size, entitled = cache.blocks_for(len(sequence.tokens)), None
        while victim := victim_for(sequence, size, running, slots, cache.pool.total):
            shared = cache.find(sequence).blocks
            if len(running) < slots and not cache.pool.shortfall(shared, size - len(shared)):
                break
            self._preempt(victim)
            self._preemptions += 1
            entitled = sequence
        return entitled

    def _grow(self, sequence: SequenceState) -> bool:
        """Preempts the requests that started last, down to this one, until its token has a slot."""
        while not self._cache.grow(sequence):
            victim = next(reversed(self._running.values()))
            self._preempt(victim)
            self._preemptions += 1
            if victim is sequence:
                return False
        return True

    def _preempt(self, sequence: SequenceState) -> None:
        self._release(sequence)
        if len(sequence.tokens) + sequence.unread > sequence.prompt_tokens:
            sequence.priority = FIRST  # its client is in the middle of an answer
        self._preempted.append(sequence)

    def _enqueue(self, sequence: SequenceState) -> None:
        sequence.rope_offset = self._rope_offset(len(sequence.tokens))
        sequence.prefixes.set_long_rope(sequence.rope_offset > 0)
        self._admission.add(sequence)

    def _rope_offset(self, length: int) -> int:
        return self._rope_switch if self._rope_switch and length > self._rope_switch else 0

    def _add_chunk(
        self, step: Step, sequence: SequenceState, count: int, draft: Draft | None, row: int
    ) -> Chunk:
        start, stop = sequence.computed, sequence.computed + count
        decoding = self._decodes(sequence, count)
        tokens = sequence.tokens[start:stop] or array("i", [-1 - sequence.unread_row])
        while sequence.slices and (part := sequence.slices[0]).position < stop:
            assert part.page is not None
            first, end = max(start, part.position), part.position + part.rows
            rows, offset = min(stop, end) - first, first - part.position
            step.features.append(
                Features(row + first - start, rows, part.page, offset, part.float32)
            )
            if end > stop:
                break
            step.spent_pages.append(self._pages.consume(sequence))
            self._has_news = True
        samples = sequence.decoding = stop == sequence.known
        sequence.computed = stop
        if samples:
            sequence.unread, sequence.unread_row = sequence.unread + 1, step.logit_rows
        rope_offset = sequence.rope_offset + sequence.mrope_delta
        chunk = Chunk(
            sequence, start, count, rope_offset, sequence.blocks, tokens, samples, decoding
        )
        if start < sequence.prompt_tokens:
            chunk.positions = sequence.positions(start, stop)
            if sequence.unscored:
                scored = chunk.scored = sequence.unscored[: max(0, stop - sequence.unscored.start)]
                step.scored_rows += range(row + scored.start - start, row + scored.stop - start)
                sequence.unscored = sequence.unscored[len(scored) :]
        if draft:
            sequence.verifying, chunk.draft = True, draft
            chunk.tokens.extend(draft.tokens)
            chunk.count = len(chunk.tokens)
        step.logit_rows += 1 + chunk.count - count
        step.chunks.append(chunk)
        return chunk

    def _end(self, sequence: SequenceState) -> None:
        sequence.ended = True
        del self._sequences[sequence.id]
        if self._drafter:
            self._drafter.forget(sequence)
        if sequence in self._preempted:
            self._preempted.remove(sequence)
        self._release(sequence)

    def _release(self, sequence: SequenceState) -> None:
        """The one place where a request gives up its place in a queue, its blocks and its pages."""
        self._running.pop(sequence.id, None)
        self._admission.remove(sequence)
        self._cache.release(sequence)
        sequence.decoding, self._has_news = False, True
        if pages := self._pages.forget(sequence):
            self._notices.append(DropFetches(sequence.id))
            if self._newest_step is None:
                self._pages.release(pages)
            else:
                self._newest_step.spent_pages += pages
