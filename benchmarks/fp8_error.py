"""Measures how far each use of FP8 moves log-probabilities, on real weights and photographs.

    python -m benchmarks.fp8_error [PART ...]

It runs on the CPU, with reference ops that round weights and inputs as a GPU with FP8 products
does, and compares with transformers in float32 on the same tokens.
"""

import sys
from unittest import mock

import skimage.data
import torch
from PIL import Image

from chiasm.options import EncoderOptions
from tests.support import in_process
from tests.support.pictures import user
from tests.support.reference import Reference

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTOS = ("astronaut", "chelsea", "coffee", "rocket", "camera", "coins")
# The options of the LLM service and of the encoder.
PARTS = {
    "bf16": ({}, {}),
    "decoder": ({"quantization": "fp8"}, {}),
    "tower": ({}, {"encoder_quantization": "fp8"}),
    "cache": ({"kv_cache_dtype": "fp8"}, {}),
    "all": ({"quantization": "fp8", "kv_cache_dtype": "fp8"}, {"encoder_quantization": "fp8"}),
}


def main():
    photos = [Image.fromarray(getattr(skimage.data, name)()).convert("RGB") for name in PHOTOS]
    questions = [[user(photo, "Describe this picture.")] for photo in photos]
    reference = Reference(MODEL)
    for part in sys.argv[1:] or PARTS:
        llm, encoder = PARTS[part]
        with (
            mock.patch("chiasm_kernels.gpus.has_fp8", return_value=True),
            mock.patch.object(in_process, "EncoderOptions", return_value=EncoderOptions(**encoder)),
            in_process.serving_in_process(MODEL, dtype="bfloat16", **llm) as server,
        ):
            one_tile = {"max_dynamic_patch": 1}
            replies = [server.chat(q, max_tokens=32, extra_body=one_tile) for q in questions]
        compared = [
            reference.compare(question, reply, do_image_splitting=False)
            for question, reply in zip(questions, replies, strict=True)
        ]
        served, exact, best = map(torch.cat, zip(*compared, strict=True))
        error = (served - exact).abs()[:, 0]
        print(
            f"{part}: over {len(error)} greedy tokens the error is "
            f"{error.mean():.3f} on average and {error.max():.3f} at worst; "
            f"{(exact[:, 0] == best).float().mean():.0%} are transformers' choice"
        )


if __name__ == "__main__":
    main()
