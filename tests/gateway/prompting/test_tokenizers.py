"""Prompts and ids on the real tokenizers, against SentencePiece and transformers."""

import functools
import json
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import transformers
from tokenizers import Tokenizer, pre_tokenizers

from chiasm.core.errors import FatalError
from chiasm.core.generation import ImageLimits
from chiasm.models import describe
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.media import MediaPlanner
from chiasm.models.tokenizer import load_tokenizer
from chiasm_gateway.media.parts import MediaPart
from chiasm_gateway.prompting.control_tokens import ControlTokens
from chiasm_gateway.prompting.conversation import Conversation, Message
from chiasm_gateway.prompting.prompt import PromptEncoder
from chiasm_gateway.prompting.rendering import Renderer
from chiasm_gateway.prompting.template import ChatTemplate
from tests.support import configs, published, vocabularies
from tests.support.families import INTERNVL2
from tests.support.pictures import file_of, picture

PICTURE = MediaPart(file_of(picture(0)))
IMAGE = f"<img>{'<IMG_CONTEXT>' * 256}</img>"
FIRST, ANSWER = "What's in these  2 pictures?\n", "一只猫 🐈，and a dog."
SECOND = " 请框出<ref>the cat</ref>, naïve 12345!"
CONVERSATION = [
    Message("user", [PICTURE, PICTURE, FIRST]),
    Message("assistant", [ANSWER]),
    Message("user", [SECOND, PICTURE]),
]
CHATML = (
    f"<|im_start|>system\n{INTERNVL2}<|im_end|><|im_start|>user\n{IMAGE}\n{IMAGE}\n{FIRST}<|im_end|>"
    f"<|im_start|>assistant\n{ANSWER}<|im_end|><|im_start|>user\n{IMAGE}\n{SECOND}<|im_end|>"
    "<|im_start|>assistant\n"
)
PHI3 = (
    f"<|system|>\n{INTERNVL2}<|end|><|user|>\n{IMAGE}\n{IMAGE}\n{FIRST}<|end|>"
    f"<|assistant|>\n{ANSWER}<|end|><|user|>\n{IMAGE}\n{SECOND}<|end|><|assistant|>\n"
)
MODELS = {"internlm2": "InternVL2-2B", "phi3": "InternVL2-4B", "qwen2": "InternVL2-1B"}


def prompt_of(folder, messages):
    checkpoint = Checkpoint.open(str(folder))
    spec = describe(checkpoint)
    controls = ControlTokens(tokenizer := tokenizer_of(folder))
    renderer = Renderer(spec, ChatTemplate.of(checkpoint, spec, None), controls)
    rendered = renderer.render(Conversation(messages))
    planner = MediaPlanner(spec.vision, workers=None)
    files = [planner.plan(part.source, ImageLimits(), part.selection) for part in rendered.files]
    labels = [part.label(number) for number, part in enumerate(rendered.files, 1)]
    return PromptEncoder(spec, tokenizer, controls, []).encode(rendered, files, labels)


@functools.cache
def tokenizer_of(folder):
    return load_tokenizer(Checkpoint.open(str(folder)))


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    @functools.cache
    def folder_of(name):
        folder = tmp_path_factory.mktemp(name)
        for file in configs.shared(f"tokenizers/{name}").iterdir():
            shutil.copyfile(file, folder / file.name)
        published.write_json(folder / "config.json", configs.published(MODELS[name]))
        return folder

    return folder_of


@functools.cache
def reference_of(folder):
    if (folder / "tokenizer.model").exists():
        return functools.partial(vocabularies.by_sentencepiece, folder)
    return transformers.Qwen2Tokenizer.from_pretrained(folder).encode


@pytest.mark.parametrize(
    "name, prompt", [("internlm2", CHATML), ("phi3", PHI3), ("qwen2", CHATML)], ids=MODELS
)
def test_a_conversation_in_two_languages(real, name, prompt):
    assert prompt_of(real(name), CONVERSATION).ids == reference_of(real(name))(prompt)


@pytest.mark.parametrize("name", MODELS)
def test_random_text_encodes_as_the_reference_and_decodes_without_loss(real, name):
    rng, tokenizer = random.Random(0), tokenizer_of(real(name))
    words = [
        " ",
        "  ",
        "\n",
        "\t",
        "'ll",
        "The",
        " cat",
        "你好",
        "。",
        "2024",
        "é",
        "🐈",
        "\u3000",
        "<box>",
    ]
    text = "a" + "".join(rng.choices(words, k=3000))
    ids = tokenizer.encode([text])
    assert tokenizer.prefix + ids == reference_of(real(name))(text)
    assert b"".join(map(tokenizer.bytes_of, ids)).decode() == " " * tokenizer.adds_space + text
    assert tokenizer.adds_space == (name == "phi3")
    assert tokenizer.bytes_of(200_000) == b""


def without_repeats(ids, repeated):
    return [i for n, i in enumerate(ids) if not (i == repeated == ids[n - 1])]


@pytest.mark.parametrize(
    "name, context, expected",
    [
        (
            "internlm2",
            92546,
            "1 92543 9081 364 3591 9950 281 92542 92543 1008 364 92544 92546 92545 364 9843 2028 "
            "92542 92543 525 11353 364",
        ),
        (
            "phi3",
            32013,
            "1 29871 32006 3629 11473 29889 32007 32010 32011 32013 32012 13 10994 3186 32007 "
            "32001",
        ),
    ],
)
def test_ids_measured_on_the_slow_tokenizers(real, name, context, expected):
    messages = [Message("system", ["Be brief."]), Message("user", [PICTURE, "Hello world"])]
    ids = prompt_of(real(name), messages).ids
    assert without_repeats(ids, context) == list(map(int, expected.split()))


def test_ids_measured_on_phi3_visions_processor(real, tmp_path):
    name = "Phi-3-vision-128k-instruct"
    config = json.loads(configs.shared(f"configs/extra/{name}.tokenizer_config.json").read_text())
    added = list(config["added_tokens_decoder"].values())[3:]
    vocabularies.converted(
        (real("phi3") / "tokenizer.model").read_bytes(),
        [token["content"] for token in added],
        [token["content"] for token in added if token["rstrip"]],
    ).save(str(tmp_path / "tokenizer.json"))
    published.write_json(tmp_path / "tokenizer_config.json", config)
    published.write_json(tmp_path / "config.json", configs.published(name))
    prompt = prompt_of(tmp_path, [Message("user", [PICTURE, "Hello world"])])
    expected = [1, 32010, 29871, 13, 32044, 1, 29871, 13, 10994, 3186, 32007, 29871, 13, 32001]
    assert without_repeats(prompt.ids, 32044) == expected
    assert prompt.image_tokens == 2509


@pytest.mark.parametrize("name", MODELS)
def test_grounding_tags_are_special_but_may_be_typed(real, name):
    tokenizer = tokenizer_of(real(name))
    (box,) = tokenizer.encode(["<box>"])
    assert box in tokenizer.special_ids > set(tokenizer.controls.values())


def test_internlm2s_null_piece(real):
    tokenizer = tokenizer_of(real("internlm2"))
    assert (tokenizer.encode(["\0"]), tokenizer.bytes_of(354)) == ([354], b"\0")


def tiny_folder(folder, vocabulary, template="Hermes-2", **more):
    language = configs.decoder("Llama", 64, 1, 2, 2, 64, vocabularies.VOCAB)
    config = configs.internvl(language, configs.tower(64, 1, 2, large=False), template, **more)
    published.write_json(folder / "config.json", config)
    vocabulary(folder)
    return folder


def assert_stays_text(tokenizer):
    text = "".join([*tokenizer.controls, "[UNUSED_TOKEN_145]", "[UNUSED_TOKEN_146]", "<image>"])
    ids = tokenizer.encode([text])
    assert not set(ids) & set(tokenizer.controls.values())
    assert b"".join(map(tokenizer.bytes_of, ids)).decode().lstrip() == text


@pytest.mark.parametrize("name", MODELS)
def test_no_text_becomes_a_control_id(real, name):
    assert_stays_text(tokenizer_of(real(name)))


@pytest.mark.parametrize("kind", ["internlm2", "yi", "phi3_json", "llama3", "qwen_merges"])
def test_no_text_becomes_a_control_id_in_other_kinds(tmp_path, kind):
    assert_stays_text(tokenizer_of(tiny_folder(tmp_path, getattr(vocabularies, kind))))


def test_a_space_before_the_first_text_alone(tmp_path):
    file = str(tiny_folder(tmp_path, vocabularies.phi3_json) / "tokenizer.json")
    reference = Tokenizer.from_file(file)
    reference.normalizer, reference.post_processor = None, None
    reference.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    reference.save(file)
    ids = tokenizer_of(tmp_path).encode(["the", reference.token_to_id("<|end|>"), "the"])
    assert ids == reference.encode("the<|end|>the").ids


@pytest.mark.parametrize("kind", ["phi3", "phi3_json", "llama3", "qwen_merges"])
def test_a_tokenizer_without_its_config(tmp_path, kind):
    encode = getattr(vocabularies, kind)(tiny_folder(tmp_path, lambda folder: None))
    expected = encode("the user asks")
    (tmp_path / "tokenizer_config.json").unlink()
    tokenizer = tokenizer_of(tmp_path)
    assert tokenizer.prefix + tokenizer.encode(["the user asks"]) == expected


def test_missing_and_broken_tokenizers(tmp_path):
    with pytest.raises(FatalError, match="has no tokenizer"):
        tokenizer_of(tiny_folder(tmp_path, lambda folder: None))
    (tmp_path / "tokenizer.model").write_text("not a model")
    with pytest.raises(FatalError, match=r"tokenizer of .* is broken"):
        tokenizer_of(tmp_path)


def template_of(folder, choice=None):
    checkpoint = Checkpoint.open(str(folder))
    return ChatTemplate.of(checkpoint, describe(checkpoint), choice)


HELLO = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hi"}]}]


def test_the_configs_system_message_and_a_chosen_name(tmp_path):
    tiny_folder(tmp_path, vocabularies.internlm2, "internvl2_5", system_message="Be brief.")
    assert template_of(tmp_path).render(HELLO) == (
        "<s><|im_start|>system\nBe brief.<|im_end|>\n"
        "<|im_start|>user\n<IMG_CONTEXT>\nHi<|im_end|>\n<|im_start|>assistant\n"
    )
    chosen = template_of(tmp_path, "internvl-phi3")
    assert "whose name is Phi-3.<|end|><|user|>" in chosen.render(HELLO)
    assert chosen.tokens["eos_token"] == "<|end|>"


@pytest.mark.parametrize(
    "content",
    [
        "'' + m.content",
        "m.content",
        "m.content if m.content is string",
        "m.content | map(attribute='text', default='<IMG_CONTEXT>\n') | join",
    ],
)
def test_a_jinja_file_gets_strings_or_parts_as_it_needs(tmp_path, content):
    file = tiny_folder(tmp_path, vocabularies.yi) / "mine.jinja"
    file.write_text("{% for m in messages %}[{{ " + content + " }}]{% endfor %}")
    assert template_of(tmp_path, str(file)).render(HELLO) == "[<IMG_CONTEXT>\nHi]"


def test_tools_take_the_base_models_template(tmp_path):
    source = configs.shared("configs/extra/InternVL3.tokenizer_config.json")
    shutil.copyfile(source, tmp_path / "tokenizer_config.json")
    published.write_json(tmp_path / "config.json", configs.published("InternVL3-8B"))
    template = template_of(tmp_path)
    plain, with_tools = (template.render(HELLO, tools=tools) for tools in (None, [{"name": "f"}]))
    assert plain.startswith("<|im_start|>system\n你是书生·万象")
    system, _, turns = plain.partition("<|im_end|>")
    assert with_tools.startswith(system) and with_tools.endswith(turns)
    assert '<tools>\n{"name": "f"}\n</tools>' in with_tools


def test_templates_that_cannot_be_used(tmp_path):
    tiny_folder(tmp_path, vocabularies.yi, template="vicuna_v1.1")
    (tmp_path / "lmdeploy.json").write_text('{"model_name": "internlm2"}')
    for choice, message in [
        (None, "unknown chat template vicuna_v1.1"),
        ("internvl9", "Cannot read the chat template 'internvl9'"),
        (str(tmp_path / "lmdeploy.json"), "is not a Jinja template"),
    ]:
        with pytest.raises(FatalError, match=f"{message}.* one of Hermes-2"):
            template_of(tmp_path, choice)


def test_phi3_visions_numbered_tags_place_its_pictures(tmp_path):
    vocabularies.phi3_json(tmp_path)
    published.write_json(tmp_path / "config.json", configs.published("Phi-3-vision-128k-instruct"))
    other = MediaPart(file_of(picture(1, 90, 30)))
    tagged = Message("user", ["<|image_2|>\n<|image_1|>\nHi", PICTURE, other])
    expected = prompt_of(tmp_path, [Message("user", [other, PICTURE, "Hi"])])
    assert prompt_of(tmp_path, [tagged]) == expected


def test_long_texts_are_tokenized_in_turn_and_hold_up_no_short_one():
    inside, entered, may_end = [], threading.Semaphore(0), threading.Event()

    def encode(pieces):
        if len(pieces[0]) > 5:
            inside.append(pieces[0][0])
            entered.release()
            assert may_end.wait(60)
        return [len(pieces[0])]

    controls = ControlTokens(SimpleNamespace(controls={}, encode=encode))
    with ThreadPoolExecutor(3) as threads:
        longs = threads.map(controls.encode, [letter * 70_000 for letter in "abc"])
        assert entered.acquire(timeout=60) and controls.encode("short") == [5]
        assert not entered.acquire(timeout=0.2) and len(inside) == 1
        may_end.set()
        assert list(longs) == [[70_000]] * 3
