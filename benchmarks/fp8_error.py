"""Measures how far --quantization fp8 moves log-probabilities, on real weights and photographs.

    python -m benchmarks.fp8_error

It runs on the CPU, with reference ops that round weights and inputs as a GPU with FP8 products
does, and compares with transformers in float32 on the same tokens.
"""

from unittest import mock

import skimage.data
import torch
from PIL import Image

from tests.support.in_process import serving_in_process
from tests.support.pictures import user
from tests.support.reference import Reference

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTOS = ("astronaut", "chelsea", "coffee", "rocket", "camera", "coins")


def main():
    photos = [Image.fromarray(getattr(skimage.data, name)()).convert("RGB") for name in PHOTOS]
    questions = [[user(photo, "Describe this picture.")] for photo in photos]
    reference = Reference(MODEL)
    for quantization in (None, "fp8"):
        with (
            mock.patch("chiasm_kernels.gpus.has_fp8", return_value=True),
            serving_in_process(MODEL, dtype="bfloat16", quantization=quantization) as server,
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
            f"{quantization or 'bf16'}: over {len(error)} greedy tokens the error is "
            f"{error.mean():.3f} on average and {error.max():.3f} at worst; "
            f"{(exact[:, 0] == best).float().mean():.0%} are transformers' choice"
        )


if __name__ == "__main__":
    main()
