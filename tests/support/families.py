"""A tiny random model of each family, in its published layout, and what it should answer."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
import transformers as tf
from PIL import Image, ImageDraw

from benchmarks.checkpoint import TEMPLATE
from tests.support import published, vocabularies
from tests.support.configs import awq, decoder, dynamic, internvl, tower
from tests.support.pictures import picture, user
from tests.support.vocabularies import VOCAB

# Features travel in fp16.
TOLERANCE = 0.01
SWITCH = 320
INTERNVL2 = "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，英文名叫InternVL, 是一个有用无害的人工智能助手。"  # noqa: E501

SMALL, LARGE = tower(64, 2, 2, large=False), tower(64, 3, 2, large=True)
INTERNLM2 = decoder("InternLM2", 384, 2, 6, 2, 640, VOCAB, **dynamic(2.0))
LLAMA = decoder("Llama", 192, 2, 6, 2, 320, VOCAB)
LLAMA3_ROPE = dict(factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, rope_type="llama3")
QWEN2 = decoder("Qwen2", 384, 2, 6, 2, 384, VOCAB)
QWEN3 = decoder("Qwen3", 128, 2, 6, 2, 320, VOCAB, head_dim=32)
QWEN3_MOE = QWEN3 | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
    "norm_topk_prob": True,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
PHI3 = decoder("Phi3", 384, 2, 4, 2, 384, VOCAB, rope_theta=1e4, sliding_window=262144) | {
    "original_max_position_embeddings": SWITCH,
    "rope_scaling": {
        "type": "su",
        "short_factor": np.linspace(1.05, 3, 48).tolist(),
        "long_factor": np.linspace(1.5, 60, 48).tolist(),
    },
}
PHI3_VISION = PHI3 | {
    "architectures": ["Phi3VForCausalLM"],
    "model_type": "phi3_v",
    "img_processor": {"image_dim_out": 128},
    "embd_layer": {"hd_transform_order": "sub_glb"},
}
QWEN3_HF = {
    "architectures": ["InternVLForConditionalGeneration"],
    "text_config": QWEN3,
    "vision_config": SMALL | {"attention_bias": True},
}

# A turn, and the start of the answer.
CHATML = "<|im_start|>{}\n{}<|im_end|>", "<|im_start|>assistant\n"
CHATML_SPACED = CHATML[0] + "\n", CHATML[1]
PHI = "<|{}|>\n{}<|end|>", "<|assistant|>\n"
PHI_SPACED = PHI[0] + "\n", PHI[1]
# Like the text-only models' own templates, these take each message as a string.
CHATML_JINJA = (
    "{{ bos_token }}{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + "
    "'<|im_end|>\n' }}{% endfor %}<|im_start|>assistant\n{{ '' }}"
)
PHI_JINJA = (
    "<s>{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}<|assistant|>"
)


@dataclass(frozen=True)
class Family:
    config: dict
    vocabulary: object
    turns: tuple[str, str]
    jinja: str | None = None
    file: str = "model.safetensors"
    shards: int = 1
    degrees: tuple[int, ...] = (1, 2)


FAMILIES = {
    "InternVL2-26B": Family(
        internvl(INTERNLM2, LARGE, "internlm2-chat"), vocabularies.internlm2, CHATML, shards=3
    ),
    # Also the oldest pixel shuffle, and features from below the tower's top.
    "InternVL2-40B": Family(
        internvl(LLAMA, LARGE, "Hermes-2", ps_version="v1", select_layer=-2),
        vocabularies.yi,
        CHATML,
    ),
    "InternVL2-4B": Family(internvl(PHI3, SMALL, "phi3-chat"), vocabularies.phi3, PHI),
    "InternVL2-1B": Family(internvl(QWEN2, SMALL, "Hermes-2"), vocabularies.qwen_merges, CHATML),
    "InternVL3_5": Family(
        internvl(QWEN3, SMALL, "internvl2_5"), vocabularies.qwen_json, CHATML_SPACED, PHI_JINJA
    ),
    "InternVL3_5-A3B": Family(
        internvl(QWEN3_MOE, SMALL, "internvl2_5"),
        vocabularies.qwen_json,
        CHATML_SPACED,
        degrees=(2,),
    ),
    "InternVL3_5-HF": Family(QWEN3_HF, vocabularies.qwen_json, CHATML_SPACED, TEMPLATE),
    # Heads of 64, so ranks split groups of 128 inputs.
    "InternVL2-26B-AWQ": Family(
        awq(internvl(INTERNLM2, LARGE, "internlm2-chat")),
        vocabularies.internlm2,
        CHATML,
        file="pytorch_model.bin",
        shards=2,
        degrees=(1, 2, 3),
    ),
    "InternVL2-Llama3-76B-AWQ": Family(
        awq(internvl(decoder("Llama", 256, 2, 4, 2, 384, VOCAB), LARGE, "internlm2-chat")),
        vocabularies.llama3,
        CHATML,
        PHI_JINJA,
        degrees=(2,),
    ),
    "Phi-3-vision": Family(PHI3_VISION, vocabularies.phi3_json, PHI_SPACED),
    "internlm2-chat": Family(
        INTERNLM2 | {"num_attention_heads": 12, "num_key_value_heads": 4},
        vocabularies.internlm2,
        CHATML_SPACED,
    ),
    "Llama-3.2": Family(
        LLAMA
        | {"rope_scaling": LLAMA3_ROPE | {"original_max_position_embeddings": 64}}
        | {"tie_word_embeddings": True},
        vocabularies.llama3,
        CHATML_SPACED,
        CHATML_JINJA,
        degrees=(2,),
    ),
    "Qwen2-AWQ": Family(
        awq(QWEN2), vocabularies.qwen_merges, CHATML_SPACED, CHATML_JINJA, degrees=(2,)
    ),
    "Qwen3": Family(QWEN3, vocabularies.qwen_json, CHATML_SPACED, CHATML_JINJA, degrees=(2,)),
    "Qwen3-MoE-YaRN": Family(
        QWEN3_MOE | {"rope_scaling": YARN, "mlp_only_layers": [0], "norm_topk_prob": False},
        vocabularies.qwen_json,
        CHATML_SPACED,
        CHATML_JINJA,
        degrees=(1, 3),
    ),
    "Phi-3": Family(PHI3, vocabularies.phi3_json, PHI_SPACED, PHI_JINJA),
}


class Oracle:
    """Writes a family's checkpoint, and answers as it should."""

    def __init__(self, family, folder):
        self.family, self.model = family, published.Model(family.config).randomise()
        published.save(folder, family.config, self.model.tensors(), family.file, family.shards)
        published.write_json(folder / "preprocessor_config.json", {"num_crops": 4})
        if family.jinja:
            (folder / "chat_template.jinja").write_text(family.jinja)
        self.encode = family.vocabulary(folder)

    def embed(self, turns):
        """`turns` are (role, strings and pictures)."""
        turn, opener = self.family.turns
        pictures = [part for _, parts in turns for part in parts if not isinstance(part, str)]
        text = "".join(
            turn.format(role, "".join(p if isinstance(p, str) else "IMAGE\n" for p in parts))
            for role, parts in turns
        )
        table = self.model.decoder.get_input_embeddings().weight
        if self.model.layout == "Phi3VForCausalLM":
            first, *others = (table[self.encode(t)] for t in (text + opener).split("IMAGE"))
            pairs = zip(map(self.phi3_rows, pictures), others, strict=True)
            return torch.cat([first, *(rows for pair in pairs for rows in pair)])
        ids = self.encode(text.replace("IMAGE", "<img><IMG_CONTEXT></img>") + opener)
        context, rows = self.encode("<IMG_CONTEXT>")[-1], map(self.internvl_rows, pictures)
        return torch.cat([next(rows) if pictures and i == context else table[[i]] for i in ids])

    def internvl_rows(self, image):
        processor = tf.GotOcr2ImageProcessorPil(
            size=dict(height=448, width=448),
            image_mean=[0.485, 0.456, 0.406],
            image_std=[0.229, 0.224, 0.225],
            crop_to_patches=True,
        )
        pixels = processor(image, return_tensors="pt").pixel_values
        rows = self.model.vision.get_image_features(pixels).pooler_output
        if self.family.config.get("ps_version") == "v1":
            rows = rows.unflatten(1, (16, 16)).transpose(1, 2)
        return rows.flatten(0, -2)

    def phi3_rows(self, image):
        """transformers has no HD transform, so this is one from its description."""
        tall = image.width < image.height
        image = image.transpose(Image.Transpose.TRANSPOSE) if tall else image
        ratio, scale = image.width / image.height, 1
        while (scale + 1) * math.ceil((scale + 1) / ratio) <= 4:
            scale += 1
        image = image.resize((336 * scale, int(336 * scale / ratio)), Image.Resampling.BILINEAR)
        canvas = Image.new("RGB", (image.width, 336 * math.ceil(image.height / 336)), "white")
        canvas.paste(image, (0, (canvas.height - image.height) // 2))
        canvas = canvas.transpose(Image.Transpose.TRANSPOSE) if tall else canvas
        clip = tf.image_utils.OPENAI_CLIP_MEAN, tf.image_utils.OPENAI_CLIP_STD
        pixels = torch.from_numpy((np.array(canvas) / 255 - clip[0]) / clip[1]).float()
        pixels, vision = pixels.permute(2, 0, 1)[None], self.model.vision

        def merged(crop):
            x = vision.img_processor(crop, output_hidden_states=True).hidden_states[-2][0, 1:]
            x = x.view(24, 24, -1)
            return torch.cat([x[::2, ::2], x[::2, 1::2], x[1::2, ::2], x[1::2, 1::2]], -1)

        def lines(pixels):
            strips = [[merged(c) for c in strip.split(336, 3)] for strip in pixels.split(336, 2)]
            grid = torch.cat([torch.cat(strip, 1) for strip in strips])
            return torch.cat([grid, vision.sub_GN[0].expand(len(grid), 1, -1)], 1).flatten(0, 1)

        overview = F.interpolate(pixels, (336, 336), mode="bicubic")
        return vision.img_projection(torch.cat([lines(pixels), vision.glb_GN[0], lines(overview)]))

    def answer(self, turns, tokens):
        """The prompt's length, and each greedy step's best log-probabilities. Nothing is cached."""
        embedded, decoder, steps = self.embed(turns), self.model.decoder, []
        for _ in range(tokens):
            logits = decoder(inputs_embeds=embedded[None], use_cache=False).logits[0, -1]
            steps.append(logits.log_softmax(0).topk(5).values)
            embedded = torch.cat([embedded, decoder.get_input_embeddings()(logits.argmax()[None])])
        return len(embedded) - tokens, torch.stack(steps)


def check(oracle, servers, turns, tokens=4, *, implied=(), tolerance=TOLERANCE):
    """`implied` are turns that the server's template must add."""
    prompt_tokens, expected = oracle.answer([*implied, *turns], tokens)
    messages = [user(*parts) | {"role": role} for role, parts in turns]
    replies = [server.chat(messages, max_tokens=tokens) for server in servers]
    for reply in replies:
        assert reply.usage.prompt_tokens == prompt_tokens
        steps = reply.choices[0].logprobs.content
        logprobs = torch.tensor([[best.logprob for best in step.top_logprobs] for step in steps])
        torch.testing.assert_close(logprobs, expected, atol=tolerance, rtol=0)
    return replies


def lettered(width, height):
    """Sharp edges, on which a bicubic filter overshoots."""
    image = picture(1, width, height)
    for y in range(0, height, 12):
        ImageDraw.Draw(image).text(
            (0, y), "Chiasm " * 20, "black", stroke_width=2, stroke_fill="white"
        )
    return image


def check_conversation(oracle, servers, tolerance=TOLERANCE):
    turns = [
        ("system", ["Be brief."]),
        ("user", ["Hello world, 你好"]),
        ("assistant", ["In shape."]),
    ]
    check(oracle, servers, [*turns, ("user", ["How do these differ?"])], 8, tolerance=tolerance)
    if oracle.model.vision is not None:
        turns[1] = ("user", [lettered(600, 290), "What is this?"])
        turns.append(("user", ["And ", lettered(200, 230), "this?"]))
        check(oracle, servers, turns, tolerance=tolerance)
