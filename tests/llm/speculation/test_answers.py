"""Answers with speculation against those without, through `LlmService`, in float32."""

import queue
from collections import Counter

import pytest

from benchmarks.adapters import write_adapter
from chiasm.core.limits import MAX_PREDICTION_TOKENS
from chiasm.v1 import common_pb2, llm_pb2
from chiasm_llm.scheduling.verifier import verify
from tests.support import drafts
from tests.support.drafts import accepted, assert_same
from tests.support.in_process import services_in_process
from tests.support.pictures import picture, user, words
from tests.support.reference import Reference
from tests.support.submissions import Answer, Prompt, exchange


@pytest.fixture(
    scope="module", params=[("tiny-qwen3.5", 2, True), ("tiny-qwen3-vl", 1, False)], ids=str
)
def pair(request, write_checkpoint, tmp_path_factory):
    """A server without speculation and one with it, and their reference."""
    shape, tp, overlap = request.param
    model, adapter = write_checkpoint(shape), tmp_path_factory.mktemp("adapter")
    write_adapter(model, adapter, rank=4, seed=0)
    options = {"lora_modules": f"tuned={adapter}", "kv_cache_tokens": 768, "overlap": overlap}
    with (
        services_in_process(model, speculation=False, **options) as plain,
        services_in_process(model, tp=tp, **options) as server,
    ):
        yield plain, server, Reference(model)
        server.wait_until_idle()


@pytest.fixture
def right(monkeypatch):
    """The accepted draft tokens of each source."""
    counts = Counter()

    def counting(draft, *arguments):
        tokens = verify(draft, *arguments)
        counts[draft.source] += len(tokens)
        return tokens

    monkeypatch.setattr("chiasm_llm.scheduling.scheduler.verify", counting)
    return counts


def text(seed, tokens, max_tokens, **fields):
    ids = [300 + (seed * 97 + n * n) % 1500 for n in range(tokens)]
    sampling = {"top_logprobs": 2, "temperature": 1, "seed": seed}
    return llm_pb2.Submit(prompt_ids=ids, max_tokens=max_tokens, sampling=sampling, **fields)


def test_every_way_of_sampling_with_an_edited_prediction(pair):
    plain, server, reference = pair
    prompt = Prompt(reference, [user(picture(1), words(1, 20))])
    requests = drafts.submits(prompt)
    requests[1].adapter = requests[2].adapter = "tuned"
    expected = exchange(plain, *requests)
    prompt.check(expected[0])
    assert len(expected[4].ids) == 22
    drafts.check_predictions(server, requests, expected)


def test_ngrams_and_the_grammar_draft_unasked(pair, right):
    plain, server, _ = pair
    looping, guided = text(1, 9, 30), text(2, 9, 60, stop_token_ids=[drafts.STOP])
    looping.sampling.allowed_token_ids.append(300)
    guided.sampling.grammar = drafts.GRAMMAR
    for request in (looping, guided):
        expected = exchange(plain, request)
        assert not right
        assert_same(exchange(server, request), expected)
        assert right["grammar" if request is guided else "ngram"] > 3
        right.clear()


def test_preempted_and_resumed_answers_go_on_unchanged(pair):
    plain, server, _ = pair
    requests = [text(n, 120, 150) for n in range(4)]  # with states, even two outgrow the cache
    expected, before = exchange(plain, *requests), server.load().preemptions
    answers = exchange(server, *(requests := drafts.predicting(requests, expected)))
    assert server.load().preemptions > before and any(map(accepted, answers))
    assert_same(answers, expected)

    requests[0].output_ids[:] = expected[0].ids[:17]
    (resumed,) = exchange(server, requests[0])
    assert resumed.ids == expected[0].ids[17:] and accepted(resumed) > 8


def test_the_next_turn_finds_nothing_of_rejected_drafts_in_the_cache(pair):
    plain, server, _ = pair
    first = text(20, 50, 90)
    expected = exchange(plain, first)
    (answer,) = exchange(server, *drafts.predicting([first], expected))
    assert drafts.rejected(answer)
    second = text(20, 50, 4)
    second.prompt_ids.extend([*answer.ids, 5, 6])
    (ours,), (theirs,) = exchange(server, second), exchange(plain, second)
    assert ours.cached == theirs.cached >= 49
    assert_same([ours], [theirs])


def test_a_prediction_may_come_after_the_first_token(pair):
    plain, server, _ = pair
    request, messages, answer = text(30, 9, 60), queue.SimpleQueue(), Answer()
    (expected,) = exchange(plain, request)
    messages.put(llm_pb2.GenerateRequest(submit=request))
    for response in server.llm.Generate(iter(messages.get, None), timeout=120):
        if not answer.tokens:
            messages.put(llm_pb2.GenerateRequest(predict={"prediction_ids": expected.ids}))
            messages.put(None)
        answer.tokens += response.updates
    assert answer.ids == expected.ids and accepted(answer)


def test_bad_predictions_are_refused_and_each_server_says_whether_it_takes_them(pair):
    plain, server, _ = pair
    for ids in ([1 << 20], [1] * (MAX_PREDICTION_TOKENS + 1)):
        (answer,) = exchange(server, text(1, 3, 3, prediction_ids=ids))
        assert answer.last.error.code == common_pb2.ERROR_CODE_INVALID_REQUEST
        assert "prediction_ids" in answer.last.error.message
    info = llm_pb2.LlmServiceInfoRequest()
    assert [each.llm.Info(info).speculates for each in (plain, server)] == [False, True]
