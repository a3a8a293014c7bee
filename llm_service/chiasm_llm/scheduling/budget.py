"""How much work one step takes on, and how far the encoder works ahead of it."""

from dataclasses import dataclass

# However many requests decode, a step has room for this many prompt tokens.
_MIN_PREFILL_TOKENS = 128


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The limits on one step."""

    # Requests that may run at once, and so the most chunks.
    requests: int
    tokens: int
    # The lower limit while answers stream, since a step's duration is the gap between their tokens.
    tokens_while_decoding: int
    # Tokens cut from that limit when only one prompt needs prefill, to keep decode latency low.
    single_prompt_cut: int = 0
    # Chunks of more than one token. It bounds the attention tables of each CUDA graph.
    prefills: int = 16
    # Snapshots of recurrent state to write: three for each such chunk, as a chat prompt needs.
    snapshots: int = 48
    # Whether a chunk waits for feature rows that are on their way, rather than stop short of them.
    wait_for_rows: bool = False
    # The smallest chunk that stops short of such rows and still gets a step of its own.
    min_partial_tokens: int = 0
    # Steps are padded to a multiple of this many tokens, so such a chunk ends at one.
    token_multiple: int = 1
    # Pictures go to the encoder while fewer steps' worth of their prompts than this await prefill.
    lookahead_steps: int = 2
    # The shortest run of text for which a request waits while another request computes it.
    min_shared_tokens: int = 64


def step_budget(requests: int, *, on_gpu: bool) -> Budget:
    least = requests + _MIN_PREFILL_TOKENS
    if not on_gpu:
        return Budget(
            requests=requests,
            tokens=max(1024, least),
            tokens_while_decoding=max(256, least),
            # Small steps beside the vision tower would only take the cores from it.
            wait_for_rows=True,
        )
    # On an H200 with an 8B model, smaller steps admit a burst more slowly and lose throughput.
    # Larger ones bring a photo's first token about 7 ms sooner, and widen token gaps as much.
    while_decoding = max(2048, least)
    return Budget(
        requests=requests,
        tokens=max(4096, least),
        tokens_while_decoding=while_decoding,
        single_prompt_cut=min(512, while_decoding - least),
        # Every step reads all the weights, which a shorter chunk does not repay.
        min_partial_tokens=768,
        token_multiple=128,
        # Two steps are in flight, and files are decoded while the tower works on earlier ones.
        lookahead_steps=4,
        # Waiting costs up to two steps, and a step computes this many tokens almost for free.
        min_shared_tokens=256,
    )
