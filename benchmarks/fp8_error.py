"""Measures how far --quantization fp8 moves log-probabilities, on real weights and photographs.

    python -m benchmarks.fp8_error

It runs on the CPU, where the reference ops round as the GPU does, and compares with
transformers in float32 on the same tokens.
"""

import skimage.data
import torch
from PIL import Image

from tests.support.pictures import user
from tests.support.reference import Reference
from tests.support.servers import serving

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTOS = ("astronaut", "chelsea", "coffee", "rocket", "camera", "coins")


def main():
    photos = [Image.fromarray(getattr(skimage.data, name)()).convert("RGB") for name in PHOTOS]
    questions = [[user(photo, "Describe this picture.")] for photo in photos]
    reference = Reference(MODEL)
    for options in (["--dtype=bfloat16"], ["--dtype=bfloat16", "--quantization=fp8"]):
        with serving(MODEL, "--device=cpu", *options) as server:
            one_tile = {"max_dynamic_patch": 1}
            replies = [server.chat(q, max_tokens=32, extra_body=one_tile) for q in questions]
        compared = [
            reference.compare(question, reply, do_image_splitting=False)
            for question, reply in zip(questions, replies, strict=True)
        ]
        served, exact, best = map(torch.cat, zip(*compared, strict=True))
        error = (served - exact).abs()[:, 0]
        print(
            f"{' '.join(options)}: over {len(error)} greedy tokens the error is "
            f"{error.mean():.3f} on average and {error.max():.3f} at worst; "
            f"{(exact[:, 0] == best).float().mean():.0%} are transformers' choice"
        )


if __name__ == "__main__":
    main()
