"""Responses and Anthropic's Messages through their own SDKs, against chat completions."""

import base64
import json

import anthropic
import openai
import pydantic
import pytest

from tests.support.gateways import gateway_in_process, prompt_ids
from tests.support.pictures import file_of, image_part, picture, user
from tests.support.scripted_llm import ScriptedLlm, scripted_gateway

FILE = file_of(picture(0))
URL = image_part(FILE)["image_url"]["url"]
SOURCE = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(FILE).decode()}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "f", "description": "Weather.", "parameters": PARAMETERS}
CALL = "<tool_call>\n<function=f>\n<parameter=city>\nKöln\n</parameter>\n</function>\n</tool_call>"
ANSWER = f"Hm\n</think>\n\nLet me see.\n\n{CALL}\n{CALL}"
MADE = {"id": "1", "function": {"name": "f", "arguments": '{"city": "Köln"}'}}
# The conversation that both dialects must arrive at.
CHAT = [
    {"role": "system", "content": "Be brief."},
    user(FILE, "Hi"),
    {"role": "assistant", "content": "Let me see.", "reasoning": "Hm", "tool_calls": [MADE] * 2},
    {"role": "tool", "content": "Rain"},
    user(FILE) | {"role": "tool"},
]


class Caption(pydantic.BaseModel):
    indoors: bool


def claude(gateway, key="none"):
    return anthropic.Anthropic(base_url=gateway.url, api_key=key, max_retries=0, timeout=60)


def assert_same_prompt_as_chat(gateway):
    ids = list(gateway.llm.submits[-1].prompt_ids)
    assert ids == prompt_ids(gateway, CHAT, tools=[{"type": "function", "function": FUNCTION}])


@pytest.mark.parametrize("streamed", [False, True])
def test_a_responses_tool_loop(scripted, streamed):
    parts = [{"type": "input_image", "image_url": URL}, {"type": "input_text", "text": "Hi"}]
    items = [{"role": "user", "content": parts}]
    request = {
        "model": "m",
        "instructions": "Be brief.",
        "tools": [FUNCTION | {"type": "function"}],
    }
    scripted.llm.say(ANSWER)
    if streamed:
        with scripted.client.responses.stream(input=items, **request) as stream:
            events = list(stream)
            response = stream.get_final_response()
        assert [event.sequence_number for event in events] == list(range(len(events)))
        done = [e.item.id for e in events if e.type == "response.output_item.done"]
        assert done == [item.id for item in response.output]
        texts = [e.delta for e in events if e.type == "response.output_text.delta"]
        assert "".join(texts) == "Let me see."
    else:
        response = scripted.client.responses.create(input=items, **request)
        openai.types.responses.Response.model_validate(response.to_dict())
    reasoning, _, *calls = response.output
    assert (reasoning.content[0].text, response.output_text) == ("Hm", "Let me see.")
    assert [(c.name, json.loads(c.arguments)) for c in calls] == [("f", {"city": "Köln"})] * 2
    assert response.status == "completed"
    assert response.usage.output_tokens_details.reasoning_tokens == 3

    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": output}
        for call, output in zip(calls, ["Rain", parts[:1]], strict=True)
    ]
    scripted.client.responses.create(input=items + response.output + results, **request)
    assert_same_prompt_as_chat(scripted)


def test_summaries_stand_for_reasoning_that_is_not_sent(scripted):
    def item(summaries, *thoughts):
        summary = [{"type": "summary_text", "text": text} for text in summaries]
        content = [{"type": "reasoning_text", "text": text} for text in thoughts]
        return {"type": "reasoning", "summary": summary, "content": content}

    items = [item("ab"), item("c", "d"), item("") | {"encrypted_content": "e"}]
    items = [{"role": "user", "content": "Hi"}, *items, {"role": "assistant", "content": "So"}]
    scripted.llm.say("Hello.")
    reply = scripted.client.responses.with_raw_response.create(model="m", input=items)
    assert "<think>a\n\nb\n\nd</think>So" in scripted.llm.prompt
    assert reply.headers["chiasm-ignored-fields"] == "input[].encrypted_content"


def test_a_parsed_and_a_cut_response(scripted):
    scripted.llm.say('{"indoors": true}')
    request = {"model": "m", "input": "Hi", "reasoning": {"effort": "none"}}
    parsed = scripted.client.responses.parse(text_format=Caption, **request).output_parsed
    assert (
        parsed == Caption(indoors=True) and "indoors" in scripted.llm.submits[-1].sampling.grammar
    )
    cut = scripted.client.responses.create(max_output_tokens=2, **request)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


@pytest.mark.parametrize(
    "fields, remedy",
    [
        ({"previous_response_id": "resp_1"}, "Send the earlier"),
        ({"tools": [{"type": "web_search"}]}, "Offer it as a function"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "send the item itself"),
    ],
)
def test_what_responses_would_have_to_store_or_host(scripted, fields, remedy):
    with pytest.raises(openai.BadRequestError, match=remedy):
        scripted.client.responses.create(**{"model": "m", "input": "Hi"} | fields)


@pytest.mark.parametrize("streamed", [False, True])
def test_an_anthropic_tool_loop(scripted, streamed):
    blocks = [{"type": "image", "source": SOURCE}, {"type": "text", "text": "Hi"}]
    messages, client = [{"role": "user", "content": blocks}], claude(scripted)
    tool = {"name": "f", "description": "Weather.", "input_schema": PARAMETERS}
    request = {"model": "m", "system": "Be brief.", "tools": [tool]}
    scripted.llm.say(ANSWER)
    if streamed:
        with client.messages.stream(messages=messages, max_tokens=999, **request) as stream:
            assert "".join(stream.text_stream) == "Let me see."
            reply = stream.get_final_message()
    else:
        reply = client.messages.create(messages=messages, max_tokens=999, **request)
        anthropic.types.Message.model_validate(reply.to_dict())
    thinking, text, *calls = reply.content
    assert (thinking.thinking, text.text, reply.stop_reason) == ("Hm", "Let me see.", "tool_use")
    assert [(call.name, call.input) for call in calls] == [("f", {"city": "Köln"})] * 2
    counted = client.messages.count_tokens(messages=messages, **request).input_tokens
    assert counted == reply.usage.input_tokens > 256
    assert reply.usage.output_tokens == len(scripted.llm.tokenizer.encode([ANSWER])) + 1

    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": content}
        for call, content in zip(calls, ["Rain", blocks[:1]], strict=True)
    ]
    messages += [{"role": "assistant", "content": reply.content}, user(*results)]
    client.messages.create(messages=messages, max_tokens=999, **request)
    assert_same_prompt_as_chat(scripted)


@pytest.mark.parametrize("content", ["Denied", [{"type": "text", "text": "Denied"}]])
@pytest.mark.parametrize("is_error", [True, False])
def test_the_model_is_told_that_a_tool_failed(scripted, content, is_error):
    result = {"type": "tool_result", "tool_use_id": "1", "content": content, "is_error": is_error}
    scripted.llm.say("Hello.")
    claude(scripted).messages.create(model="m", max_tokens=9, messages=[user("Hi"), user(result)])
    assert "tool\n" + "The tool call failed.\n" * is_error + "Denied" in scripted.llm.prompt


def test_anthropics_settings(scripted):
    request, client = {"model": "m", "max_tokens": 99, "messages": [user("Hi")]}, claude(scripted)
    scripted.llm.say("abcdef" * 99, '{"indoors": false}')
    budget = {"type": "enabled", "budget_tokens": 2}
    reply = client.messages.parse(output_format=Caption, thinking=budget, **request)
    assert (reply.content[0].thinking, reply.parsed_output) == ("ab", Caption(indoors=False))
    scripted.llm.say("blue. And")
    request["messages"].append({"role": "assistant", "content": "It is"})
    reply = client.messages.create(stop_sequences=["."], **request)
    assert scripted.llm.prompt.endswith("It is") and reply.content[0].text == "blue"
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", ".")


def test_claude_codes_billing_block_stays_out_of_the_prompt(scripted):
    texts = ["x-anthropic-billing-header: cc_version=2.1; cch=1a2b3;", "Be brief."]
    system = [{"type": "text", "text": text} for text in texts]
    scripted.llm.say("Hello.")
    claude(scripted).messages.create(model="m", max_tokens=9, system=system, messages=[user("Hi")])
    assert list(scripted.llm.submits[-1].prompt_ids) == prompt_ids(scripted, [CHAT[0], user("Hi")])


def test_anthropics_key_header_and_errors(tiny):
    request = {"model": "tiny", "max_tokens": 9, "messages": [user("Hi")]}
    with scripted_gateway(tiny, api_keys="sesame") as gateway:
        assert claude(gateway, "sesame").messages.create(**request).content[0].text == "Hello."
        for key, model, kind in [("a", "tiny", "authentication"), ("sesame", "a", "not_found")]:
            with pytest.raises(anthropic.APIStatusError) as caught:
                claude(gateway, key).messages.create(**request | {"model": model})
            body = caught.value.body
            assert (body["type"], body["error"]["type"]) == ("error", f"{kind}_error")


def test_a_failure_inside_a_stream_is_raised_by_both_sdks(tiny):
    with ScriptedLlm(tiny) as llm, gateway_in_process(tiny, llm.address) as gateway:
        llm.hold, request = 2, {"model": "tiny", "stream": True}
        streams = [
            gateway.client.responses.create(input="Hi", **request),
            claude(gateway).messages.create(messages=[user("Hi")], max_tokens=99, **request),
        ]
        llm.stop()
        for stream, error in zip(streams, [openai.APIError, anthropic.APIError], strict=True):
            with pytest.raises(error, match="was lost"):
                list(stream)
