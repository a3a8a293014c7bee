"""Times Chiasm and transformers on this CPU, with SmolVLM's real weights and a real photograph.

python -m benchmarks.cpu [DTYPE]
"""

import sys
import time

import numpy as np
import skimage.data
import torch
from PIL import Image

from tests.support.pictures import user
from tests.support.reference import Reference
from tests.support.servers import NO_CANARY, serving

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOKENS = 64
ROUNDS = 5


class Clock:
    """Notes when tokens come. transformers takes it as a streamer, and puts the prompt first."""

    def __init__(self):
        self.start, self.times = time.perf_counter(), []

    def put(self, _):
        self.times.append(time.perf_counter())

    def end(self):
        first, last = self.times[-TOKENS], self.times[-1]
        self.figures = first - self.start, 1e3 * (last - first) / (TOKENS - 1)


def time_chiasm(server, messages):
    clock = Clock()
    for chunk in server.chat(messages, max_tokens=TOKENS, top_logprobs=0, stream=True):
        for token in chunk.choices[0].logprobs.content:
            clock.put(token)
    clock.end()
    return clock.figures


@torch.inference_mode()
def time_transformers(reference, messages, **processing):
    options = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "do_sample": False}
    clock = Clock()
    reference.model.generate(**reference.inputs(messages, **processing), streamer=clock, **options)
    return clock.figures


def question(number):
    """Each has other pixels, which no cache knows."""
    return [user(Image.fromarray(skimage.data.chelsea()[:, number:]), "Describe this picture.")]


def race(dtype):
    """They take turns, because a shared machine's speed drifts."""
    reference, ours, theirs = Reference(MODEL, getattr(torch, dtype)), [], []
    with serving(MODEL, "--device=cpu", f"--dtype={dtype}", NO_CANARY) as server:
        server.chat([user("Hi")])
        # Warmed as a server is, on one tile.
        time_transformers(reference, question(0), do_image_splitting=False)
        for number in range(ROUNDS):
            ours.append(time_chiasm(server, question(number)))
            theirs.append(time_transformers(reference, question(number)))
    for name, rounds in (("Chiasm", ours), ("transformers", theirs)):
        (first_s, token_ms), every = np.median(rounds, 0), np.round(rounds, 1).T.tolist()
        print(f"{dtype}, {name}: first token {first_s:.1f} s, {token_ms:.0f} ms per token {every}")


if __name__ == "__main__":
    for dtype in sys.argv[1:] or ("bfloat16", "float32"):
        race(dtype)
