"""Reads the schemes that scale RoPE."""

import math

from chiasm.models.config import Config, UnsupportedError, require
from chiasm.models.spec import Rope


def describe_rope(config: Config, head_size: int) -> Rope:
    # transformers 5 keeps together what earlier versions spread over the config.
    rope = config | (config.get("rope_parameters") or config.get("rope_scaling") or {})
    require(rope, partial_rotary_factor=1)
    theta, pairs = float(rope.get("rope_theta") or 1e4), head_size // 2
    match rope.get("rope_type", rope.get("type")):
        # Dynamic NTK is plain RoPE up to max_position_embeddings, where sequences are capped.
        case None | "default" | "dynamic":
            return Rope(theta, (1.0,) * pairs)
        case "linear":
            return Rope(theta, (float(rope["factor"]),) * pairs)
        case "llama3":
            return Rope(theta, tuple(_llama3(rope, theta ** (-n / pairs)) for n in range(pairs)))
        case "su" | "longrope":
            return _longrope(rope, theta, pairs)
        case other:
            raise UnsupportedError(f"the RoPE scaling {other!r}")


def _llama3(rope: Config, frequency: float) -> float:
    """Slow frequencies are stretched, fast ones are not, and those between are blended."""
    turns = rope["original_max_position_embeddings"] * frequency / math.tau
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = min(max((turns - low) / (high - low), 0), 1)
    return float(1 / (kept + (1 - kept) / rope["factor"]))


def _longrope(rope: Config, theta: float, pairs: int) -> Rope:
    short, long = (tuple(map(float, rope[f"{key}_factor"])) for key in ("short", "long"))
    if not len(short) == len(long) == pairs:
        raise ValueError(f"short_factor and long_factor must have {pairs} entries")
    switch = rope["original_max_position_embeddings"]
    factor = rope.get("factor") or rope["max_position_embeddings"] / switch
    gain = math.sqrt(1 + math.log(max(factor, 1)) / math.log(switch))
    return Rope(theta, short, rope.get("attention_factor") or gain, switch, long)
