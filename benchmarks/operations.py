"""Times each kernel against PyTorch's built-in, at the sizes of InternVL3-8B and Qwen3.5-9B.

    python -m benchmarks.operations

The last column is the kernel's share of the ceiling that binds it, as measured on this GPU.
Each case cycles through several copies of its inputs, which keeps all but the smallest out of L2.
"""

from array import array
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.timing import graph_ms, replay_ms
from chiasm_encoder.tower.tables import TableLayout
from chiasm_kernels import BLOCK_TOKENS, reference, triton_ops
from chiasm_kernels.attention_metadata import decode_wave, plan_attention, varlen_wave
from chiasm_kernels.recurrent import (
    DEFERRED_UPDATES,
    Decoding,
    DeltaNetWeights,
    StateCache,
    history_start,
    plan_states,
)

HIDDEN, MLP, HEADS, KV_HEADS, SIZE, VOCAB, PROMPT = 3584, 18944, 28, 4, 128, 151674, 2358
QWEN_VOCAB = 248320
COPIES = 6
DEVICE = torch.device("cuda")


@dataclass
class Case:
    operation: str
    arguments: tuple
    builtin: Callable | None
    size_bytes: int = 0
    flops: int = 0


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def add_norm():
    residual, update = normal(PROMPT, HIDDEN).float(), normal(PROMPT, HIDDEN)
    weight = normal(HIDDEN)

    def builtin():
        return F.rms_norm(residual.add_(update).bfloat16(), (HIDDEN,), weight)

    return Case("add_norm", (residual, update, weight, 1e-6), builtin, 12 * update.numel())


def silu_mul():
    x = normal(PROMPT, 2 * MLP)
    return Case("silu_mul", (x,), lambda: F.silu(x[:, :MLP]) * x[:, MLP:], 3 * x.numel())


def product(operation, outputs, inputs, tokens=1):
    x, weight = normal(tokens, inputs), normal(outputs, inputs)
    return Case(operation, (x, weight), lambda: F.linear(x, weight), weight.nbytes)


def gated_batch(tokens):
    x, weight = normal(tokens, HIDDEN), normal(2 * MLP, HIDDEN) / 60

    def builtin():
        gate, up = F.linear(x, weight).chunk(2, 1)
        return F.silu(gate) * up

    return Case("gated_linear", (x, weight), builtin, weight.nbytes, 2 * tokens * weight.numel())


def rope():
    qkv, cache = (
        normal(PROMPT, HEADS + 2 * KV_HEADS, SIZE),
        normal(2, 40, KV_HEADS, BLOCK_TOKENS, SIZE),
    )
    positions = torch.arange(PROMPT, dtype=torch.int32, device=DEVICE)
    arguments = qkv, positions, positions, normal(PROMPT, SIZE).float().tanh() / 2, *cache
    return Case("rope_and_store", arguments, None, 2 * qkv.nbytes)


def attention(sequences, cached, new, heads=HEADS, size=SIZE):
    """The built-in is cuDNN on contiguous keys, which a server would first have to gather."""
    blocks = -(-(cached + new) // BLOCK_TOKENS)
    tables = [(cached, new, range(n * blocks, (n + 1) * blocks)) for n in range(sequences)]
    q, cache = (
        normal(sequences * new, heads, size),
        normal(2, sequences * blocks, KV_HEADS, BLOCK_TOKENS, size),
    )
    dense = normal(2, sequences, KV_HEADS, cached + new, size)

    def builtin():
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            batched = q.view(sequences, new, heads, size).transpose(1, 2)
            return F.scaled_dot_product_attention(
                batched, *dense, is_causal=new > 1, enable_gqa=True
            )

    metadata = plan_attention(
        [(*t, new == 1) for t in tables], decode_wave(DEVICE, KV_HEADS, size)
    ).to(DEVICE)
    arguments = q, *cache, metadata, torch.empty_like(q)
    flops = 4 * q.numel() * (cached + new // 2)
    operation = "decode_attention" if new == 1 else "prefill_attention"
    return Case(operation, arguments, builtin, dense.nbytes, flops)


def deltanet(sequences, new):
    heads, size, channels = 32, 128, 64 * 128
    rates = -torch.rand(heads, device=DEVICE)
    weights = DeltaNetWeights(16, size, normal(4, channels), rates, rates, normal(size), 1e-6)
    record = 4 * history_start(size, size) + 3 * 3 * size * 2
    pool = torch.zeros(sequences, heads * record // 2, dtype=torch.bfloat16, device=DEVICE)
    tables = [[n] for n in range(sequences)]
    states = plan_states(
        ((own, [(new, own)], Decoding() if new == 1 else None) for own in tables),
        array("i"),
    )
    qkvz, gates = normal(sequences * new, channels + heads * size), normal(sequences * new, 64)
    arguments = qkvz, gates, weights, StateCache.of(pool, record, first_record=0), states.to(DEVICE)
    moved = pool.nbytes + pool.nbytes // (DEFERRED_UPDATES + 1 if new == 1 else 1)
    return Case("deltanet", arguments, None, moved + qkvz.nbytes * 4 // 3)


def tower_mlp():
    x, weight, bias = normal(8 * 1025, 1024), normal(4096, 1024) / 32, normal(4096)

    def builtin():
        return F.gelu(F.linear(x, weight, bias))

    flops = 2 * len(x) * weight.numel()
    return Case("activated_linear", (x, weight, bias, "gelu"), builtin, flops=flops)


def tower_attention():
    qkv = normal(8, 1025, 3, 16, 64).unbind(2)
    flops = 4 * qkv[0].numel() * 1025
    return Case("tile_attention", qkv, lambda: reference.tile_attention(*qkv), flops=flops)


def native_tower_attention(patches):
    qkv = normal(patches, 3, 16, 72).unbind(1)
    layout, rows = TableLayout(4, 0, patches, varlen_wave(DEVICE, 16)), patches // 4
    [chunk] = layout.read(torch.from_numpy(layout.write([(1, rows)], rows)).to(DEVICE), rows)
    table = chunk.tile_blocks

    def builtin():
        return reference.tile_attention(*(x[None] for x in qkv))

    return Case("varlen_attention", (*qkv, table), builtin, flops=4 * qkv[0].numel() * patches)


def sample(temperature, top_k, top_p):
    logits = 3 * normal(128, QWEN_VOCAB, dtype=torch.float32)
    settings = torch.tensor([[temperature, top_k, top_p, 0.0]], device=DEVICE).repeat(128, 1)
    keys = torch.randint(1 << 30, (128, 2), dtype=torch.int32, device=DEVICE)

    def builtin():
        return logits.sort().values.softmax(1).cumsum(1) if temperature else logits.argmax(1)

    return Case("sample", (logits, settings, keys), builtin, logits.nbytes)


def rule_out():
    logits = normal(128, QWEN_VOCAB, dtype=torch.float32)
    masks = torch.zeros(128, QWEN_VOCAB // 32, dtype=torch.int32, device=DEVICE)
    arguments = logits, torch.arange(128, dtype=torch.int32, device=DEVICE), masks, -1.0
    return Case("rule_out", arguments, lambda: reference.rule_out(*arguments), 2 * logits.nbytes)


def resize():
    image = torch.randint(256, (900, 1600, 3), dtype=torch.uint8, device=DEVICE)

    def builtin():
        pixels = image.permute(2, 0, 1)[None].float()
        return (
            F.interpolate(pixels, (896, 1792), mode="bicubic", antialias=True).clamp_(0, 255).byte()
        )

    return Case("resize", (image, 1792, 896, "bicubic"), builtin, image.nbytes + 896 * 1792 * 3)


CASES = {
    f"add_norm, {PROMPT} tokens": add_norm,
    f"silu_mul, {PROMPT} tokens": silu_mul,
    f"rope_and_store, {PROMPT} tokens": rope,
    "gated_linear, 1 token": lambda: product("gated_linear", 2 * MLP, HIDDEN),
    "gated_linear, 32 tokens": lambda: gated_batch(32),
    "gated_linear, 128 tokens": lambda: gated_batch(128),
    "gated_linear, 2048 tokens": lambda: gated_batch(2048),
    "linear (down), 1 token": lambda: product("linear", HIDDEN, MLP),
    "linear (down), 32 tokens": lambda: product("linear", HIDDEN, MLP, 32),
    "logits, 1 token": lambda: product("logits", VOCAB, HIDDEN),
    "decode_attention, 128 × 680": lambda: attention(128, 679, 1),
    "decode_attention, 64 × 2400": lambda: attention(64, 2399, 1),
    f"prefill_attention, {PROMPT}": lambda: attention(1, 0, PROMPT),
    "decode_attention, 128 × 680, heads of 256": lambda: attention(128, 679, 1, 16, 256),
    "prefill_attention, 4096, heads of 256": lambda: attention(1, 0, 4096, 16, 256),
    "deltanet, 128 decodes": lambda: deltanet(128, 1),
    "deltanet, prefill of 2048": lambda: deltanet(1, 2048),
    "activated_linear, 8 tiles": tower_mlp,
    "tile_attention, 8 tiles": tower_attention,
    "varlen_attention, 5600 patches": lambda: native_tower_attention(5600),
    "sample, 128 greedy": lambda: sample(0, 0, 1),
    "sample, 128 with top-p": lambda: sample(1, 0, 0.9),
    "sample, 128 with top-k and top-p": lambda: sample(0.7, 20, 0.8),
    "rule_out, 128 masks": rule_out,
    "resize, 1600×900": resize,
}


def ceilings():
    """Bytes read and FLOPs, per microsecond."""
    big, square = normal(1 << 30), normal(8192, 8192)
    return (
        big.nbytes / (1e3 * replay_ms(big.view(1 << 14, -1).view(torch.int64).sum)),
        2 * 8192**3 / (1e3 * replay_ms(lambda: square @ square, repeats=99)),
    )


def row(name, cases, bandwidth, rate):
    # So many passes take a recurrent state through all of its deferred updates.
    passes = cases * (DEFERRED_UPDATES + 1)

    def each():
        for case in passes:
            getattr(triton_ops, case.operation)(*case.arguments)

    kernel_us = 1e3 * graph_ms(each) / len(passes)
    builtin = "none"
    if cases[0].builtin:
        builtin = f"{1e3 * graph_ms(lambda: [case.builtin() for case in cases]) / COPIES:.0f}"
    floor_us, bound = max(
        (cases[0].size_bytes / bandwidth, "memory"), (cases[0].flops / rate, "FLOP/s")
    )
    share = f"{floor_us / kernel_us:.0%} of {bound}"
    return f"| {name} | {kernel_us:.0f} | {builtin} | {share} |"


@torch.inference_mode()
def main():
    bandwidth, rate = ceilings()
    print(f"{torch.cuda.get_device_name()}: {bandwidth / 1e6:.2f} TB/s, {rate / 1e6:.0f} TFLOP/s\n")
    print("| Operation | Kernel, µs | Built-in, µs | Share |\n|---|---|---|---|")
    for name, make in CASES.items():
        print(row(name, [make() for _ in range(COPIES)], bandwidth, rate), flush=True)


if __name__ == "__main__":
    main()
