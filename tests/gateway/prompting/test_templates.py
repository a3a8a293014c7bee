"""Prompts against those that transformers writes from the same template and messages."""

import copy
import io
import json

import av
import numpy as np
import pytest
import transformers

from benchmarks import qwen
from chiasm.core.errors import ChiasmError
from chiasm.models.checkpoint import Checkpoint
from chiasm.options import GatewayOptions
from chiasm_gateway.api.openai.chat import ChatCompletions
from chiasm_gateway.generation.model import ServedModel
from tests.support import configs
from tests.support.gateways import prepared
from tests.support.media import numbered_frame, video_of, video_part
from tests.support.pictures import image_part, picture, user

FIRST, SECOND = picture(1, 333, 250), picture(2, 70, 500)
# Not in the order of the gateway's own fields.
TOOLS = [
    {
        "function": {
            "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
            "description": "天气 <b>",
            "name": "weather",
        },
        "type": "function",
    }
]
ARGUMENTS = {"city": "Köln\nSüd", "days": 3, "metric": True, "hours": [1, None]}
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
SYSTEM = {"role": "system", "content": " Be brief. "}
CHAT = [
    SYSTEM,
    user(FIRST, "Where is <|box_start|>(1,2)<|box_end|>?", " 你好 ", SECOND),
    {"role": "assistant", "content": "<think>\nOld\n</think>\n\nHere.", "reasoning_content": "Hm"},
    {"role": "user", "content": "And now?\n"},
]
CALLS = [
    user("Weather?"),
    {"role": "assistant", "content": "", "reasoning_content": "Ask.", "tool_calls": [CALL, CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "Rain"},
    {"role": "tool", "tool_call_id": "1", "content": user("Map:", FIRST)["content"]},
]
PREFILL = [user("Hi"), {"role": "assistant", "content": "It is "}]
CASES = [
    (CHAT, {}),
    (CHAT, {"chat_template_kwargs": {"enable_thinking": False, "add_vision_id": True}}),
    (CHAT, {"chat_template_kwargs": {"enable_thinking": True}, "add_generation_prompt": False}),
    ([SYSTEM, *CALLS], {"tools": TOOLS}),
    (CALLS, {"tools": TOOLS}),
    (PREFILL, {}),
    (PREFILL, {"continue_final_message": True, "add_generation_prompt": False}),
]
TEMPLATES = ["qwen2_5_vl", "qwen3_vl", "qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_8"]


def served(folder, **options):
    return ServedModel(Checkpoint.open(str(folder)), GatewayOptions(**options))


def job_for(model, messages, **fields):
    messages = copy.deepcopy(messages)
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"] = call["function"] | {"arguments": json.dumps(ARGUMENTS)}
    return prepared(model, ChatCompletions(model).parse({"messages": messages, **fields}))


def text_for(model, messages, **fields):
    return model.tokenizer.decode(job_for(model, messages, **fields).prompts[0].ids)


@pytest.fixture(scope="module")
def qwen_folder(write_checkpoint):
    return write_checkpoint("tiny-qwen3.5")


@pytest.fixture(scope="module")
def real(qwen_folder, tmp_path_factory):
    """The tiny Qwen with Qwen2's real vocabulary, and transformers' processor for it."""
    folder = tmp_path_factory.mktemp("real")
    tokenizer = transformers.Qwen2Tokenizer.from_pretrained(configs.shared("tokenizers/qwen2"))
    tokenizer.add_tokens([*qwen.SPECIAL, "<|box_start|>", "<|box_end|>"], special_tokens=True)
    tokenizer.add_tokens([*qwen.PLAIN, "<tool_response>", "</tool_response>"])
    processor = transformers.AutoProcessor.from_pretrained(qwen_folder)
    parts = (processor.image_processor, tokenizer, processor.video_processor)
    processor = transformers.Qwen3VLProcessor(*parts, chat_template="{{ messages }}")
    processor.save_pretrained(folder)
    config = json.loads((qwen_folder / "config.json").read_text())
    config["text_config"]["vocab_size"] = len(tokenizer)
    (folder / "config.json").write_text(json.dumps(config))
    return folder, processor


def reference_ids(processor, source, messages, fields):
    options = {"add_generation_prompt": True} | fields | fields.get("chat_template_kwargs", {})
    options.pop("chat_template_kwargs", None)
    text = processor.tokenizer.apply_chat_template(
        messages, chat_template=source, tokenize=False, **options
    )
    by_url = {image_part(image)["image_url"]["url"]: image for image in (FIRST, SECOND)}
    parts = (p for m in messages if isinstance(m["content"], list) for p in m["content"])
    images = [by_url[part["image_url"]["url"]] for part in parts if "image_url" in part]
    return list(processor(text=text, images=images or None)["input_ids"][0])


@pytest.mark.parametrize("name", TEMPLATES)
def test_qwens_own_templates_token_for_token(real, name):
    folder, processor = real
    file = configs.shared(f"qwen/{name}.jinja")
    model = served(folder, chat_template=str(file))
    for messages, fields in CASES:
        if "tools" not in fields or name != "qwen2_5_vl":
            expected = reference_ids(processor, file.read_text(), messages, fields)
            assert job_for(model, messages, **fields).prompts[0].ids == expected, fields
    syntax = {"qwen2_5_vl": None, "qwen3_vl": "json"}.get(name, "xml")
    assert model.renderer.template.tool_syntax == syntax
    thinks = {"qwen2_5_vl": "optional", "qwen3_vl": "optional", "qwen3_5_nothink": "none"}
    assert job_for(model, CHAT).thinking == thinks.get(name, "open")


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5_think"])
def test_a_videos_prompt_token_for_token(real, name):
    folder, processor = real
    file = configs.shared(f"qwen/{name}.jinja")
    video = video_of(map(numbered_frame, range(37)), rate=10)
    with av.open(io.BytesIO(video)) as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode()])
    messages = [user("Before", video_part(video), FIRST, "After")]
    as_theirs = [user("Before", {"type": "video"}, {"type": "image"}, "After")]
    variables = {"add_vision_id": True}
    text = processor.tokenizer.apply_chat_template(
        as_theirs,
        chat_template=file.read_text(),
        tokenize=False,
        add_generation_prompt=True,
        **variables,
    )
    metadata = [{"fps": 10, "total_num_frames": 37}]
    expected = processor(text=text, images=[FIRST], videos=[frames], video_metadata=metadata)
    job = job_for(served(folder, chat_template=str(file)), messages, chat_template_kwargs=variables)
    assert "Video 1" in text and job.prompts[0].ids == list(expected["input_ids"][0])


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_system_message_is_refused_or_dropped(qwen_folder, name):
    model = served(qwen_folder, chat_template=str(configs.shared(f"qwen/{name}.jinja")))
    first, second, third = ({"role": "developer", "content": f"Rule {n}."} for n in range(3))
    text = text_for(model, [first, second, user("Hi"), third])
    if name == "qwen2_5_vl":  # which shows each in its place
        assert text.count("<|im_start|>system") == 3 and text.index("Hi") < text.index("Rule 2.")
    else:
        joined = {"role": "system", "content": "Rule 0.\n\nRule 1.\n\nRule 2."}
        assert text == text_for(model, [joined, user("Hi")])


def test_a_call_that_was_cut_short_can_be_sent_back(qwen_folder):
    model = served(qwen_folder, chat_template=str(configs.shared("qwen/qwen3_5_think.jinja")))

    def ids_with(arguments):
        call = {"function": {"name": "weather", "arguments": arguments}}
        messages = [user("Hi"), {"role": "assistant", "tool_calls": [call]}, user("Go on.")]
        return prepared(model, ChatCompletions(model).parse({"messages": messages})).prompts[0].ids

    assert ids_with('{"days": 3, "city": "Kö') == ids_with('{"days": 3}') != ids_with("{}")
    assert ids_with("null") == ids_with("{") == ids_with("{}")
    with pytest.raises(ChiasmError, match="call of weather are not a JSON object"):
        ids_with("[1]")


def test_a_tools_type_may_be_left_out(qwen_folder):
    model = served(qwen_folder, chat_template=str(configs.shared("qwen/qwen3_5_think.jinja")))
    bare = {"function": {"name": "f"}}
    expected = text_for(model, [user("Hi")], tools=[{"type": "function"} | bare])
    assert text_for(model, [user("Hi")], tools=[bare]) == expected


def test_an_effort_becomes_the_nearest_that_the_template_takes(qwen_folder):
    model = served(qwen_folder, chat_template=str(configs.shared("qwen/qwen3_8.jinja")))
    for effort, expected in [("minimal", "set to low"), ("high", "set to xhigh"), ("max", "xhigh")]:
        assert expected in text_for(model, [user("Hi")], reasoning_effort=effort)


def test_cache_points_are_where_the_next_prompts_part(qwen_folder):
    model = served(qwen_folder, chat_template=str(configs.shared("qwen/qwen3_6.jinja")))
    (first,) = job_for(model, CHAT[:2]).prompts
    system, last = first.cache_points
    assert model.tokenizer.decode(first.ids[:system]) == "<|im_start|>system\nBe brief.<|im_end|>"
    assert model.tokenizer.decode(first.ids[last:]) == "\n<|im_start|>assistant\n<think>\n"
    assert job_for(model, CHAT).prompts[0].ids[:last] == first.ids[:last]
    assert len(job_for(model, CHAT[1:]).prompts[0].cache_points) == 1


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}{% generation %}{{ m.role }} {% endgeneration %}{% endfor %}",
        "{{ messages[0].content + '|' }}{% for p in messages[1].content %}{{ p.text }}{% endfor %}",
        "{{ messages[0].content }}{{ messages[-1].content | map(attribute='text') | join }}",
        "{{ messages | length }}{{ documents is none }}{{ tools is none }}",
    ],
)
def test_other_templates(tiny, reference, tmp_path, source):
    source = "{% if messages[0].role == 'system' %}" + source + "{% else %}"
    source += "{% for p in messages[0].content %}{{ p.text }}{% endfor %}{% endif %}"
    (file := tmp_path / "t.jinja").write_text(source)
    model, messages = served(tiny, chat_template=str(file)), [SYSTEM, user("One", "Two")]
    tokenizer = reference.processor.tokenizer
    expected = tokenizer.apply_chat_template(messages, chat_template=source, tokenize=False)
    assert text_for(model, messages) == expected
    assert text_for(model, [user(SYSTEM["content"]) | {"role": "system"}, messages[1]]) == expected


def shown(model, *parts):
    """The user's turn, with each picture as its number of tiles."""
    (prompt,) = job_for(model, [user(*parts)], max_dynamic_patch=2).prompts
    text = model.tokenizer.decode(prompt.ids).rpartition("user\n")[2].partition("<|im_end|>")[0]
    return text.replace("<IMG_CONTEXT>" * 256, "#").replace("<img>", "[").replace("</img>", "]")


def test_where_pictures_go_with_a_built_in_template(tiny):
    model, small, wide = served(tiny, chat_template="internvl2_5"), picture(0), picture(0, 99, 40)
    assert shown(model, "1: <image>\n2: <image>\n?", small, wide) == "1: [#]\n2: [###]\n?"
    assert shown(model, "An <image> tag?", small, wide) == "[#]\n[###]\nAn <image> tag?"
    assert shown(model, "An <image> tag?") == "An <image> tag?"
    assert shown(model, "A", small, "B", wide) == "A[#]\nB[###]\n"
    assert shown(model, "Part one.", "Part two.") == "Part one.\nPart two."
    assert text_for(model, PREFILL, continue_final_message=True).endswith("assistant\nIt is ")


def test_tags_get_the_markers_that_qwens_template_writes(qwen_folder):
    model = served(qwen_folder)
    assert text_for(model, [user("A<image>B", FIRST)]) == text_for(model, [user("A", FIRST, "B")])


def test_truncation_never_cuts_a_picture(tiny):
    model, messages = served(tiny), [user(picture(0), "Between", picture(1), "End")]
    (whole,) = job_for(model, messages).prompts
    first, second = whole.spans
    after_first = len(whole.ids) - first.position - first.length
    for keep, kept, pictures in [(5, 5, 0), (after_first + 9, after_first, 1), (9999, None, 2)]:
        (prompt,) = job_for(model, messages, truncate_prompt_tokens=keep).prompts
        assert prompt.ids == whole.ids[-(kept or len(whole.ids)) :]
        assert prompt.images == whole.images[2 - pictures :]
        assert [span.image for span in prompt.spans] == list(range(pictures))
    (cut,) = job_for(model, messages, truncate_prompt_tokens=after_first).prompts[0].spans
    assert after_first - cut.position == len(whole.ids) - second.position
