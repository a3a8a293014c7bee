"""The scheduler against a simulated device, under random arrivals, aborts and late features."""

import dataclasses
import random

import pytest

from chiasm_llm.scheduling.budget import step_budget
from tests.llm.scheduling.simulation import BLOCK, PAGE_ROWS, POISON, RandomDrafter, World, budget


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


def random_world(rng, state_blocks, drafts, invariant):
    requests = rng.randint(1, 10)
    while_decoding = requests + rng.randint(BLOCK if invariant else 1, 12)
    cuts = while_decoding - requests - (BLOCK - 1) * invariant
    limits = budget(
        requests=requests,
        prefills=rng.randint(1, 4),
        tokens=requests + 30,
        tokens_while_decoding=while_decoding,
        single_prompt_cut=rng.randrange(cuts),
        snapshots=rng.choice([1, 3, 48]),
        wait_for_rows=rng.random() < 0.3,
        min_partial_tokens=rng.choice([0, 14, 99]),
        token_multiple=rng.choice([1, 4, 16]),
        lookahead_steps=rng.randint(1, 4),
        min_shared_tokens=rng.choice([2, 8]),
        invariant=invariant,
    )
    if drafts or invariant:
        limits = dataclasses.replace(limits, run_rows=while_decoding - limits.single_prompt_cut)
    return World(
        blocks=rng.choice([6, 12, 30, 200]) + state_blocks,
        pages=rng.choice([2, 3, 5, 16]),
        limits=limits,
        overlap=rng.random() < 0.75,
        rope_switch=rng.choice([None, 14]),
        state_blocks=state_blocks,
        drafter=lambda world: RandomDrafter(world, rng) if drafts else None,
    )


@pytest.mark.parametrize("state_blocks", [0, 1, 3])
@pytest.mark.parametrize("mode", ["", "drafts", "drafts, invariant"])
def test_every_request_ends_with_its_own_answer_and_nothing_leaks(mode, state_blocks):
    jobs = []
    for seed in range(20 if mode else 30):
        print("seed", seed)
        jobs += run_at_random(random.Random(f"{mode}{seed}"), state_blocks, mode)
    assert any(job.accepted and job.rejected for job in jobs) == bool(mode)


def run_at_random(rng, state_blocks, mode):
    world = random_world(rng, state_blocks, "drafts" in mode, "invariant" in mode)
    tenants = rng.choice(["a", "abc"])
    room = (world.blocks.total - state_blocks) * BLOCK

    def add():
        parts, length = random_parts(rng, room - 1)
        tenant = rng.choice(tenants)
        fields = {
            "tenant": tenant,
            "tenant_weight": 1 + 2 * (tenant == "b"),
            "priority": rng.choice([0, 0, 1]),
            "cache_salt": rng.choice(["", "", "", "x"]),
            "prompt_logprobs": rng.choice([None, None, None, 0]),
            "cache_points": [point for point in range(1, length) if rng.random() < 0.15],
        }
        for _ in range(rng.choice([1, 1, 1, 4])):
            world.add(parts, rng.randint(1, min(30, room - length)), **fields)

    def events():
        while rng.random() < 0.7:
            choice = rng.random()
            if choice < 0.08:
                add()
            elif choice < 0.11 and (live := [job for job in world.jobs if not job.ended]):
                world.abort(rng.choice(live))  # a client left, or an encoder failed
            elif world.fetches:
                world.deliver(rng.randrange(len(world.fetches)))
            if rng.random() < 0.5:
                world.admit()

    for _ in range(80):
        events()
        world.step(events)
    world.run()
    return world.jobs


@pytest.mark.parametrize("state_blocks", [0, 3])
def test_under_invariance_a_prompt_reuses_whole_blocks_of_prompts_only(state_blocks):
    world = World(limits=budget(invariant=True), state_blocks=state_blocks)
    prompt = [1, (0, 9)]
    first = world.add(prompt, 12, stops=False)
    world.settle()
    again, next_turn = world.add(prompt, 3), world.add([*prompt, *first.answer, 2], 3)
    world.run()
    assert again.cached == next_turn.cached == 2 * BLOCK


def test_under_invariance_pictures_that_overfill_the_buffer_within_a_block_are_refused():
    world = World(limits=budget(invariant=True), pages=2)
    crowded, long = world.add([(n, 1) for n in range(4)], 2), world.add([1, (0, 40), (1, 40)], 2)
    world.run()
    assert crowded.aborted and not long.aborted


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
    assert [job.cached for job in (first, second, other)] == [0, 14, 0]
    assert [job.fetches for job in (first, second, other)] == [1, 0, 1]


def test_a_request_that_awaits_rows_blocks_nobody():
    world = World()
    waiting, text = world.add([(0, 12)], 3), world.add([1, 2, 3], 3)
    for _ in range(6):
        world.step()
    assert text.ended and not waiting.answer
    world.run()


def test_a_chunk_that_waits_for_all_its_rows_blocks_nobody():
    world = World(limits=budget(tokens_while_decoding=32, wait_for_rows=True), overlap=False)
    waiting, text = world.add([1, (0, 3 * PAGE_ROWS), 2], 1), world.add([3, 3], 1)
    world.admit()
    for _ in range(2):
        world.deliver()
        world.step()
    assert text.ended and world.pages.free == world.pages.total - 3
    world.deliver()
    world.step()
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
    world = World(limits=budget(tokens=64, min_partial_tokens=2 * PAGE_ROWS, token_multiple=4))
    world.add([1, (0, 5 * PAGE_ROWS), 1], 1)
    assert list(counts_as_rows_arrive(world, 5)) == [None, [12], None, None, [20]]


def beside_an_answer(tiles):
    world = World(
        limits=budget(tokens=64, tokens_while_decoding=24, min_partial_tokens=99, token_multiple=4)
    )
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
        world.step()
        launched.append(world.launched and [chunk.count for chunk in world.launched[0].chunks])
    assert launched == [[3, 5], None, [1], [1], [1]]  # the two rows left would only be padded
    world.run()


@pytest.mark.parametrize(
    "room, prompts, counts", [(8, 1, [1, 11]), (8, 2, [1, 15]), (2, 2, [1, 15])]
)
def test_steps_beside_an_answer_are_smaller_unless_another_prompt_waits(room, prompts, counts):
    world = World(limits=budget(requests=room, tokens=64, single_prompt_cut=4), overlap=False)
    world.add([2, 2, 2], 9)
    world.step()
    for token in range(prompts):
        world.add([3 + token] * 40, 1)
    world.admit()
    assert [chunk.count for chunk in world.scheduler.plan().chunks] == counts


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("requests", [1, 256, 1500, 2000, 5000])
def test_a_prompt_advances_however_many_requests_decode(requests, on_gpu):
    limits = step_budget(requests, on_gpu=on_gpu)
    assert limits.single_prompt_cut >= 0
    assert (
        limits.tokens >= limits.tokens_while_decoding >= limits.single_prompt_cut + requests + 128
    )


def test_many_image_requests_share_two_pages_without_deadlock():
    world = World(blocks=400, pages=2)
    for n in range(10):
        world.add([(10 * n + picture, 17) for picture in range(8)], 2)
    world.run()


@pytest.mark.parametrize("state_blocks", [0, 3])
def test_nothing_of_a_step_that_is_not_finite_is_cached(state_blocks):
    world = World(state_blocks=state_blocks)
    broken = world.add([1] * 9 + [POISON], 4)
    world.settle()
    healthy = world.add([1] * 10, 4)
    world.run()
    assert broken.answer == [-1]
    assert healthy.cached == 0
