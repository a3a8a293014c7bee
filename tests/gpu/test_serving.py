"""The fast path (Triton, CUDA graphs, overlap, NCCL) against transformers and the plain path."""

import contextlib
import json

import pytest
import torch

from tests.support.pictures import file_of, picture, user
from tests.support.precision import CONVERSATIONS, ask_all, assert_error_within_twice_transformers
from tests.support.reference import tokens_of
from tests.support.servers import Server, error_of

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def servers(write_checkpoint, tiny):
    """Started together, because each spends most of its start-up compiling on one core."""
    second = f"cuda:{min(1, torch.cuda.device_count() - 1)}"
    float32 = "--dtype=float32", "--kv-cache-tokens=4096"
    commands = {
        "graphs": (tiny, *float32),
        "eager": (tiny, *float32, "--eager-mode"),
        "tp2": (tiny, *float32, "--tp=2", f"--device=cuda:0,{second}"),
        "1b": (write_checkpoint("1b"), "--kv-cache-tokens=16384"),
        "6b-float16": (write_checkpoint("tiny-6b"), "--dtype=float16", "--kv-cache-tokens=8192"),
    }
    with contextlib.ExitStack() as stack:
        started = {name: stack.enter_context(Server(*args)) for name, args in commands.items()}
        yield lambda name: _ready(started[name], graphs=name != "eager")


def _ready(server, graphs):
    server.wait_until(server.healthy)
    assert "falls back" not in server.log
    assert f"CUDA graphs are {'on' if graphs else 'off'}" in server.log
    return server


def assert_same_answers(replies, others):
    """The same tokens and log-probabilities, up to the first near-tie."""
    for reply, other in zip(replies, others, strict=True):
        entries = (r.choices[0].logprobs.content for r in (reply, other))
        for ours, theirs in zip(*entries, strict=True):
            assert ours.logprob == pytest.approx(theirs.logprob, abs=2e-3)
            if ours.top_logprobs[0].logprob - ours.top_logprobs[1].logprob < 2e-3:
                break
            assert ours.bytes == theirs.bytes


def test_float32_matches_transformers_with_the_prefix_cache_missed_and_hit(servers, reference):
    for _ in range(2):
        for messages, reply in zip(CONVERSATIONS, ask_all(servers("graphs")), strict=True):
            reference.check(messages, reply)


def test_an_idle_server_starts_on_the_top_of_a_jpeg(servers, reference):
    server, data = servers("graphs"), file_of(picture(5, 1600, 900), "JPEG")
    broken = [user(data[: len(data) * 9 // 10], "Hi")]
    status, code, message = error_of(lambda: server.chat(broken))
    assert (status, code) == (400, "invalid_image") and "truncated" in message
    server.wait_until_idle()
    reference.check([user(data, "Hi")], server.chat([user(data, "Hi")]))


def test_preemption_with_overlapping_steps(servers, reference):
    server = servers("graphs")
    replies = ask_all(server, max_tokens=400)
    assert server.load().preemptions > 0
    for messages, reply in zip(CONVERSATIONS, replies, strict=True):
        reference.check(messages, reply)
    server.wait_until_idle()


@pytest.mark.parametrize("other", ["eager", "tp2"])
def test_same_answers_as_one_rank_with_graphs(servers, other):
    assert_same_answers(ask_all(servers("graphs")), ask_all(servers(other)))


def test_seeded_samples_are_the_same_alone_and_in_a_batch(servers):
    options = {"temperature": 1, "top_p": 0.9, "seed": 7, "extra_body": {"top_k": 50}}
    alone = servers("eager").chat(CONVERSATIONS[0], **options)
    assert tokens_of(ask_all(servers("graphs"), **options)[0]) == tokens_of(alone)


def test_penalties_see_the_token_of_the_step_in_flight(servers):
    extra = {"repetition_penalty": 1.5, "min_tokens": 4}
    options = {"frequency_penalty": 2, "logit_bias": {300: 9}, "max_tokens": 24}
    plain, overlapped = (
        servers(name).chat(CONVERSATIONS[0], extra_body=extra, **options)
        for name in ("eager", "graphs")
    )
    assert tokens_of(plain) == tokens_of(overlapped)
    assert tokens_of(plain) != tokens_of(servers("eager").chat(CONVERSATIONS[0], max_tokens=24))


@pytest.mark.parametrize("name", ["graphs", "tp2"])
def test_a_grammar_holds_with_overlapping_steps(servers, name):
    fields = {"kind": {"enum": ["cat", "dog"]}, "seen": {"type": "boolean"}}
    schema = {"properties": fields, "required": list(fields), "additionalProperties": False}
    output = {"name": "animal", "schema": schema | {"type": "object"}}
    replies = ask_all(
        servers(name),
        response_format={"type": "json_schema", "json_schema": output},
        max_tokens=200,
        temperature=1,
        extra_body={"ignore_eos": False},
    )
    for reply in replies:
        answer = json.loads(reply.choices[0].message.content)
        assert answer["kind"] in ("cat", "dog") and isinstance(answer["seen"], bool)


@pytest.mark.parametrize(
    "name, shape, dtype", [("1b", "1b", torch.bfloat16), ("6b-float16", "tiny-6b", torch.float16)]
)
def test_16_bits_err_at_most_twice_as_much_as_transformers(
    servers, write_checkpoint, name, shape, dtype
):
    assert_error_within_twice_transformers(write_checkpoint(shape), dtype, ask_all(servers(name)))
