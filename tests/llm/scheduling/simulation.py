"""A front and a device for the scheduler, in which any misplaced value changes an answer."""

import functools
import zlib
from array import array
from collections import deque

from chiasm.core.generation import Sampling, Span
from chiasm_llm.messages import DropFetches, Fetch, Refused, Started, Submit
from chiasm_llm.scheduling.blocks import BlockPool
from chiasm_llm.scheduling.budget import Budget
from chiasm_llm.scheduling.pages import PagePool
from chiasm_llm.scheduling.scheduler import Scheduler
from chiasm_llm.scheduling.step import Draft
from chiasm_llm.scheduling.verifier import Proposal

BLOCK, PAGE_ROWS = 4, 6
# A token that makes everything after it NaN, for which None stands.
POISON = 99
STOP = 0


def budget(**changes):
    usual = {"requests": 8, "prefills": 4, "tokens": 32, "tokens_while_decoding": 16}
    return Budget(**usual | {"min_shared_tokens": 2 * BLOCK} | changes)


def row_key(picture, row):
    return -1 - 100_000 * picture - row


def first_state(salt, rope_offset):
    return zlib.crc32(salt.encode()) + rope_offset


def fold(state, key, rounding=0):
    """The state after a token, which is also its KV: a digest of it and all before it.

    Under batch invariance, `rounding` is how the decode kernels differ from the prefill kernels.
    """
    if state is None or key == POISON:
        return None
    return zlib.crc32(b"%d %d %d" % (state, key, rounding))


def next_token(kv):
    return -1 if None in kv else sum(kv) % 23


class Job:
    """A request. Its `parts` are tokens, and (picture, rows) pairs."""

    def __init__(self, number, parts, max_tokens, stops, fields):
        self.keys, spans, self.pictures = [], [], []
        for part in parts:
            if isinstance(part, int):
                self.keys.append(part)
            else:
                picture, rows = part
                spans.append(Span(len(self.pictures), 0, len(self.keys), rows))
                self.pictures.append(picture)
                self.keys += [row_key(picture, row) for row in range(rows)]
        self.submit = Submit(
            number,
            array("i", [max(key, 0) for key in self.keys]).tobytes(),
            array("q", self.keys).tobytes(),
            len(self.keys),
            len(self.keys) + max_tokens,
            spans,
            Sampling(prompt_logprobs=fields.pop("prompt_logprobs", None)),
            frozenset([STOP] * stops),
            **fields,
        )
        # The keys at the rows that were scored.
        self.scored = []
        self.answer, self.ended, self.aborted = [], False, False
        self.accepted = self.rejected = 0
        # Its first start's cached tokens, the step of that start, and its calls to the encoder.
        self.cached, self.started, self.fetches = None, None, 0

    def expected(self, rope_switch, invariant):
        """Its answer when it is computed alone, and without a cache."""
        keys, kv, ends = self.keys.copy(), [], {-1, *self.submit.stop_token_ids}
        while len(keys) < self.submit.limit:
            if not kv or len(keys) - 1 == rope_switch:
                offset = rope_switch if rope_switch and len(keys) > rope_switch else 0
                state, kv = first_state(self.submit.cache_salt, offset), []
                for position, key in enumerate(keys):
                    kv.append(state := fold(state, key, invariant and position >= len(self.keys)))
            keys.append(next_token(kv))
            kv.append(fold(kv[-1], keys[-1], invariant))
            if keys[-1] in ends:
                break
        return keys[len(self.keys) :]


class RandomDrafter:
    """Drafts pieces of the right answers, some spoilt, without regard to any limit but its own."""

    def __init__(self, world, rng):
        self.world, self.rng = world, rng

    def propose(self, decodes, rows):
        rng, drafts = self.rng, {}
        for sequence in decodes:
            if rows > 0 and rng.random() < 0.7:
                expected = self.world.expected(self.world.jobs[sequence.id])
                right = expected[sequence.known - sequence.prompt_tokens :] + [1] * 9
                tokens = [
                    token if token > STOP and rng.random() < 0.85 else rng.choice([1, POISON])
                    for token in right[: rng.randint(1, min(rows, 2 * BLOCK + 1))]
                ]
                drafts[sequence], rows = Draft("prediction", tokens), rows - len(tokens)
        return Proposal(drafts, rng.random() < 0.5)

    def forget(self, sequence):
        assert sequence.ended


class World:
    """Plays the front and the device. A launched step runs as late as it could."""

    def __init__(
        self,
        blocks=64,
        pages=16,
        limits=None,
        overlap=True,
        rope_switch=None,
        state_blocks=0,
        drafter=lambda world: None,
    ):
        self.budget = limits or budget()
        self.blocks, self.pages = BlockPool(blocks), PagePool(pages, PAGE_ROWS)
        self.scheduler = Scheduler(
            self.budget,
            self.blocks,
            self.pages,
            BLOCK,
            prefix_caching=True,
            rope_switch=rope_switch,
            state_blocks=state_blocks,
            log_blocks=min(2, state_blocks),
            drafter=drafter(self),
        )
        self.rope_switch, self.overlap, self.state_blocks = rope_switch, overlap, state_blocks
        self.jobs, self.steps, self.computed_tokens, self.snapshots = [], 0, 0, []
        self.memory = [[None] * BLOCK for _ in range(blocks)]
        self.arena, self.fetches, self.sampled, self.launched = {}, [], [], None
        self.expected = functools.cache(
            lambda job: job.expected(rope_switch, self.budget.invariant)
        )

    def add(self, parts, max_tokens, stops=True, **fields):
        self.jobs.append(job := Job(len(self.jobs), parts, max_tokens, stops, fields))
        self.scheduler.add(job.submit)
        return job

    def abort(self, job):
        job.aborted = job.ended = True
        self.fetches = [f for f in self.fetches if f[0] is not job]
        self.scheduler.abort(job.submit.request)

    def admit(self):
        self.scheduler.admit()
        for notice in self.scheduler.take_notices():
            job = self.jobs[notice.request]
            if isinstance(notice, Started) and job.started is None:
                job.cached, job.started = notice.cached_tokens, self.steps
            elif isinstance(notice, Refused):
                assert self.budget.invariant and "--feature-buffer-mib" in notice.message
                self.abort(job)
            elif isinstance(notice, DropFetches):
                self.fetches = [f for f in self.fetches if f[0] is not job]
            elif isinstance(notice, Fetch):
                job.fetches += 1
                picture, row = job.pictures[notice.image], notice.row_start
                self.fetches.append((job, deque()))
                for ticket, page, rows in notice.slices:
                    keys = [row_key(picture, row + n) for n in range(rows)]
                    self.fetches[-1][1].append((ticket, page, keys))
                    row += rows

    def deliver(self, index=0):
        """One page of a call to the encoder arrives."""
        ticket, page, self.arena[page] = self.fetches[index][1].popleft()
        if not self.fetches[index][1]:
            del self.fetches[index]
        self.scheduler.arrived(ticket, None)

    def deliver_all(self):
        self.admit()
        while self.fetches:
            self.deliver()

    def step(self, meanwhile=lambda: None):
        self.admit()
        step = self.scheduler.plan()
        self.admit()
        self.steps += 1
        tables = step and [list(chunk.blocks) for chunk in step.chunks]
        if step:
            counts = [chunk.count for chunk in step.chunks]
            assert min(counts) > 0 and sum(counts) <= self.budget.tokens
            kinds = [chunk.decoding for chunk in step.chunks]
            assert kinds == sorted(kinds, reverse=True)
            assert kinds.count(False) <= self.budget.prefills
            assert sum(counts[: sum(kinds)]) + kinds.count(False) <= self.budget.decode_rows
            assert len(counts) <= self.budget.requests
            self.computed_tokens += sum(counts)
        meanwhile()
        self.finish()
        self.launched = step and (step, tables)
        if not self.overlap:
            self.finish()

    def finish(self):
        if self.launched:
            (step, tables), self.launched = self.launched, None
            self.execute(step, tables)
            for number, token in self.scheduler.complete(step, self.sampled, {}):
                job = self.jobs[number]
                assert not job.ended
                job.answer.append(-1 if token is None else token.id)
                job.ended = token is None or token.finish_reason is not None
                job.accepted += token.accepted_prediction_tokens if token else 0
                job.rejected += token.rejected_prediction_tokens if token else 0

    def execute(self, step, tables):
        self.check_no_races(step, tables)
        for target, slots in [(t, self.memory[s][:]) for t, s in step.copies.items()]:
            self.memory[target] = slots
        keys = [t if t >= 0 else self.sampled[-1 - t] for c in step.chunks for t in c.tokens]
        for f in step.features:
            keys[f.row : f.row + f.count] = self.arena[f.page][f.offset : f.offset + f.count]
        owners = [chunk.sequence.id for chunk in step.chunks for _ in chunk.scored]
        for owner, row in zip(owners, step.scored_rows, strict=True):
            self.jobs[owner].scored.append(keys[row])
        inputs, self.sampled = iter(keys), []
        for chunk, table in zip(step.chunks, tables, strict=True):
            kv = [value for block in table for value in self.memory[block]][: chunk.start]
            salt = self.jobs[chunk.sequence.id].submit.cache_salt
            state = first_state(salt, chunk.rope_offset)
            if not chunk.state:
                state = [state, *kv][-1]
            elif chunk.state.source:
                state = self.load_state(chunk.state.source)
            rounding = self.budget.invariant and chunk.decoding
            assert chunk.decoding or not self.budget.invariant or chunk.start % BLOCK == 0
            if chunk.state and chunk.state.replayed:
                for key in self.load_log(chunk.state.log)[: chunk.state.replayed]:
                    state = fold(state, key, rounding)
            known = chunk.start + chunk.count - chunk.drafted
            for position in range(chunk.start, chunk.start + chunk.count):
                kv.append(state := fold(state, next(inputs), rounding))
                self.memory[table[position // BLOCK]][position % BLOCK] = state
                if position >= known - 1:
                    self.sampled.append(next_token(kv))
            if chunk.state:
                for block in chunk.state.log if chunk.draft else ():
                    self.memory[block] = [("log", chunk.tokens[-chunk.drafted :])] * BLOCK
                for length, blocks in [*chunk.state.snapshots, (known, chunk.state.target)]:
                    self.store_state(blocks, kv[length - 1])
                self.snapshots += [(chunk.sequence.id, n) for n, _ in chunk.state.snapshots]
        assert len(self.sampled) == step.logit_rows

    def load_log(self, blocks):
        kind, keys = self.memory[blocks[0]][0]
        assert all(self.memory[block] == [(kind, keys)] * BLOCK for block in blocks)
        return keys

    def store_state(self, blocks, state):
        assert len(blocks) == self.state_blocks
        for index, block in enumerate(blocks):
            self.memory[block] = [("state", index, state)] * BLOCK

    def load_state(self, blocks):
        state = self.memory[blocks[0]][0][2]
        assert [self.memory[block] for block in blocks] == [
            [("state", index, state)] * BLOCK for index in range(self.state_blocks)
        ]
        return state

    def check_no_races(self, step, tables):
        """A step's chunks run side by side, so none may write a block that another one uses."""
        reads, writes, snapshots = [], [], 0
        for chunk, table in zip(step.chunks, tables, strict=True):
            stop = chunk.start + chunk.count
            read, written = table[: chunk.start // BLOCK], table[chunk.start // BLOCK :]
            assert bool(chunk.state) == bool(self.state_blocks)
            if plan := chunk.state:
                lengths = [length for length, _ in plan.snapshots]
                assert lengths == sorted(set(lengths)) and not (chunk.decoding and lengths)
                assert all(chunk.start < length <= stop for length in lengths)
                assert (plan.source is None) == (chunk.start == 0)
                read += plan.source if plan.source and plan.source != plan.target else []
                written += [
                    *plan.target,
                    *plan.log,
                    *(b for _, blocks in plan.snapshots for b in blocks),
                ]
                snapshots += len(lengths)
            reads += read
            writes += written
        assert len(set(writes)) == len(writes) and set(writes).isdisjoint(reads)
        assert snapshots <= self.budget.snapshots

    def settle(self):
        """Runs until every request has ended."""
        idle = 0
        while self.launched or not all(job.ended for job in self.jobs):
            before = self.computed_tokens
            self.deliver_all()
            self.step()
            idle = 0 if self.computed_tokens > before else idle + 1
            assert idle < 50 and self.steps < 20_000, "requests are stuck"

    def run(self):
        self.settle()
        self.check_idle()

    def check_idle(self):
        """Checks every answer, and that nothing has leaked. It empties the prefix cache."""
        load = self.scheduler.load()
        assert (load.running, load.waiting, load.used_blocks) == (0, 0, 0)
        assert self.pages.free == self.pages.total
        assert sorted(self.blocks.acquire((), self.blocks.total)) == list(range(self.blocks.total))
        self.blocks.release(range(self.blocks.total))
        for job in self.jobs:
            expected = self.expected(job)
            assert job.answer == (expected[: len(job.answer)] if job.aborted else expected)
            scored = [] if job.submit.sampling.prompt_logprobs is None else job.keys[:-1]
            cut_short = job.aborted or -1 in job.answer
            assert job.scored == (scored[: len(job.scored)] if cut_short else scored)
