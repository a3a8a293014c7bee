"""Bursts, shared prefixes, frozen encoders, tenants and priorities."""

import pytest

from chiasm_llm.scheduling.fairness import MAX_OVERTAKES
from tests.llm.scheduling.simulation import PAGE_ROWS, World, budget

both_kinds = pytest.mark.parametrize("state_blocks", [0, 3], ids=["attention", "hybrid"])


def run_steps(world, count):
    for _ in range(count):
        world.deliver_all()
        world.step()


def steps_until_started(world, job):
    before = world.steps
    while job.started is None:
        run_steps(world, 1)
    return world.steps - before


def test_a_request_waits_until_a_step_has_room_for_it():
    world = World(blocks=2000, limits=budget(requests=256))
    for token in range(100):
        world.add([100 + token] * 16, 2)
    world.step()
    load = world.scheduler.load()
    assert (load.running, load.waiting, load.used_blocks) == (2, 98, 8)
    world.run()


@pytest.mark.parametrize("encoders, ahead", [(1, 4), (2, 6)])
def test_the_encoders_work_ahead_of_prefill_but_not_far(encoders, ahead):
    world = World(blocks=2000, pages=128, limits=budget(requests=256, lookahead_steps=4))
    world.scheduler.set_encoders(encoders)
    jobs = [world.add([(picture, 31), 1], 1) for picture in range(32)]
    for _ in range(25):
        run_steps(world, 1)
        assert world.launched and world.launched[0].chunks[0].count == 32
        assert sum(job.fetches and job.started is None for job in jobs) == ahead
    world.run()


def test_one_request_with_many_pictures_does_not_fill_the_encoders_queue():
    world = World(blocks=400, pages=128)
    job = world.add([(picture, 16) for picture in range(40)], 1)
    for step in range(10):
        run_steps(world, 1)
        assert world.launched[0].chunks[0].count == 32 and job.fetches == 2 * step + 6
    world.run()


@both_kinds
@pytest.mark.parametrize("shared", [[1, (0, 20)], [1] * 20], ids=["picture", "text"])
def test_a_burst_computes_its_shared_prefix_once(shared, state_blocks):
    world = World(blocks=400, state_blocks=state_blocks)
    jobs = [world.add([*shared, *[30 + n] * 5], 1) for n in range(16)]
    world.run()
    length = len(jobs[0].keys) - 5
    assert [job.cached for job in jobs] == [0] + [length] * 15
    assert world.computed_tokens == length + 16 * 5
    assert sum(job.fetches for job in jobs) == len(jobs[0].pictures)


@both_kinds
def test_another_takes_over_when_the_request_that_computes_a_prefix_leaves(state_blocks):
    world = World(state_blocks=state_blocks)
    first, *others = [world.add([(0, 20), 30 + n], 1) for n in range(4)]
    world.step()
    world.abort(first)
    world.run()
    assert [job.cached for job in others] == [0, 20, 20]


@both_kinds
def test_salts_keep_equal_prompts_apart(state_blocks):
    world = World(state_blocks=state_blocks)
    jobs = [world.add([(0, 20), 1], 1, cache_salt=salt) for salt in ["a", "b", "a", ""]]
    world.run()
    assert [job.cached for job in jobs] == [0, 0, 20, 0]


@pytest.mark.parametrize("on_cpu", [False, True])
def test_text_goes_on_beside_a_frozen_encoder(on_cpu):
    limits = budget(requests=1, wait_for_rows=on_cpu, min_partial_tokens=24)
    world, system = World(blocks=12, limits=limits), [1] * 12
    for picture in range(24):
        world.add([*system, (picture, 24), 2], 4)
    for token in range(3):
        text = world.add([*system, 3 + token], 1)
        world.step()
        world.step()
        assert text.ended
    assert world.scheduler.load().used_blocks == 0
    world.run()


def test_a_huge_picture_takes_one_call_and_leaves_room_for_small_ones():
    world = World(blocks=400, pages=64)
    huge, small = world.add([(0, 32 * PAGE_ROWS), 1], 1), world.add([(1, PAGE_ROWS), 1], 1)
    world.admit()
    world.deliver(1)
    world.step()
    world.step()
    assert small.ended and huge.started is None
    world.run()
    assert huge.fetches == 1


def test_pictures_larger_than_the_arena_pass_through_it():
    world = World(blocks=400, pages=8)
    jobs = [world.add([(picture, 40 * PAGE_ROWS), 1], 1) for picture in range(3)]
    world.run()
    assert all(10 <= job.fetches <= 20 for job in jobs)


FLOODS = {
    "pictures": lambda n: ([(n, 40), 1], 2),
    "prompts": lambda n: ([100 + n] * 40, 2),
    "one long prompt": lambda n: ([100] * 600, 2),
    "answers that fill the batch": lambda n: ([100 + n] * 2, 200),
    "answers that fill the cache": lambda n: ([100 + n] * 190, 200),
}


@pytest.mark.parametrize("parts", [[1] * 60, [(999, 10), 1]], ids=["text", "picture"])
@pytest.mark.parametrize("flood", FLOODS)
def test_a_flood_delays_another_tenant_by_a_step_or_two(flood, parts):
    world = World(blocks=200, pages=64)
    for n in range(30):
        world.add(*FLOODS[flood](n), stops=False, tenant="flood")
    run_steps(world, 60 if "answers" in flood else 5)
    assert steps_until_started(world, world.add(parts, 2, tenant="other")) <= 2
    for job in world.jobs[10:30]:
        world.abort(job)
    world.run()


@pytest.mark.parametrize("parts", [lambda n: [100 + n] * 20, lambda n: [(n, 19), 1]])
def test_busy_tenants_are_served_by_weight(parts):
    world = World(blocks=400)
    light = [world.add(parts(n), 2, tenant="light") for n in range(100)]
    run_steps(world, 20)
    # What one had while it was alone is not held against it.
    done = sum(job.ended for job in light)
    heavy = [world.add(parts(100 + n), 2, tenant="heavy", tenant_weight=3) for n in range(100)]
    while sum(job.ended for job in heavy) < 60:
        run_steps(world, 1)
    assert sum(job.ended for job in light) - done == pytest.approx(20, abs=4)
    world.run()


def test_two_tenants_do_not_go_on_preempting_each_other():
    world = World(blocks=400, limits=budget(requests=5))
    for tenant in "ab":
        for n in range(10):
            world.add([100 + n] * 3, 40, stops=False, tenant=tenant)
        run_steps(world, 10)
    run_steps(world, 10)
    assert world.scheduler.load().preemptions == 2
    world.run()


@pytest.mark.parametrize("parts", [lambda n: [100 + n] * 32, lambda n: [(n, 31), 1]])
def test_urgent_requests_go_first_and_the_others_do_not_starve(parts):
    world = World(blocks=400)
    batch = [world.add(parts(n), 1, priority=1) for n in range(3)]
    urgent = [world.add(parts(10 + n), 1) for n in range(4 * MAX_OVERTAKES)]
    world.run()
    passed_by = [sum(other.started < job.started for other in urgent) for job in batch]
    assert passed_by == pytest.approx([MAX_OVERTAKES * n for n in (1, 2, 3)], abs=3)
