"""The prefix cache of a model with recurrent state."""

import pytest

from chiasm_llm.scheduling.cache import MAX_SNAPSHOTS
from tests.llm.scheduling.simulation import BLOCK, World, budget

STATE_BLOCKS = 3
SYSTEM = [1, 2, 3, 4, 5, 6, 7, 8, 9]


@pytest.fixture
def world():
    world = World(blocks=400, state_blocks=STATE_BLOCKS)
    yield world
    world.run()


def cached(world, parts, **fields):
    job = world.add(parts, 3, **fields)
    world.settle()
    return job.cached


def test_a_repeated_prompt_computes_one_token(world):
    assert [cached(world, [*SYSTEM, 1, 1]) for _ in range(3)] == [0, 10, 10]


def test_a_second_question_resumes_after_the_picture(world):
    assert cached(world, [1, (0, 13), 2, 2, 2]) == 0
    assert cached(world, [1, (0, 13), 3, 3]) == 14
    assert [job.fetches for job in world.jobs] == [1, 0]


def test_the_next_turn_and_another_conversation_resume_at_a_messages_end(world):
    question, opening_of_answer = [11] * 6, [12, 12, 12]
    cached(world, SYSTEM + question + opening_of_answer, cache_points=[9, 15])
    # The template drops the thinking, so the history differs from what was generated.
    next_turn = SYSTEM + question + [12, 13, 13] + [14] * 4 + opening_of_answer
    assert cached(world, next_turn, cache_points=[9, 22]) == 15
    assert cached(world, SYSTEM + [15] * 5 + opening_of_answer, cache_points=[9, 14]) == 9


def test_a_raw_prompt_may_go_on_or_change_its_ending(world):
    cached(world, [*SYSTEM, 1, 1])
    assert cached(world, SYSTEM + [1] * 9) == 10
    assert cached(world, SYSTEM + [2] * 9) == 8


def test_state_is_saved_where_prompts_were_seen_to_differ(world):
    assert [cached(world, 2 * SYSTEM + [20 + n] * 20) for n in range(3)] == [0, 0, 16]


def test_a_second_question_about_a_long_text_resumes_near_its_end(world):
    text = [1 + n % 7 for n in range(30 * BLOCK)]
    cached(world, text + [20] * 6, cache_points=[126])
    assert cached(world, text + [21] * 6, cache_points=[126]) == 27 * BLOCK


def test_a_long_conversation_saves_only_a_few_snapshots(world):
    cached(world, [1] * 200, cache_points=list(range(5, 200, 5)))
    lengths = [length for _, length in world.snapshots]
    assert len(lengths) == MAX_SNAPSHOTS and {5, 195, 199} <= set(lengths)


def test_snapshots_cost_no_step():
    def steps(state_blocks):
        world = World(state_blocks=state_blocks)
        world.add([1, (0, 13), *SYSTEM], 3, cache_points=[16, 20])
        world.run()
        return world.steps, len(world.snapshots)

    assert steps(STATE_BLOCKS) == (steps(0)[0], 4)


def test_a_request_that_fills_the_cache_goes_without_snapshots():
    world = World(blocks=4 + STATE_BLOCKS, state_blocks=STATE_BLOCKS)
    assert [cached(world, [1] * 13) for _ in range(2)] == [0, 0]
    world.run()
    assert not world.snapshots and not world.scheduler.load().preemptions


def test_a_hit_needs_no_more_room_than_a_miss():
    world = World(blocks=2 + 2 * STATE_BLOCKS, state_blocks=STATE_BLOCKS)
    world.add([1] * 5, 1)
    world.settle()
    assert cached(world, [1] * 17) == 4
    world.run()


def test_snapshots_give_way_to_running_answers():
    world = World(blocks=2 * (6 + STATE_BLOCKS), state_blocks=STATE_BLOCKS)
    for token in (1, 2):
        world.add([token] * 6, 18, stops=False)
    world.run()
    assert world.snapshots and not world.scheduler.load().preemptions


def test_a_snapshot_outlives_those_of_requests_that_ended_during_its_answer():
    world = World(blocks=44, limits=budget(requests=2), state_blocks=STATE_BLOCKS)
    long = world.add(SYSTEM, 40, stops=False)
    for token in range(5):
        world.add([30 + token] * 5, 2)
    world.settle()
    for token in range(3):
        cached(world, [40 + token] * 5)
    assert long.ended and cached(world, SYSTEM) == 8
    world.run()
