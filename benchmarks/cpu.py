"""Times Chiasm and transformers on this CPU, with SmolVLM's real weights and a real photograph.

python -m benchmarks.cpu
"""

import time

import skimage.data
import torch
from PIL import Image

from tests.support.pictures import user
from tests.support.reference import Reference
from tests.support.servers import serving

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOKENS = 32


class Clock:
    """Notes when tokens come. transformers takes it as a streamer, and puts the prompt first."""

    def __init__(self):
        self.start, self.times = time.perf_counter(), []

    def put(self, _):
        self.times.append(time.perf_counter())

    def end(self):
        first, last = self.times[-TOKENS], self.times[-1]
        per_token_ms = 1e3 * (last - first) / (TOKENS - 1)
        self.summary = f"first token {first - self.start:.1f} s, {per_token_ms:.1f} ms per token"


def time_chiasm(dtype, messages):
    with serving(MODEL, "--device=cpu", f"--dtype={dtype}") as server:
        server.chat([user("Hi")])
        clock = Clock()
        for chunk in server.chat(messages, max_tokens=TOKENS, top_logprobs=0, stream=True):
            for token in chunk.choices[0].logprobs.content:
                clock.put(token)
        clock.end()
    return clock.summary


@torch.inference_mode()
def time_transformers(dtype, messages):
    reference = Reference(MODEL, getattr(torch, dtype))
    options = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "do_sample": False}
    # Warmed as a server is, on one tile.
    reference.model.generate(**reference.inputs(messages, do_image_splitting=False), **options)
    clock = Clock()
    reference.model.generate(**reference.inputs(messages), streamer=clock, **options)
    return clock.summary


if __name__ == "__main__":
    question = [user(Image.fromarray(skimage.data.chelsea()), "Describe this picture.")]
    for name in ("bfloat16", "float32"):
        ours, theirs = time_chiasm(name, question), time_transformers(name, question)
        print(f"{name}: Chiasm {ours}; transformers {theirs}", flush=True)
