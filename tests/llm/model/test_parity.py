"""The whole path, through the REST API, against transformers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.in_process import serving_in_process
from tests.support.pictures import picture, user, words
from tests.support.reference import Reference
from tests.support.servers import CPU_FLOAT32, serving

CACHE_TOKENS = 3584


@pytest.fixture(
    scope="module",
    params=[("tiny", 1), ("tiny", 2), ("tiny-6b", 1), ("tiny-6b", 3), ("tiny", "3-processes")],
    ids=lambda param: f"{param[0]}-tp{param[1]}",
)
def pair(request, write_checkpoint):
    shape, tp = request.param
    model = write_checkpoint(shape)
    # The feature buffer holds 8 tiles, so the largest picture passes through it in windows.
    if tp == "3-processes":
        limits = f"--kv-cache-tokens={CACHE_TOKENS}", "--feature-buffer-mib=1"
        started = serving(model, *CPU_FLOAT32, "--tp=3", *limits)
    else:
        started = serving_in_process(
            model, tp=tp, kv_cache_tokens=CACHE_TOKENS, feature_buffer_mib=1
        )
    with started as server:
        yield server, Reference(model)


def cached_tokens(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


CONVERSATIONS = {
    "text": [{"role": "user", "content": "Hello," + words(0, 150)}],
    "one tile": [user(picture(1), "What is this?")],
    "thirteen tiles": [user(picture(2, 640, 480), "And this?")],
    "shrunk": [user("Look:", picture(3, 1900, 950))],
    "several images and turns": [
        {"role": "system", "content": "Be brief."},
        user(picture(4), "and", picture(5, 150, 300), "differ how?"),
        {"role": "assistant", "content": "In shape."},
        user("And this one?", picture(6)),
    ],
}


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_answer_matches_with_the_prefix_cache_missed_and_hit(pair, name):
    server, reference = pair
    messages = CONVERSATIONS[name]
    missed, hit = server.chat(messages), server.chat(messages)
    assert cached_tokens(missed) < 16
    assert cached_tokens(hit) == hit.usage.prompt_tokens - 1
    reference.check(messages, missed)
    reference.check(messages, hit)


def test_second_question_about_a_picture_does_not_call_the_encoder(pair):
    server, reference = pair
    photo = picture(10, 300, 150)
    before = server.encoder_info().calls
    server.chat([user(photo, "What is this?")])
    assert server.encoder_info().calls == before + 1
    messages = [user(photo, "Which colours does it have?")]
    reply = server.chat(messages)
    assert server.encoder_info().calls == before + 1
    assert cached_tokens(reply) > 3 * 256
    reference.check(messages, reply)


def test_same_text_with_another_picture_is_another_prefix(pair):
    server, reference = pair
    server.chat([user(picture(20), "What is this?")])
    messages = [user(picture(21), "What is this?")]
    reply = server.chat(messages)
    assert cached_tokens(reply) < 16
    reference.check(messages, reply)


def test_concurrent_requests_match(pair):
    server, reference = pair
    conversations = [[user(words(n, 20 * n + 1))] for n in range(4)]
    conversations += [[user(picture(30 + n % 3), words(n, 5))] for n in range(5)]
    with ThreadPoolExecutor(len(conversations)) as pool:
        replies = list(pool.map(server.chat, conversations))
    for messages, reply in zip(conversations, replies, strict=True):
        reference.check(messages, reply)
    server.wait_until_idle()


def test_preempted_requests_match(pair):
    server, reference = pair
    # Eleven prompts of five blocks fill the cache, and each answer needs two more.
    conversations = [[user(picture(40 + n), words(n, 35))] for n in range(11)]
    before = server.load().preemptions
    with ThreadPoolExecutor(len(conversations)) as pool:
        replies = list(pool.map(lambda m: server.chat(m, max_tokens=90), conversations))
    assert server.load().preemptions > before
    for messages, reply in zip(conversations, replies, strict=True):
        reference.check(messages, reply)
    server.wait_until_idle()
