"""Describes Qwen3.5's multi-token prediction (MTP) layer, whose tensors are named `mtp.*`."""

from dataclasses import replace

from chiasm.core.errors import FatalError
from chiasm.models.spec import ModelSpec

PREFIX = "mtp."


def with_mtp(spec: ModelSpec) -> ModelSpec:
    """It is like one of the model's attention layers, and shares the embedding and the head."""
    decoder = spec.decoder
    if decoder.deltanet is None:
        raise FatalError("--draft-sources has mtp, but only Qwen3.5 models have an MTP layer.")
    body = decoder.tensors["final_norm"].removesuffix("norm.weight")
    tensors = {
        role: name if role in ("embedding", "head") else PREFIX + name.removeprefix(body)
        for role, name in decoder.tensors.items()
    } | {
        "embedding_norm": PREFIX + "pre_fc_norm_embedding.weight",
        "hidden_norm": PREFIX + "pre_fc_norm_hidden.weight",
        "join": PREFIX + "fc.weight",
    }
    return replace(
        spec,
        decoder=replace(decoder, mtp=replace(decoder, layers=1, deltanet=None, tensors=tensors)),
        unused_prefixes=tuple(prefix for prefix in spec.unused_prefixes if prefix != PREFIX),
    )
