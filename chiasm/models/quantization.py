"""Reads a checkpoint's `quantization_config`, and refuses the formats that Chiasm cannot serve."""

import re
from dataclasses import dataclass
from typing import Any

# Inputs that share a scale: in 4-bit formats, and along both sides of an FP8 block.
INT4_GROUPS = (32, 64, 128)
FP8_BLOCK = 128


@dataclass(frozen=True)
class Quantization:
    """What the config says of a quantised checkpoint, which the memory plan goes by.

    The loader goes by each matrix's own tensors, since exporters differ in how they list
    exceptions.
    """

    # For each format in use, the bytes in memory of one weight, scales included.
    itemsizes: tuple[float, ...]
    # Regular expressions for the modules that stay in 16 bits.
    unquantized: tuple[str, ...]

    @property
    def has_fp8(self) -> bool:
        return max(self.itemsizes) >= 1

    @property
    def has_int4(self) -> bool:
        return min(self.itemsizes) < 1

    def covers(self, name: str) -> bool:
        module = name.removesuffix(".weight")
        return not any(re.search(pattern, module) for pattern in self.unquantized)


class UnsupportedQuantizationError(Exception):
    """Names the format, or the setting of it, that is not served."""


def describe_quantization(settings: dict[str, Any]) -> Quantization:
    match settings.get("quant_method", "bitsandbytes"):
        case "awq":
            sizes = [_awq(settings)]
        case "fp8":
            sizes = [_fp8(settings.get("weight_block_size"))]
        case "compressed-tensors":
            sizes = _compressed_tensors(settings)
        case other:
            raise UnsupportedQuantizationError(f"the quantisation {other!r}")
    lists = ("modules_to_not_convert", "ignored_layers", "ignore")
    return Quantization(
        tuple(sizes), tuple(_pattern(m) for key in lists for m in settings.get(key) or ())
    )


def _awq(settings: dict[str, Any]) -> float:
    packing = str(settings.get("version") or settings.get("format") or "gemm").lower()
    given = settings | {"version": packing}
    _require("AWQ", given, bits=(4,), group_size=INT4_GROUPS, zero_point=(True,), version=("gemm",))
    return 0.5 + 4 / int(settings.get("group_size") or 128)


def _fp8(block: list[int] | None) -> float:
    _require("FP8", {"blocks": block}, blocks=([FP8_BLOCK] * 2,))
    return 1 + 4 / FP8_BLOCK if block else 1


def _compressed_tensors(settings: dict[str, Any]) -> list[float]:
    name, sparsity = "compressed-tensors", settings.get("sparsity_config") or {}
    _require(name, settings, transform_config=({},), quantization_status=("compressed", "frozen"))
    _require(f"{name} sparsity", sparsity, format=("dense",))
    sizes = []
    for group in settings["config_groups"].values():
        weights, packing = group["weights"], group.get("format") or settings.get("format")
        match weights.get("type"), weights.get("num_bits"), packing:
            case "float", 8, "float-quantized" | "naive-quantized":
                _require(f"{name} FP8", weights, strategy=("tensor", "channel", "block"))
                sizes.append(_fp8(weights.get("block_structure")))
            case "int", 4, "pack-quantized":
                _require(f"{name} W4A16", group, input_activations=())
                _require(
                    f"{name} W4A16",
                    weights,
                    group_size=(*INT4_GROUPS, -1),
                    actorder=(False, "weight", "static"),
                )
                sizes.append(0.5 + 4 / max(weights.get("group_size") or 128, 32))
            case kind, bits, _:
                raise UnsupportedQuantizationError(f"{name} with {kind}{bits} weights ({packing})")
    return sizes


def _require(name: str, settings: dict[str, Any], **allowed: tuple[object, ...]) -> None:
    for key, values in allowed.items():
        if settings.get(key) not in (None, *values):
            raise UnsupportedQuantizationError(f"{name} with {key} = {settings[key]!r:.80}")


def _pattern(module: str) -> str:
    """Layouts differ in what comes before `layers`, so a module's name is matched from there on."""
    if module.startswith("re:"):
        return module.removeprefix("re:")
    return re.escape(module[max(0, module.find(".layers.")) :].rstrip(".")) + r"(\.|$)"
