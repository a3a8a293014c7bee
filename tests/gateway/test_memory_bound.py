"""The gateway's resident memory under legal requests that are as costly as they can be."""

import collections
import json
import random
import re
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from chiasm.models.tokenizer import Tokenizer
from tests.support.gateways import ask, refusal
from tests.support.pictures import file_of, picture, user, words
from tests.support.scripted_llm import ScriptedLlm, scripted_gateway
from tests.support.servers import Gateway

MIB = 1 << 20
BOUND_MIB = 344


def status_mib(process, name):
    status = Path(f"/proc/{process.popen.pid}/status").read_text()
    return int(re.search(rf"{name}:\s+(\d+)", status)[1]) / 1024


def costly_bodies():
    """Each takes a large share of the bound in a way of its own."""
    hi, file = [user("Hi")], file_of(picture(0), "JPEG")
    return {
        "picture": {"messages": [user(file + bytes(6 * MIB), "🐈")], "max_tokens": 1},
        "text that cannot fit": {"messages": [user("a b," * 20 + "ab " * 1_300_000)]},
        "text to truncate": {
            "messages": [user("a1" * 150_000)],
            "truncate_prompt_tokens": 100,
            "max_tokens": 1,
        },
        "values": {"messages": hi, "unknown": [{}] * 80_000, "max_tokens": 1},
        "messages": {"messages": [{"role": "user"}] * 10_000},
        "reply": {"messages": hi, "n": 32, "logprobs": True, "top_logprobs": 20, "max_tokens": 100},
    }


def test_a_seeded_mix_stays_within_the_bound(tiny):
    bodies = {name: json.dumps(body).encode() for name, body in costly_bodies().items()}
    names = random.Random(0).choices(list(bodies), [6, 2, 1, 1, 1, 1], k=72)
    with (
        ScriptedLlm(tiny) as llm,
        Gateway(
            "chiasm_gateway", tiny, f"--llm={llm.address}", f"--request-memory-mib={BOUND_MIB}"
        ) as gateway,
        ThreadPoolExecutor(36) as pool,
    ):
        gateway.wait_until(gateway.healthy)
        llm.say(words(0, 100))
        idle_mib = status_mib(gateway, "VmRSS")
        # The cap counts address space that is only reserved too, such as the threads' stacks.
        cap = int(status_mib(gateway, "VmData") + BOUND_MIB + 512) * MIB
        resource.prlimit(gateway.popen.pid, resource.RLIMIT_DATA, (cap, cap))

        def outcome(name):
            response = gateway.http.post("/v1/chat/completions", content=bodies[name])
            return response.json().get("error", {}).get("code", "ok")

        crowded = collections.Counter(zip(names, pool.map(outcome, names), strict=True))
        alone = {name: outcome(name) for name in bodies}
        grown_mib = status_mib(gateway, "VmHWM") - idle_mib
    print(f"From {idle_mib:.0f} MiB, it grew by {grown_mib:.0f} MiB.", crowded)
    too_long = dict.fromkeys(["text that cannot fit", "messages"], "context_length_exceeded")
    assert alone == dict.fromkeys(bodies, "ok") | too_long
    assert all(code in (alone[name], "overloaded") for name, code in crowded)
    assert grown_mib < BOUND_MIB


def test_text_that_cannot_fit_is_never_tokenized_whole(scripted, monkeypatch):
    sizes, encode = [], Tokenizer.encode

    def counting(self, pieces):
        sizes.append(sum(len(piece) for piece in pieces if isinstance(piece, str)))
        return encode(self, pieces)

    monkeypatch.setattr(Tokenizer, "encode", counting)
    status, code, message = refusal(scripted, [user("ab " * 1_333_000)])
    assert (status, code) == (400, "context_length_exceeded")
    assert message.startswith("This model's maximum context length is 8192 tokens.")
    assert 8192 < sum(sizes) < 3 * 8192


def test_a_reply_counts_against_the_bound(tiny):
    with scripted_gateway(tiny, request_memory_mib=64) as gateway:
        gateway.llm.say(words(0, 400))
        fields = {"n": 20, "top_logprobs": 20, "max_tokens": 400}
        status, _, message = refusal(gateway, [user("Hi")], **fields)
        assert status == 413 and "with its reply" in message
        assert ask(gateway, [user("Hi")], **fields | {"n": 1}).usage.completion_tokens == 400


def test_a_prompts_scores_count_against_the_bound(tiny):
    with scripted_gateway(tiny, request_memory_mib=64) as gateway:
        messages = [user(words(0, 5000))]
        status, _, message = refusal(gateway, messages, extra_body={"prompt_logprobs": 20})
        assert status == 413 and "with its reply" in message
        reply = ask(gateway, messages, prompt_logprobs=0)
        assert len(reply.prompt_logprobs) == reply.usage.prompt_tokens
