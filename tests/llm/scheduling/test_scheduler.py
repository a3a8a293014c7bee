"""The scheduler against a simulated device, under random arrivals, aborts and late features."""

import functools
import random
import zlib
from array import array
from collections import Counter, deque

import pytest

from chiasm.core.generation import Sampling, Span
from chiasm_llm.messages import Admitted, DropFetches, Fetch, Submit
from chiasm_llm.scheduling.blocks import BlockPool
from chiasm_llm.scheduling.budget import Budget, step_budget
from chiasm_llm.scheduling.pages import PagePool
from chiasm_llm.scheduling.scheduler import Scheduler

BLOCK, PAGE_ROWS = 4, 6
POISON = 99
STOP = 0


def row_key(picture, row):
    return -1 - 1000 * picture - row


def fold(state, key):
    """What a slot holds: a digest of its token and all before it. None stands for NaN."""
    return None if state is None or key == POISON else zlib.crc32(b"%d %d" % (state, key))


def next_token(state):
    return -1 if state is None else state % 23


class Job:
    """A request, and the answer that it gets when computed alone and without a cache."""

    def __init__(self, number, parts, max_tokens):
        self.number, self.keys, self.spans, self.pictures = number, [], [], []
        for part in parts:
            if isinstance(part, int):
                self.keys.append(part)
            else:
                picture, rows = part
                self.spans.append(Span(len(self.pictures), 0, len(self.keys), rows))
                self.pictures.append(picture)
                self.keys += [row_key(picture, row) for row in range(rows)]
        self.limit = len(self.keys) + max_tokens
        self.answer, self.ended, self.aborted = [], False, False

    def submit(self):
        tokens = array("i", [max(key, 0) for key in self.keys]).tobytes()
        keys = array("q", self.keys).tobytes()
        stop = frozenset([STOP])
        return Submit(
            self.number, tokens, keys, len(self.keys), self.limit, self.spans, Sampling(), stop
        )

    def expected(self, rope_switch):
        answer = []
        while len(self.keys) + len(answer) < self.limit and answer[-1:] not in ([STOP], [-1]):
            keys = self.keys + answer
            offset = rope_switch if rope_switch and len(keys) > rope_switch else 0
            answer.append(next_token(functools.reduce(fold, keys, offset)))
        return answer


class World:
    """Plays the front and the device. A launched step runs as late as it could."""

    def __init__(self, blocks=64, pages=8, budget=None, overlap=True, rope_switch=None):
        self.budget = budget or Budget(8, 4, 32, 16)
        self.blocks, self.pages = BlockPool(blocks), PagePool(pages, PAGE_ROWS)
        self.scheduler = Scheduler(
            self.budget,
            self.blocks,
            self.pages,
            BLOCK,
            prefix_caching=True,
            rope_switch=rope_switch,
        )
        self.rope_switch = rope_switch
        self.overlap = overlap
        self.jobs, self.cached, self.fetched = {}, {}, Counter()
        self.memory = [[None] * BLOCK for _ in range(blocks)]
        self.arena, self.fetches, self.draws, self.launched = {}, [], [], None

    def add(self, parts, max_tokens):
        job = self.jobs[len(self.jobs)] = Job(len(self.jobs), parts, max_tokens)
        self.scheduler.add(job.submit())
        return job

    def abort(self, job):
        job.aborted = job.ended = True
        self.fetches = [f for f in self.fetches if f[0] is not job]
        self.scheduler.abort(job.number)

    def admit(self):
        self.scheduler.admit()
        for notice in self.scheduler.take_notices():
            job = self.jobs[notice.request]
            if isinstance(notice, Admitted):
                self.cached.setdefault(job.number, notice.cached_tokens)
            elif isinstance(notice, DropFetches):
                self.fetches = [f for f in self.fetches if f[0] is not job]
            elif isinstance(notice, Fetch):
                self.fetched[job.number] += 1
                picture, row = job.pictures[notice.image], notice.row_start
                self.fetches.append((job, deque()))
                for ticket, page, rows in notice.pieces:
                    keys = [row_key(picture, row + n) for n in range(rows)]
                    self.fetches[-1][1].append((ticket, page, keys))
                    row += rows

    def deliver(self, index=0):
        ticket, page, self.arena[page] = self.fetches[index][1].popleft()
        if not self.fetches[index][1]:
            del self.fetches[index]
        self.scheduler.arrived(ticket, None)

    def turn(self, meanwhile=lambda: None):
        self.admit()
        step = self.scheduler.plan()
        tables = step and [list(chunk.blocks) for chunk in step.chunks]
        if step:
            counts = [chunk.count for chunk in step.chunks]
            assert min(counts) > 0 and sum(counts) <= self.budget.tokens
            assert counts == sorted(counts, key=lambda count: count > 1)
            assert sum(count > 1 for count in counts) <= self.budget.prefills
        meanwhile()
        self.finish()
        self.launched = step and (step, tables)
        if not self.overlap:
            self.finish()

    def finish(self):
        if self.launched:
            (step, tables), self.launched = self.launched, None
            self.execute(step, tables)
            for number, token in self.scheduler.complete(step, self.draws, {}):
                job = self.jobs[number]
                assert not job.ended
                job.answer.append(-1 if token is None else token.id)
                job.ended = token is None or token.finish_reason is not None

    def execute(self, step, tables):
        for target, slots in [(t, self.memory[s][:]) for t, s in step.copies.items()]:
            self.memory[target] = slots
        keys = [t if t >= 0 else self.draws[-1 - t] for c in step.chunks for t in c.tokens]
        for f in step.features:
            keys[f.row : f.row + f.count] = self.arena[f.page][f.offset : f.offset + f.count]
        inputs, self.draws, written = iter(keys), [], set()
        for chunk, table in zip(step.chunks, tables, strict=True):
            slots = [(table[n // BLOCK], n % BLOCK) for n in range(chunk.start + chunk.count)]
            cached = [self.memory[block][offset] for block, offset in slots[: chunk.start]]
            state = None if None in cached else [chunk.rope_offset, *cached][-1]
            for block, offset in slots[chunk.start :]:
                assert (block, offset) not in written, "a slot has two writers"
                written.add((block, offset))
                state = self.memory[block][offset] = fold(state, next(inputs))
            self.draws.append(next_token(state))

    def run(self):
        for _ in range(20_000):
            while self.fetches:
                self.deliver()
            self.turn()
            if not self.launched and all(job.ended for job in self.jobs.values()):
                return self.check_idle()
        raise AssertionError("requests are stuck")

    def check_idle(self):
        load = self.scheduler.load()
        assert (load.running, load.waiting, load.used_blocks) == (0, 0, 0)
        assert self.pages.free == self.pages.total
        assert sorted(self.blocks.acquire((), self.blocks.total)) == list(range(self.blocks.total))
        self.blocks.release(range(self.blocks.total))
        for job in self.jobs.values():
            expected = job.expected(self.rope_switch)
            assert job.answer == (expected[: len(job.answer)] if job.aborted else expected)

    def settle(self):
        """As `run`, but leaves the prefix cache alone."""
        while not all(job.ended for job in self.jobs.values()) or self.launched:
            while self.fetches:
                self.deliver()
            self.turn()


def random_parts(rng, most):
    """Few distinct tokens and pictures, so that prompts often begin alike."""
    parts, length = [], 0
    for _ in range(rng.randint(1, 12)):
        picture = rng.randrange(3)
        rows = 3 + 7 * picture
        if rng.random() < 0.4 and length + rows <= most:
            parts.append((picture, rows))
            length += rows
        elif length < most:
            parts.append(POISON if rng.random() < 0.01 else rng.choice([1, 1, 1, 2]))
            length += 1
    return parts, length


@pytest.mark.parametrize("seed", range(150))
def test_every_request_ends_with_its_own_answer_and_nothing_leaks(seed):
    rng = random.Random(seed)
    requests, blocks = rng.randint(1, 10), rng.choice([6, 12, 30, 200])
    while_decoding = requests + rng.randint(1, 12)
    waiting = seed % 3 == 0, rng.choice([0, 14, 99]), rng.choice([1, 4, 16])
    slack = seed % (while_decoding - requests)
    budget = Budget(requests, rng.randint(1, 4), requests + 30, while_decoding, *waiting, slack)
    world = World(blocks, rng.choice([2, 3, 16]), budget, bool(seed % 4), rng.choice([None, 14]))

    def events():
        while rng.random() < 0.7:
            choice, live = rng.random(), [job for job in world.jobs.values() if not job.ended]
            if choice < 0.12:
                parts, length = random_parts(rng, blocks * BLOCK - 1)
                world.add(parts, rng.randint(1, min(30, blocks * BLOCK - length)))
            elif choice < 0.15 and live:
                world.abort(rng.choice(live))  # a client left, or an encoder failed
            elif world.fetches:
                world.deliver(rng.randrange(len(world.fetches)))
            if rng.random() < 0.5:
                world.admit()

    for _ in range(250):
        events()
        world.turn(events)
    world.run()


def test_a_full_cache_preempts_and_all_finish():
    world = World(blocks=8)
    jobs = [world.add([n] * 7, 20) for n in range(1, 5)]
    world.run()
    assert world.scheduler.load().preemptions > 0
    assert all(job.answer for job in jobs)


def test_a_picture_that_ends_mid_block_is_not_fetched_again():
    world = World()
    first = world.add([1, (0, 13), 2, 2, 2], 2)
    world.settle()
    second, other = world.add([1, (0, 13), 3, 3], 2), world.add([1, (1, 13), 2, 2, 2], 2)
    world.run()
    assert [world.cached[job.number] for job in (first, second, other)] == [0, 14, 0]
    assert [world.fetched[job.number] for job in (first, second, other)] == [1, 0, 1]


def test_a_request_that_awaits_rows_blocks_nobody():
    world = World()
    waiting, text = world.add([(0, 12)], 3), world.add([1, 2, 3], 3)
    for _ in range(6):
        world.turn()
    assert text.ended and not waiting.answer
    world.run()


def test_a_patient_chunk_waits_for_its_rows_and_blocks_nobody():
    world = World(budget=Budget(8, 4, 32, 32, patient=True), overlap=False)
    waiting, text = world.add([1, (0, 3 * PAGE_ROWS), 2], 1), world.add([3, 3], 1)
    world.admit()
    for _ in range(2):
        world.deliver()
        world.turn()
    assert text.ended and world.pages.free == world.pages.total - 3
    world.deliver()
    world.turn()
    assert waiting.ended
    world.check_idle()


def test_rows_stream_into_prefill_as_they_arrive():
    world = World()
    world.add([1, (0, 18), 1], 1)
    world.admit()
    world.deliver()
    assert [chunk.count for chunk in world.scheduler.plan().chunks] == [1 + PAGE_ROWS]


def counts_as_rows_arrive(world, tiles):
    world.admit()
    for _ in range(tiles):
        world.deliver()
        step = world.scheduler.plan()
        yield step and [chunk.count for chunk in step.chunks]


def test_a_prompt_alone_takes_one_step_while_its_rows_arrive_and_one_after():
    world = World(budget=Budget(8, 4, 64, 64, least_tokens=2 * PAGE_ROWS, stride=4))
    world.add([1, (0, 5 * PAGE_ROWS), 1], 1)
    assert list(counts_as_rows_arrive(world, 5)) == [None, [12], None, None, [20]]


def beside_an_answer(tiles):
    world = World(budget=Budget(8, 4, 64, 24, least_tokens=99, stride=4))
    world.add([2, 2, 2], 9)
    world.add([1, (0, tiles * PAGE_ROWS), 1], 1)
    return world


def test_rows_join_a_step_that_runs_anyway():
    assert list(counts_as_rows_arrive(beside_an_answer(3), 1)) == [[3, 5]]


@pytest.mark.parametrize(
    "tiles, counts", [(3, [[3, 5], None, [1, 15]]), (9, [[3, 5], None, None, [1, 19]])]
)
def test_the_step_behind_a_chunk_waits_until_it_is_full_or_ends_the_prompt(tiles, counts):
    assert list(counts_as_rows_arrive(beside_an_answer(tiles), len(counts))) == counts


def test_rows_that_stop_coming_halfway_hold_back_one_plan_and_no_token():
    world = beside_an_answer(3)
    world.admit()
    world.deliver()
    launched = []
    for _ in range(5):
        world.turn()
        launched.append(world.launched and [chunk.count for chunk in world.launched[0].chunks])
    assert launched == [[3, 5], None, [1], [1], [1]]  # the two rows left are under a stride
    world.run()


@pytest.mark.parametrize(
    "room, prompts, counts", [(8, 1, [1, 11]), (8, 2, [1, 15]), (2, 2, [1, 15])]
)
def test_steps_beside_an_answer_are_smaller_unless_another_prompt_waits(room, prompts, counts):
    world = World(budget=Budget(room, 4, 64, 16, slack=4), overlap=False)
    world.add([2, 2, 2], 9)
    world.turn()
    for token in range(prompts):
        world.add([3 + token] * 40, 1)
    world.admit()
    assert [chunk.count for chunk in world.scheduler.plan().chunks] == counts


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("requests", [1, 256, 1500, 2000, 5000])
def test_a_prompt_advances_however_many_requests_decode(requests, on_gpu):
    budget = step_budget(requests, on_gpu=on_gpu)
    assert budget.slack >= 0
    assert budget.tokens >= budget.tokens_while_decoding >= budget.slack + requests + 128


def test_many_image_requests_share_two_pages_without_deadlock():
    world = World(blocks=400, pages=2)
    for n in range(10):
        world.add([(10 * n + picture, 17) for picture in range(8)], 2)
    world.run()


def test_nothing_of_a_step_that_is_not_finite_is_cached():
    world = World()
    broken = world.add([1] * 9 + [POISON], 4)
    world.settle()
    healthy = world.add([1] * 10, 4)
    world.run()
    assert broken.answer == [-1]
    assert world.cached[healthy.number] == 0
