"""Limits on one request, which every service enforces alike. docs/api.md states them."""

MAX_REQUEST_BYTES = 128 << 20
MAX_IMAGE_PIXELS = 64_000_000
MAX_IMAGES = 256
MAX_TILES = 128
MAX_TOP_LOGPROBS = 20
MAX_TEXT_CHARACTERS = 4_000_000
# Answers to one request: `n` times its prompts.
MAX_CHOICES = 128
MAX_GRAMMAR_BYTES = 256 << 10
MAX_BANNED_SEQUENCES = 512
