"""The Gluon kernels. The interpreter cannot run them, so without Hopper they are only compiled."""

import json
import os
import subprocess
import sys

import pytest
import torch

from chiasm_kernels import gpus, plan_varlen, reference, triton_ops
from chiasm_kernels.probes import disagreement
from chiasm_kernels.quantized import Fp8Weight
from chiasm_kernels.triton_ops.hopper.skinny import skinny_linear
from tests.support.compiling import SHARED_KIB

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)

COMPILE = """
import json, torch
from chiasm_kernels import triton_ops
from chiasm_kernels.triton_ops.hopper.skinny import skinny_linear
from tests.support.compiling import compiling_for
x, weight = (torch.zeros(rows, 512, dtype=torch.bfloat16) for rows in (64, 128))
fp8 = [tensor.to(torch.float8_e4m3fn) for tensor in (x, weight)]
with compiling_for(90) as kernels:
    skinny_linear(x[:5], weight, x[0])
    skinny_linear(x, weight, gated=True)
    skinny_linear(*fp8, scales=(torch.ones(4, 64), torch.ones(4, 128)), dtype=x.dtype)
    for dtype in (torch.float16, torch.bfloat16):
        qkv = torch.zeros(200, 3, 2, 72, dtype=dtype).unbind(1)
        triton_ops.varlen_attention(*qkv, torch.zeros(2, 4, dtype=torch.int32))
print(json.dumps(kernels))
"""


def on_hopper(test):
    is_other = DEVICE.type == "cuda" and not gpus.is_hopper(DEVICE)
    return pytest.mark.gpu(pytest.mark.skipif(is_other, reason="needs a Hopper GPU")(test))


def normal(*shape, dtype=torch.bfloat16, scale=1.0):
    return (scale * torch.randn(shape, device=DEVICE)).to(dtype)


def test_they_compile_and_fit_registers_and_shared_memory():
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    kernels = json.loads(subprocess.check_output([sys.executable, "-c", COMPILE], env=env))
    assert [name for name, *_ in kernels] == ["_skinny"] * 3 + ["_hopper_varlen"] * 2
    # Attention spills some addresses before its loop. A block of scores would take 256 bytes.
    for name, _, spilled_bytes, shared_bytes in kernels:
        assert spilled_bytes < 256 and shared_bytes <= SHARED_KIB[90] << 10, name


@on_hopper
@HALVES
@pytest.mark.parametrize("tokens", [2, 9, 32, 47, 64])
def test_a_skinny_product_of_any_size(tokens, dtype):
    """Among them are tiles that are cut off, several waves, and two to four splits."""
    for outputs, inputs in [(5, 8), (1026, 200), (20_000, 520), (3584, 18944), (72, 12_296)]:
        x = normal(tokens, inputs, dtype=dtype)
        weight, bias = normal(outputs, inputs, dtype=dtype, scale=inputs**-0.5), x.new_ones(outputs)
        bias = bias.uniform_(-1, 1)
        expected = reference.linear(x.float(), weight.float(), bias.float()).to(dtype)
        first, again = (skinny_linear(x, weight, bias) for _ in range(2))
        assert disagreement([first], [expected], dtype) is None and torch.equal(first, again)


@on_hopper
@pytest.mark.parametrize("tokens", [3, 64])
def test_a_skinny_gated_product(tokens):
    for outputs, inputs in [(8, 64), (200, 200), (12_288, 4096), (40, 12_296)]:
        x, weight = normal(tokens, inputs), normal(2 * outputs, inputs, scale=inputs**-0.5)
        expected = reference.gated_linear(x.float(), weight.float()).bfloat16()
        assert disagreement([skinny_linear(x, weight, gated=True)], [expected], x.dtype) is None


@on_hopper
@pytest.mark.parametrize("tokens", [2, 30, 64])
def test_a_skinny_product_in_fp8(tokens):
    """Whole inputs up to 7 survive rounding, so only a wrong sum or scale shows."""
    for outputs, inputs in [(80, 128), (1040, 384), (3584, 18944)]:
        gains = 2.0 ** torch.randint(-3, 3, (tokens + outputs, inputs // 128, 1), device=DEVICE)
        x = torch.randint(-7, 8, (tokens, inputs // 128, 128), device=DEVICE)
        x[..., 0] = 7
        x = (x * gains[:tokens]).flatten(1).bfloat16()
        plain = (normal(outputs, inputs // 128, 128) * gains[tokens:]).flatten(1) / inputs**0.5
        weight = Fp8Weight.quantize(plain, grouped=True)
        exact = x.float() @ weight.dequantize().float().T
        assert (triton_ops.w8a8_linear(x, weight) - exact).norm() < 0.004 * exact.norm()


def attend(qkv, lengths, ops=triton_ops):
    table = torch.tensor(plan_varlen(lengths), dtype=torch.int32, device=DEVICE).view(-1, 4)
    return ops.varlen_attention(*qkv.unbind(1), table)


@on_hopper
@HALVES
@pytest.mark.parametrize("size", [64, 72, 80])
def test_attention_in_segments_of_any_length(size, dtype):
    lengths = [4, 64, 128, 132, 192, 196, 2100, *[16] * 70, 700]
    qkv = normal(sum(lengths), 3, 16, size, dtype=dtype)
    expected = attend(qkv.float(), lengths, reference).to(dtype)
    assert disagreement([attend(qkv, lengths)], [expected], dtype) is None


@on_hopper
def test_a_late_key_far_above_the_first_ones_changes_only_the_rows_that_match_it():
    lengths, plain = [300, 1000, 500], normal(1800, 3, 16, 72)
    plain[:, :2, :, 0] = 0
    odd = plain.clone()
    odd[[400, 1299], 0, 3, 0] = odd[1200, 1, 3, 0] = 40
    out, others = attend(odd, lengths), [row for row in range(1800) if row not in (400, 1299)]
    expected = attend(odd.float(), lengths, reference).bfloat16()
    assert disagreement([out], [expected], out.dtype) is None
    assert torch.equal(out[others], attend(plain, lengths)[others])


@on_hopper
@HALVES
def test_a_segment_has_the_same_bits_beside_neighbours_of_nan(dtype):
    own = normal(300, 3, 16, 72, dtype=dtype)
    beside = torch.cat([own[:52] * torch.nan, own, own[:8] * torch.nan])
    assert torch.equal(attend(beside, [52, 300, 8])[52:352], attend(own, [300]))
