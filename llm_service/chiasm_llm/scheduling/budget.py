"""How much work one step takes on, and how far the encoder works ahead of it."""

from dataclasses import dataclass

# However many requests decode, a step has room for this many prompt tokens.
_MIN_PREFILL_TOKENS = 128
# Drafts fill a step up to this many rows, on a CPU and on a GPU. By then its time grows with its
# rows, and each further size would cost a CUDA graph.
_RUN_ROWS = (64, 384)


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
    # Chunks that are not decoding. It bounds the attention tables of each CUDA graph.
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
    # The batch rows that decoding chunks of several tokens may fill. 0 if each has only one.
    run_rows: int = 0
    # Whether each token must be computed in the same way, whatever else runs. A prompt is then cut
    # only where a block ends, and an answer's tokens always go in decoding chunks.
    invariant: bool = False

    @property
    def decode_rows(self) -> int:
        """The most tokens in decoding chunks, and the most rows of logits."""
        return max(self.requests, self.run_rows)


def step_budget(
    requests: int, *, on_gpu: bool, draft_tokens: int = 0, invariant: bool = False
) -> Budget:
    """`draft_tokens` is the length of the longest draft."""
    least = requests + _MIN_PREFILL_TOKENS
    run_rows = _RUN_ROWS[on_gpu]
    if not invariant:
        run_rows = min(run_rows, requests * (1 + draft_tokens)) if draft_tokens else 0
    if not on_gpu:
        return Budget(
            requests=requests,
            tokens=max(1024, least),
            run_rows=run_rows,
            invariant=invariant,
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
        run_rows=run_rows,
        invariant=invariant,
        tokens_while_decoding=while_decoding,
        # A cut of 640 narrows the gaps by 3 to 5 ms, and delays two photos' first token by 3 to 12.
        single_prompt_cut=min(512, while_decoding - least),
        # Every step reads all the weights, which a shorter chunk does not repay.
        min_partial_tokens=768,
        token_multiple=128,
        # Two steps are in flight, and files are decoded while the tower works on earlier ones.
        lookahead_steps=4,
        # Waiting costs up to two steps, and a step computes this many tokens almost for free.
        min_shared_tokens=256,
    )
