"""The prompt's log-probabilities, chosen labels and loop detection, through `LlmService`."""

import random

import pytest
import torch

from chiasm.core.generation import RepetitionDetection
from chiasm.planning.memory import SCORED_ROWS
from chiasm.v1 import common_pb2, llm_pb2
from chiasm_llm.front.repetition import RepetitionDetector
from chiasm_llm.rank.model.decoder import Decoder
from tests.support.in_process import services_in_process
from tests.support.pictures import picture, user, words
from tests.support.reference import Reference
from tests.support.submissions import TOLERANCE, Prompt, exchange


@pytest.fixture(
    scope="module", params=[("tiny-qwen3.5", 2, True), ("tiny-qwen3-vl", 1, False)], ids=str
)
def pair(request, write_checkpoint):
    shape, tp, overlap = request.param
    model = write_checkpoint(shape)
    with services_in_process(model, tp=tp, overlap=overlap, kv_cache_tokens=2048) as server:
        yield server, Reference(model)
        server.wait_until_idle()


def test_a_cached_prompt_with_pictures_is_scored_whole_in_bounded_pieces(pair, monkeypatch):
    server, reference = pair
    prompt = Prompt(reference, [user(picture(1, 90, 201), words(1, 1100), picture(2), "Why?")])
    exchange(server, prompt.submit())
    rows, logits = [], Decoder.logits
    monkeypatch.setattr(Decoder, "logits", lambda d, h: rows.append(len(h)) or logits(d, h))
    scored, plain = exchange(server, prompt.submit(prompt_logprobs=2), prompt.submit())
    assert (len(scored.scores), scored.cached) == (len(prompt.ids) - 1, 0)
    assert not plain.scores and plain.cached
    assert max(rows) == SCORED_ROWS
    prompt.check(scored)


def test_scores_come_once_though_requests_share_steps_and_are_preempted(pair):
    server, reference = pair
    prompts = [Prompt(reference, [user(words(20 + n, 296))]) for n in range(7)]
    before = server.load().preemptions
    answers = exchange(server, *(p.submit(80, prompt_logprobs=n) for n, p in enumerate(prompts)))
    assert server.load().preemptions > before
    for n, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        assert [len(entry.top_ids) for entry in answer.scores] == [n] * (len(prompt.ids) - 1)
        prompt.check(answer)


def test_chunks_of_one_token_are_scored(pair, monkeypatch):
    server, reference = pair
    monkeypatch.setattr(
        "chiasm_llm.scheduling.scheduler.Scheduler._chunk_size", lambda *_: (1, False)
    )
    prompt = Prompt(reference, [user("Hi")])
    single = llm_pb2.Submit(prompt_ids=[5], max_tokens=1, sampling={"prompt_logprobs": 1})
    scored, alone = exchange(server, prompt.submit(prompt_logprobs=1), single)
    assert len(scored.scores) == len(prompt.ids) - 1
    prompt.check(scored)
    assert not alone.scores and len(alone.ids) == 1


def test_labels_get_their_probabilities_and_bound_the_answer(pair):
    server, reference = pair
    prompt, labels = Prompt(reference, [user("Yes or no?")]), list(range(90, 60, -1))
    labelled, plain = exchange(
        server,
        prompt.submit(logprob_token_ids=labels, allowed_token_ids=labels[:4], logit_bias={9: 100}),
        prompt.submit(),
    )
    prompt.check(plain)
    expected = prompt.answer_logprobs(labelled)[:, labels]
    assert labelled.ids == [labels[best] for best in expected[:, :4].argmax(1)]
    assert all(update.logprobs.top_ids == labels for update in labelled.tokens)
    actual = torch.tensor([list(update.logprobs.top_logprobs) for update in labelled.tokens])
    assert (actual - expected).abs().max() < TOLERANCE


def looping(**fields):
    detection = {"max_pattern_size": 4, "min_count": 5}
    own = {"sampling": {"allowed_token_ids": [7]}, "repetition_detection": detection}
    return llm_pb2.Submit(prompt_ids=[7] * 9, max_tokens=50, **own | fields)


def test_a_loop_ends_an_answer_and_a_resumed_one_alike(pair):
    whole, resumed = exchange(pair[0], looping(), looping(output_ids=[7, 7]))
    assert (whole.ids, resumed.ids) == ([7] * 5, [7] * 3)
    assert whole.last.finish_reason == resumed.last.finish_reason
    assert whole.last.finish_reason == llm_pb2.FINISH_REASON_REPETITION


def test_bad_settings_are_refused_by_name(pair):
    cases = {
        "repetition_detection": looping(repetition_detection={"max_pattern_size": 4}),
        "allowed_token_ids": looping(sampling={"allowed_token_ids": [10**6]}),
        "logprob_token_ids holds": looping(sampling={"logprob_token_ids": [10**6]}),
        "logprob_token_ids is": looping(sampling={"logprob_token_ids": range(129)}),
        "prompt_logprobs is": looping(sampling={"prompt_logprobs": 21}),
        "output_ids": looping(sampling={"prompt_logprobs": 0}, output_ids=[1]),
    }
    for name, answer in zip(cases, exchange(pair[0], *cases.values()), strict=True):
        assert answer.last.error.code == common_pb2.ERROR_CODE_INVALID_REQUEST
        assert name in answer.last.error.message


def test_the_detector_agrees_with_the_definition():
    rng = random.Random(0)
    for _ in range(200):
        least, count = rng.randint(0, 3), rng.randint(2, 4)
        most, tokens = least + rng.randint(1, 3), []
        detector = RepetitionDetector(RepetitionDetection(most, least, count), [])
        for token in rng.choices(range(2), k=40):
            tokens.append(token)
            sizes = [size for size in range(least or 1, most + 1) if size * count <= len(tokens)]
            repeats = any(tokens[-size * count :] == tokens[-size:] * count for size in sizes)
            assert detector.add(token) == repeats
