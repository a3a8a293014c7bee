"""The Qwen models through all three services, against transformers in float32."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.in_process import serving_in_process
from tests.support.pictures import picture, user, words
from tests.support.reference import Reference
from tests.support.repacking import FORMATS, fused_experts, quantise, repack, single_experts
from tests.support.servers import error_of

TOLERANCE = 0.005
SHAPES = [f"tiny-qwen{name}" for name in ("2-vl", "2.5-vl", "3-vl", "3-vl-moe", "3.5", "3.5-moe")]
SYSTEM = {"role": "system", "content": words(9, 90)}
PICTURES = [SYSTEM, user(picture(1, 333, 217), "and", picture(2, 90, 401), words(1, 9))]

reference_of = functools.lru_cache(1)(Reference)


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def ask(server, reference, messages, **options):
    reply = server.chat(messages, **options)
    reference.check(messages, reply, TOLERANCE)
    return reply


@pytest.fixture(
    scope="module",
    params=[(shape, tp) for shape in SHAPES for tp in (1, 2, 3)],
    ids=lambda param: f"{param[0]}-tp{param[1]}",
)
def pair(request, write_checkpoint):
    model, tp = write_checkpoint(request.param[0]), request.param[1]
    with serving_in_process(model, tp=tp, overlap=tp != 2, kv_cache_tokens=2048) as server:
        yield server, reference_of(model)


def test_pictures_of_odd_sizes_and_what_follows_them_hit_the_cache(pair):
    first = ask(*pair, PICTURES)
    length, calls = first.usage.prompt_tokens, pair[0].encoder_info().calls
    assert cached(first) == 0
    assert cached(ask(*pair, PICTURES)) == length - 1
    another_question = [SYSTEM, user(picture(1, 333, 217), "and", picture(2, 90, 401), "Why?")]
    assert cached(ask(*pair, another_question)) > length - 30
    next_turn = [*PICTURES, {"role": "assistant", "content": "So."}, user("And then?")]
    # A state is saved at the end of the last message, and KV at each whole block.
    message_end = length - len("#assistant\n")
    hybrid = "qwen3_5" in pair[1].model.config.model_type
    assert cached(ask(*pair, next_turn)) >= (message_end if hybrid else message_end // 64 * 64)
    assert pair[0].encoder_info().calls == calls
    assert cached(ask(*pair, [SYSTEM, user("Hello")])) >= 64


def test_a_prompt_that_spans_chunks(pair):
    ask(*pair, [user(words(2, 990), picture(3, 260, 300), words(3, 70))], max_tokens=3)


def test_preempted_requests(pair):
    server, reference = pair
    # Six prompts of five blocks nearly fill the cache, and each answer needs one more.
    conversations = [[user(words(20 + n, 296))] for n in range(7)]
    conversations[0] = [user(picture(4, 256, 256), words(20, 200))]
    before = server.load().preemptions
    with ThreadPoolExecutor(len(conversations)) as pool:
        replies = list(pool.map(lambda m: server.chat(m, max_tokens=80), conversations))
    assert server.load().preemptions > before
    for messages, reply in zip(conversations, replies, strict=True):
        reference.check(messages, reply, TOLERANCE)
    server.wait_until_idle()


def renamed(tensors, *renames):
    for old, new in renames:
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tensors


def flat(config):
    """As Qwen2.5-VL was first published."""
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    return text | config | {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}


def with_text(**changes):
    return lambda config: config | {"text_config": config["text_config"] | changes}


def with_yarn(config):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    return with_text(rope_parameters=config["text_config"]["rope_parameters"] | yarn)(config)


OLD_NAMES = ("model.language_model.", "model."), ("model.visual.", "visual.")
LAYOUTS = {
    "flat config, old names": ("2.5-vl", lambda t: renamed(t, *OLD_NAMES), flat),
    "experts one by one": ("3.5-moe", single_experts, dict),
    "fused experts": ("3.5-moe", fused_experts, dict),
    "fused experts, inputs first": (
        "3-vl-moe",
        functools.partial(fused_experts, inputs_first=True),
        dict,
    ),
    "with an MTP layer": ("3.5", lambda t: t | {"mtp.fc.weight": torch.ones(256, 512)}, dict),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_published_layout_gives_the_same_answer(layout, write_checkpoint, tmp_path):
    shape, tensors, config = LAYOUTS[layout]
    source = write_checkpoint(f"tiny-qwen{shape}")
    with serving_in_process(repack(source, tmp_path / "model", tensors, config)) as server:
        ask(server, reference_of(source), PICTURES)


def test_yarn_and_tied_embeddings(write_checkpoint, tmp_path):
    def tie(tensors):
        return {name: tensor for name, tensor in tensors.items() if name != "lm_head.weight"}

    def config(old):
        return with_text(tie_word_embeddings=True)(with_yarn(old)) | {"tie_word_embeddings": True}

    model = repack(write_checkpoint("tiny-qwen3.5"), tmp_path / "model", tie, config)
    with serving_in_process(model) as server:
        ask(server, Reference(model), PICTURES)


@pytest.mark.parametrize("shape, name", [("3.5", "Qwen3_5"), ("3.5-moe", "Qwen3_5Moe")])
def test_the_text_only_qwen3_5(shape, name, write_checkpoint, tmp_path):
    source = write_checkpoint(f"tiny-qwen{shape}")
    model = repack(
        source,
        tmp_path / "model",
        lambda tensors: renamed(
            {n: t for n, t in tensors.items() if "visual" not in n}, OLD_NAMES[0]
        ),
        lambda config: config["text_config"] | {"architectures": [f"{name}ForCausalLM"]},
    )
    with serving_in_process(model) as server:
        ask(server, reference_of(source), [SYSTEM, user("Hello")])


@pytest.mark.parametrize("form", FORMATS)
def test_a_quantised_checkpoint_is_what_its_own_library_reads(form, write_checkpoint, tmp_path):
    model, exact = quantise(write_checkpoint("tiny-qwen3.5-blocks"), tmp_path, form)
    # Three ranks cut the inputs of the output projections inside a group.
    with serving_in_process(model, tp=3) as server:
        ask(server, Reference(exact), [user(picture(5), words(4, 20))], max_tokens=3)


def test_fp8_experts_that_are_fused_with_inputs_first(write_checkpoint, tmp_path):
    fuse = functools.partial(fused_experts, inputs_first=True)
    model, exact = quantise(write_checkpoint("tiny-qwen3.5-blocks"), tmp_path, "fp8-blocks", fuse)
    with serving_in_process(model) as server:
        ask(server, Reference(exact), [user(words(4, 20))], max_tokens=3)


def test_a_state_of_nan_does_not_taint_the_next_owner_of_its_blocks(write_checkpoint, tmp_path):
    source, poison = write_checkpoint("tiny-qwen3.5-moe"), " abzz"
    (token,) = reference_of(source).processor.tokenizer.encode(poison)

    def poisoned(tensors):
        (name,) = (name for name in tensors if "embed_tokens" in name)
        return tensors | {name: tensors[name].index_fill(0, torch.tensor(token), torch.nan)}

    # The cache has room for one request, so every later one gets the same blocks.
    with serving_in_process(
        repack(source, tmp_path / "model", poisoned), kv_cache_tokens=192
    ) as server:
        for n in range(2):
            broken = [user("#" * 100, poison, "#" * 50)]
            assert error_of(functools.partial(server.chat, broken))[:2] == (500, "numeric_fault")
            ask(server, reference_of(source), [user("#" * (100 + n), "?" * 50)])
