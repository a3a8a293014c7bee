"""The prefix cache of a model with recurrent state, through a whole server."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.pictures import picture, user, words
from tests.support.servers import CPU_FLOAT32, NO_CANARY, serving

CACHE_TOKENS = 2048
SYSTEM = {"role": "system", "content": words(1, 40)}
_salts = itertools.count()


@pytest.fixture(scope="module")
def hybrid(write_checkpoint):
    options = *CPU_FLOAT32, NO_CANARY, f"--kv-cache-tokens={CACHE_TOKENS}"
    with serving(write_checkpoint("tiny-qwen3.5"), *options) as server:
        yield server
        server.wait_until_idle()


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def check(server, messages, reply):
    """Asserts that the reply is the one that the same messages get alone, and without a hit."""
    salt = {"cache_salt": f"alone {next(_salts)}"}
    alone = server.chat(messages, max_tokens=reply.usage.completion_tokens, extra_body=salt)
    assert cached(alone) == 0
    ours, theirs = (each.choices[0].logprobs.content for each in (reply, alone))
    assert [entry.bytes for entry in ours] == [entry.bytes for entry in theirs]
    assert [e.logprob for e in ours] == pytest.approx([e.logprob for e in theirs], abs=1e-3)


def test_each_likely_repeat_hits_at_once(hybrid):
    photo = picture(0, 300, 200)
    opening = [SYSTEM, user(photo, words(2, 10))]
    repeats = {
        "prompt": opening,
        "next turn": [*opening, {"role": "assistant", "content": "Well."}, user("Why?")],
        "picture": [SYSTEM, user(photo, words(3, 10))],
        "system prompt": [SYSTEM, user(picture(1, 200, 300), words(4, 10))],
    }
    usage = hybrid.chat(opening).usage
    replies = {name: hybrid.chat(messages) for name, messages in repeats.items()}
    hits = {name: cached(reply) for name, reply in replies.items()}
    assert hits["prompt"] == usage.prompt_tokens - 1
    assert 40 <= hits["system prompt"] < hits["picture"] - usage.prompt_tokens_details.image_tokens
    assert hits["picture"] + 10 <= hits["next turn"] == hits["prompt"]
    for name, messages in repeats.items():
        check(hybrid, messages, replies[name])


def test_a_burst_about_one_picture_computes_it_once(hybrid):
    questions = [[user(picture(2, 400, 300), words(10 + n, 5))] for n in range(6)]
    calls = hybrid.encoder_info().calls
    with ThreadPoolExecutor(len(questions)) as pool:
        replies = list(pool.map(hybrid.chat, questions))
    assert hybrid.encoder_info().calls == calls + 1
    rows = replies[0].usage.prompt_tokens_details.image_tokens
    assert sorted(cached(reply) > rows for reply in replies) == [False] + [True] * 5
    for messages, reply in zip(questions, replies, strict=True):
        check(hybrid, messages, reply)


def test_preempted_answers_go_on_unchanged(hybrid):
    questions = [[user(picture(20 + n), words(20 + n, 30))] for n in range(8)]
    with ThreadPoolExecutor(len(questions)) as pool:
        replies = list(pool.map(lambda messages: hybrid.chat(messages, max_tokens=90), questions))
    assert hybrid.load().preemptions
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, itertools.repeat(hybrid), questions, replies))
