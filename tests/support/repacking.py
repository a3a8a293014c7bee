"""Writes a Qwen checkpoint again: in another layout, or quantised by a format's own writer."""

import json
import re
import shutil
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

from benchmarks.checkpoint import AWQ, awq_layer

# What the publishers quantise: not the tower, the routers or DeltaNet's small gates.
QUANTISED = re.compile(r"(?!.*visual).*\.layers\..*(_proj|in_proj_qkv|in_proj_z)\.weight")


def repack(source, folder, tensors=dict, config=dict):
    """`tensors` and `config` each take the old dictionary, and return the new."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    changed = tensors(load_file(source / "model.safetensors"))
    save_file(
        {name: t.contiguous().clone() for name, t in changed.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(
        json.dumps(config(json.loads((source / "config.json").read_text())))
    )
    return folder


def single_experts(tensors):
    """From either layout of fused experts."""
    result = {}
    for name, tensor in tensors.items():
        prefix, _, kind = name.rpartition(".")
        if not prefix.endswith(".experts"):
            result[name] = tensor
            continue
        hidden = tensors[prefix.removesuffix("experts") + "gate.weight"].shape[1]
        if tensor.shape[2 if kind == "gate_up_proj" else 1] != hidden:
            tensor = tensor.mT
        roles = kind.split("_")[:-1]
        for expert, matrix in enumerate(tensor):
            for role, part in zip(roles, matrix.chunk(len(roles)), strict=True):
                result[f"{prefix}.{expert}.{role}_proj.weight"] = part
    return result


def fused_experts(tensors, *, inputs_first=False):
    """Any block scales are fused likewise."""
    result, groups = {}, {}
    for name, tensor in single_experts(tensors).items():
        if found := re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)_proj\.weight(.*)", name):
            fused = f"{found[1]}.{'down' if found[3] == 'down' else 'gate_up'}_proj{found[4]}"
            groups.setdefault(fused, {}).setdefault(int(found[2]), {})[found[3]] = tensor
        else:
            result[name] = tensor
    for name, experts in groups.items():
        stacked = torch.stack(
            [
                torch.cat([parts[role] for role in sorted(parts)])
                for _, parts in sorted(experts.items())
            ]
        )
        result[name] = stacked.mT if inputs_first else stacked
    return result


def _fine_grained_fp8(name, weight):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config())
    stored = Fp8Quantize(quantizer)._quantize_one(name, weight)
    return stored, Fp8Dequantize(quantizer)._dequantize_one(*stored.values(), torch.float32)


def _compressed_tensors(packing, **arguments):
    def write(name, weight):
        from compressed_tensors.compressors import ModelCompressor
        from compressed_tensors.quantization import (
            QuantizationConfig,
            apply_quantization_config,
            utils,
        )

        layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
        model, scheme = torch.nn.Sequential(layer), {"targets": ["Linear"], "weights": arguments}
        layer.weight.data = weight.clone()
        apply_quantization_config(
            model, QuantizationConfig(config_groups={"all": scheme}), show_progress=False
        )
        rows, columns = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
        groups = weight.reshape(rows, -1, columns, weight.shape[1] // columns)
        scale, zero = utils.calculate_qparams(
            groups.amin((1, 3)), groups.amax((1, 3)), layer.quantization_scheme.weights
        )
        layer.weight_scale.data.copy_(scale.reshape(layer.weight_scale.shape).bfloat16())
        layer.weight_zero_point.data.copy_(zero.reshape(layer.weight_scale.shape))
        compressor = ModelCompressor.from_pretrained_model(model, packing)
        compressor.compress_model(model)
        stored = {
            name.removesuffix("weight") + key: t.clone() for key, t in layer.state_dict().items()
        }
        compressor.decompress_model(model)
        return stored, layer.weight.data

    groups = {"group_0": {"targets": ["Linear"], "weights": arguments}}
    return {"quant_method": "compressed-tensors", "format": packing, "config_groups": groups}, write


FINE_GRAINED_FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
_FP8, _INT4 = dict(type="float", num_bits=8), dict(type="int", num_bits=4)
# Each format's `quantization_config`, and its writer of one matrix.
FORMATS = {
    "fp8-blocks": (FINE_GRAINED_FP8, _fine_grained_fp8),
    "ct-fp8-tensor": _compressed_tensors("float-quantized", **_FP8, strategy="tensor"),
    "ct-fp8-channel": _compressed_tensors("float-quantized", **_FP8, strategy="channel"),
    "ct-fp8-blocks": _compressed_tensors(
        "float-quantized", **_FP8, strategy="block", block_structure=[128, 128]
    ),
    "ct-w4a16-128": _compressed_tensors(
        "pack-quantized", **_INT4, strategy="group", group_size=128
    ),
    "ct-w4a16-32-zeros": _compressed_tensors(
        "pack-quantized", **_INT4, strategy="group", group_size=32, symmetric=False
    ),
    "ct-w4a16-channel": _compressed_tensors("pack-quantized", **_INT4, strategy="channel"),
    "awq": (AWQ, awq_layer),
}


def quantise(source, folder, form, then=dict):
    """Returns the quantised checkpoint, and a plain one of what its library reads back."""
    settings, write = FORMATS[form]
    stored = single_experts(load_file(source / "model.safetensors"))
    exact = dict(stored)
    for name in filter(QUANTISED.fullmatch, list(stored)):
        parts, exact[name] = write(name, stored.pop(name))
        stored |= parts
    return (
        repack(
            source,
            folder / form,
            lambda _: then(stored),
            lambda c: c | {"quantization_config": settings},
        ),
        repack(source, folder / "exact", lambda _: fused_experts(exact)),
    )
