"""Reads the schemes that scale RoPE."""

import dataclasses
import math

from chiasm.models.config import Config, UnsupportedError, require
from chiasm.models.spec import Rope


def describe_rope(config: Config, head_size: int) -> Rope:
    rope = _settings(config)
    pairs = int(head_size * (rope.get("partial_rotary_factor") or 1)) // 2
    section, interleaved = (
        tuple(rope.get("mrope_section") or ()),
        config.get("mrope_interleaved", False),
    )
    if section and (len(section) != 3 or not (interleaved or sum(section) == pairs)):
        raise ValueError(f"mrope_section {list(section)} must be three parts of {pairs}")
    scaled = _scaled(rope, float(rope.get("rope_theta") or 1e4), pairs)
    return dataclasses.replace(scaled, mrope_section=section, mrope_interleaved=interleaved)


def max_positions(config: Config) -> int:
    """Model cards turn YaRN on without raising max_position_embeddings."""
    rope, stated = _settings(config), int(config["max_position_embeddings"])
    if rope.get("rope_type", rope.get("type")) != "yarn":
        return stated
    original, factor = _yarn_range(rope)
    return max(stated, int(original * factor))


def _settings(config: Config) -> Config:
    """transformers 5 keeps together what earlier versions spread over the config."""
    scaling = config.get("rope_scaling") or {}
    named = {"rope_type": scaling["type"]} if "type" in scaling else {}
    return config | (config.get("rope_parameters") or {}) | named | scaling


def _scaled(rope: Config, theta: float, pairs: int) -> Rope:
    match rope.get("rope_type", rope.get("type")):
        # Dynamic NTK is plain RoPE up to max_position_embeddings, where sequences are capped.
        case None | "default" | "dynamic" | "mrope":
            return Rope(theta, (1.0,) * pairs)
        case "linear":
            return Rope(theta, (float(rope["factor"]),) * pairs)
        case "llama3":
            return Rope(theta, tuple(_llama3(rope, theta ** (-n / pairs)) for n in range(pairs)))
        case "su" | "longrope":
            return _longrope(rope, theta, pairs)
        case "yarn":
            return _yarn(rope, theta, pairs)
        case other:
            raise UnsupportedError(f"the RoPE scaling {other!r}")


def _yarn_range(rope: Config) -> tuple[int, float]:
    original = rope.get("original_max_position_embeddings") or rope["max_position_embeddings"]
    return original, rope.get("factor") or rope["max_position_embeddings"] / original


def _yarn(rope: Config, theta: float, pairs: int) -> Rope:
    """Frequencies that turn often within the trained length are kept, and slow ones stretched."""
    require(rope, mscale=None, mscale_all_dim=None)
    original, factor = _yarn_range(rope)
    first, last = (
        pairs * math.log(original / (turns * math.tau), theta)
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    shares = (min(max((n - first) / (last - first or 1e-3), 0), 1) for n in range(pairs))
    gain = rope.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1))
    return Rope(theta, tuple(1 / (1 - share + share / factor) for share in shares), gain)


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
