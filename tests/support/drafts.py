"""Requests that exercise speculation, and their comparison with answers made without it."""

import random

import pytest

from chiasm.v1 import llm_pb2
from tests.support.submissions import exchange

# Its forced parts are longer than a token, so that the grammar has something to draft.
GRAMMAR = 'start: (" abab cdcd efef ghgh" /[a-h]{1,3}/ " hgfe dcba " /[0-9]/)~4'
STOP = 1
# With few tokens to choose from, answers repeat them, and penalties and bans have work to do.
FEW = list(range(300, 306))
SAMPLINGS = {
    "greedy": {},
    "sampled": {"temperature": 1, "top_p": 0.9, "top_k": 50},
    "penalties": {
        "allowed_token_ids": FEW,
        "frequency_penalty": 0.7,
        "presence_penalty": 0.4,
        "repetition_penalty": 1.3,
    },
    "bans": {
        "temperature": 2,
        "logit_bias": dict.fromkeys(FEW, 30),
        "banned_sequences": [{"ids": [FEW[0], a, b]} for a in FEW for b in FEW[1:4]]
        + [{"ids": [token, token]} for token in FEW],
    },
    "min_tokens": {"min_tokens": 21, "logit_bias": {STOP: 50}},
    "grammar": {"temperature": 1, "grammar": GRAMMAR},
}


def submits(prompt, max_tokens=40, **fields):
    """One for each way of sampling. `prompt` is a `Prompt`."""
    made = [prompt.submit(max_tokens, seed=7, **sampling) for sampling in SAMPLINGS.values()]
    for submit in made:
        submit.MergeFrom(llm_pb2.Submit(stop_token_ids=[STOP], **fields))
    return made


def edited(ids, seed):
    """With a token replaced, inserted or deleted after every few."""
    rng, result, rest = random.Random(seed), [], list(ids)
    while rest:
        kept = rng.randint(4, 12)
        wrong, skipped = rng.choice([(1, 1), (1, 1), (2, 0), (0, 2)])
        result += rest[:kept] + rng.choices(range(400, 500), k=wrong)
        del rest[: kept + skipped]
    return result


def predicting(submits, answers):
    """The same requests, each with its own answer, edited, for a prediction."""
    made = [llm_pb2.Submit(prediction_ids=edited(a.ids, n)) for n, a in enumerate(answers)]
    for own, submit in zip(made, submits, strict=True):
        own.MergeFrom(submit)
    return made


def assert_same(answers, expected, tolerance=1e-3):
    for answer, other in zip(answers, expected, strict=True):
        assert answer.last.finish_reason == other.last.finish_reason != 0, answer.last
        assert answer.ids == other.ids
        for ours, theirs in zip(answer.tokens, other.tokens, strict=True):
            values = ([u.logprobs.logprob, *u.logprobs.top_logprobs] for u in (ours, theirs))
            assert next(values) == pytest.approx(next(values), abs=tolerance)


def accepted(answer):
    return sum(update.accepted_prediction_tokens for update in answer.tokens)


def rejected(answer):
    return sum(update.rejected_prediction_tokens for update in answer.tokens)


def check_predictions(server, requests, expected):
    """Each request alone, where drafts are longest, and then all together."""
    requests = predicting(requests, expected)
    alone = [exchange(server, request)[0] for request in requests]
    assert_same(alone, expected)
    assert all(map(accepted, alone)) and all(map(rejected, alone))
    together = exchange(server, *requests)
    assert_same(together, expected)
    assert any(map(accepted, together))
