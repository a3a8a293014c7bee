"""What the gateway sends to replicas, and which of them may continue an answer."""

import contextlib

import openai
import pytest

from tests.support.gateways import ask, gateway_in_process
from tests.support.pictures import file_of, picture, user
from tests.support.scripted_llm import ScriptedLlm
from tests.support.servers import eventually

# Decoders stop at a JPEG's end marker.
LARGE_FILE = file_of(picture(0), "JPEG") + bytes(3 << 20)


def test_the_files_of_many_choices_cross_once(scripted):
    scripted.llm.say("Hi")
    assert len(ask(scripted, [user(LARGE_FILE)], n=20).choices) == 20
    (share_id,) = {submit.shared_images for submit in scripted.llm.submits}
    eventually(lambda: scripted.llm.cancelled == [share_id])
    assert 1 << 20 <= scripted.llm.image_bytes <= len(LARGE_FILE)


def test_128_choices_about_33_mib_of_pictures(server):
    messages = [user(LARGE_FILE + bytes(30 << 20), "Hi")]
    choices = ask(server, messages, n=128, max_tokens=1).choices
    alone = ask(server, [user(LARGE_FILE, "Hi")], max_tokens=1).choices[0].token_ids
    assert [choice.token_ids for choice in choices] == [alone] * 128
    server.wait_until_idle()


@pytest.mark.parametrize("other_weights", ["a", "b"])
def test_a_stream_resumes_only_on_the_same_weights(tiny, other_weights):
    with contextlib.ExitStack() as stack:
        llms = [stack.enter_context(ScriptedLlm(tiny, weights=w)) for w in ("a", other_weights)]
        targets = ",".join(llm.address for llm in llms)
        gateway = stack.enter_context(gateway_in_process(tiny, targets))
        eventually(lambda: "llms_up 2.0" in gateway.http.get("/metrics").text)
        for llm in llms:
            llm.say("Hello.")
            llm.hold = 2
        chunks = ask(gateway, [user("Hi")], stream=True, prompt_logprobs=0)
        first, second = sorted(llms, key=lambda llm: not llm.submits)
        second.hold = None
        first.stop()
        if other_weights == "a":
            assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "Hello."
            assert len(second.submits[0].output_ids) == 2
            assert not second.submits[0].sampling.HasField("prompt_logprobs")
        else:
            with pytest.raises(openai.APIError, match="other weights"):
                list(chunks)
            assert not second.submits
