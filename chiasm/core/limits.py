"""Limits on one request, which every service enforces alike. docs/api.md states them."""

from typing import NamedTuple

MAX_REQUEST_BYTES = 128 << 20
MAX_IMAGE_PIXELS = 64_000_000
MAX_IMAGES = 256
MAX_TILES = 128
MAX_LOGPROB_TOKEN_IDS = 128
MAX_PATTERN_TOKENS = 4096
MAX_TOP_LOGPROBS = 20
MAX_TEXT_CHARACTERS = 4_000_000
# Answers to one request: `n` times its prompts.
MAX_CHOICES = 128
MAX_GRAMMAR_BYTES = 256 << 10
MAX_BANNED_SEQUENCES = 512
MAX_PREDICTION_TOKENS = 131_072


class SamplingRange(NamedTuple):
    """The values that a sampling setting may take, each as (least, most)."""

    # Through the gateway. These are OpenAI's, where it has the setting.
    api: tuple[float, float]
    # Through LlmService, which refuses only what the sampler's float32 arithmetic cannot bear.
    service: tuple[float, float]


SAMPLING_RANGES = {
    "temperature": SamplingRange(api=(0, 2), service=(0, 1e6)),
    "top_p": SamplingRange(api=(0, 1), service=(0, 1)),
    "min_p": SamplingRange(api=(0, 1), service=(0, 1)),
    "presence_penalty": SamplingRange(api=(-2, 2), service=(-100, 100)),
    "frequency_penalty": SamplingRange(api=(-2, 2), service=(-100, 100)),
    "repetition_penalty": SamplingRange(api=(0.01, 100), service=(1e-3, 1e3)),
}
LOGIT_BIAS_RANGE = SamplingRange(api=(-100, 100), service=(-1e30, 1e30))
