"""How large a step may be."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    """What one step may hold."""

    requests: int
    # Chunks of more than one token.
    prefills: int
    tokens: int
    # The smaller limit while answers stream: a step's length is the gap between their tokens.
    tokens_while_decoding: int
    # Whether a chunk always waits for rows that are on their way. On a CPU, small steps beside the
    # tower only take the cores from it.
    patient: bool = False
    # Otherwise it stops short of them, but gets no step of its own that is smaller than this: each
    # step reads all the weights.
    least_tokens: int = 0
    # A step is padded to a multiple of this, so such a chunk stops at one.
    stride: int = 1
    # How much smaller still a step beside streaming answers is, if no other prompt waits for it.
    slack: int = 0
    # Snapshots of recurrent state that one step may write.
    snapshots: int = 48


def step_budget(requests: int, *, on_gpu: bool) -> Budget:
    tokens, while_decoding = (4096, 2048) if on_gpu else (1024, 256)
    # However many requests decode, a prompt still advances.
    least = requests + 128
    tokens, while_decoding = max(tokens, least), max(while_decoding, least)
    slack = min(512, while_decoding - least) if on_gpu else 0
    return Budget(requests, 16, tokens, while_decoding, not on_gpu, 768, 128, slack)
