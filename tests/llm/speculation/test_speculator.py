"""What the speculator drafts, as the real scheduler runs answers that are known in advance."""

import random
from array import array
from collections import Counter
from types import SimpleNamespace

import pytest

from chiasm.core.generation import Sampling
from chiasm_llm.messages import Submit
from chiasm_llm.scheduling.blocks import BlockPool
from chiasm_llm.scheduling.budget import step_budget
from chiasm_llm.scheduling.pages import PagePool
from chiasm_llm.scheduling.scheduler import Scheduler
from chiasm_llm.scheduling.sequence import SequenceState
from chiasm_llm.speculation.costs import StepCosts
from chiasm_llm.speculation.lookup import Ngrams, Prediction, _first, _last
from chiasm_llm.speculation.sources import Guess
from chiasm_llm.speculation.speculator import Speculator

LENGTH = 500


def prose(seed, length=LENGTH):
    """As in text, a few tokens are common, so that short matches come by chance."""
    rng = random.Random(seed)
    return [rng.randrange(1, rng.choice([30, 1000, 200_000])) for _ in range(length)]


def run(requests, sources=None):
    """Each is (prompt, answer, prediction). Steps overlap, as on a GPU. Returns counts."""
    speculator = Speculator(
        sources or [Prediction(), Ngrams()], 15, StepCosts.of(on_gpu=True, has_experts=False)
    )
    budget, pools = (
        step_budget(256, on_gpu=True, draft_tokens=15),
        (BlockPool(9999), PagePool(2, 1)),
    )
    scheduler = Scheduler(budget, *pools, 64, prefix_caching=False, drafter=speculator)
    texts, answers = [prompt + answer for prompt, answer, _ in requests], [[] for _ in requests]
    for n, (prompt, _, guess) in enumerate(requests):
        ids, keys, guess = (
            array(*a).tobytes() for a in [("i", prompt), ("q", prompt), ("i", guess)]
        )
        fields = len(prompt), len(texts[n]), [], Sampling(), frozenset()
        scheduler.add(Submit(n, ids, keys, *fields, prediction=guess))
    counts, launched = Counter(), None
    while (step := scheduler.plan()) or launched:
        if launched:
            tokens = []
            for chunk in launched.chunks:
                stop = chunk.start + chunk.count
                tokens += texts[chunk.sequence.id][stop - chunk.drafted : stop + 1]
                counts.update({"rows": chunk.count * chunk.decoding, chunk.sequence.id: 1})
            for n, token in scheduler.complete(launched, tokens, {}):
                answers[n].append(token.id)
            counts.update(steps=1, waits=launched.awaited)
        launched = step
    assert answers == [answer for _, answer, _ in requests]
    assert not speculator._requests
    return counts


def changed(answer, every):
    return [0 if n % every == every - 1 else token for n, token in enumerate(answer)]


@pytest.mark.parametrize("clients", [1, 32])
def test_drafts_find_the_rhythm_of_regular_changes(clients):
    answers = [prose(n) for n in range(clients)]
    counts = run([(prose(-1 - n), a, changed(a, 10)) for n, a in enumerate(answers)])
    assert counts["steps"] < LENGTH / 7
    assert counts["rows"] < clients * LENGTH * (1.2 if clients == 1 else 1.05)


EDITS = {
    "replaced": lambda a: [*a[:200], 0, *a[201:]],
    "one inserted": lambda a: a[:200] + a[201:],
    "one deleted": lambda a: [*a[:200], 0, *a[200:]],
    "two for one": lambda a: [*a[:200], 0, *a[202:]],
    "many deleted": lambda a: a[:200] + prose(9, 1000) + a[200:],
    "reordered": lambda a: a[250:] + a[:250],
    "on the last of many pages": lambda a: prose(9, 30_000) + a,
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_prediction_is_found_again_after_an_edit(edit):
    answer = prose(1)
    exact, edited = (run([([1], answer, p)])["steps"] for p in (answer, EDITS[edit](answer)))
    assert exact < LENGTH / 13
    assert edited <= exact + (25 if "pages" in edit else 14 if edit == "reordered" else 5)


def test_a_long_insertion_costs_its_own_tokens_and_little_more():
    answer = prose(1)
    assert run([([1], answer, answer[:200] + answer[260:])])["steps"] < 60 + LENGTH / 11


def test_ngrams_copy_from_the_prompt_and_follow_loops():
    text = prose(1)
    assert run([([*text, 7, 7], text, [])])["steps"] < LENGTH / 10
    assert run([([1], [5, 6, 7] * 100, [])])["steps"] < 30


def test_bytes_that_match_across_tokens_are_no_match():
    answer = [0x100, 0x200, 0x300, 0x400, 0x500]
    assert run([([9, 1, 2, 3, 4, 5, 0, 8], answer, [])])["rows"] == len(answer) - 1


@pytest.mark.parametrize("search", [_first, _last])
def test_a_search_passes_a_few_such_matches_and_gives_up_on_a_long_run_of_them(search):
    pattern = array("i", [1, 1]).tobytes()
    for padding, expected in [(5, 5), (50_000, -1)]:
        ids = array("i", [256] * padding + [1, 1] + [256] * padding)
        assert search(ids.tobytes(), pattern, 0, len(ids)) == expected


@pytest.mark.parametrize(
    "clients, length, grammar, is_drafted",
    [
        (64, 10_000, "g", False),
        (64, 10_000, "", True),
        (64, 100, "g", True),
        (1, 10_000, "g", True),
    ],
)
def test_a_large_batch_copies_no_long_answers_grammars(clients, length, grammar, is_drafted):
    sure = SimpleNamespace(name="grammar", prior=0.95, guesser=lambda _: lambda _: Guess([5] * 8))
    speculator = Speculator([sure], 15, StepCosts.of(on_gpu=True, has_experts=False))
    fields = bytes(4 * length), bytes(8 * length), 1, 2 * length, [], Sampling(grammar=grammar)
    submits = [Submit(n, *fields, frozenset()) for n in range(clients)]
    decodes = [SequenceState(submit, 64, has_state=False) for submit in submits]
    for sequence in decodes:
        sequence.computed = length - 1
    assert bool(speculator.propose(decodes, 384 - clients).drafts) == is_drafted


@pytest.mark.parametrize("clients", [1, 8, 128])
def test_wrong_guesses_are_soon_left_unverified(clients):
    counts = run([(prose(n), prose(-1 - n), prose(999 + n)) for n in range(clients)])
    assert counts["rows"] < clients * LENGTH * (1.06 if clients == 1 else 1.02)
    assert counts["waits"] <= 8


def test_one_draft_in_a_large_batch_makes_nobody_wait():
    others = [([1], prose(n), []) for n in range(2, 100)]
    counts = run([([1], prose(1), prose(1)), *others])
    assert counts["waits"] == 0 and counts[0] < LENGTH / 10


@pytest.mark.parametrize("is_right", [True, False])
def test_steps_stop_overlapping_for_a_source_of_one_token_only_while_it_is_right(is_right):
    answer = prose(1)
    guessed = [*answer, 0] if is_right else [0] * (LENGTH + 1)

    def guesser(sequence):
        return lambda most: Guess([guessed[len(sequence.tokens) - 1]], renewed=True)

    counts = run([([1], answer, [])], [SimpleNamespace(name="mtp", prior=0.7, guesser=guesser)])
    assert counts["steps"] < LENGTH / 1.9 if is_right else counts["waits"] <= 3
