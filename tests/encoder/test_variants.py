"""An encoder with excerpts, adapters, quantised weights or a broken kernel, on each device."""

import asyncio
import dataclasses
import io
import re
from unittest import mock

import numpy as np
import pytest
import torch
import transformers as tf

from chiasm.core.errors import FatalError
from chiasm.core.generation import ImageLimits
from chiasm.models.media import MediaPlanner, Selection
from chiasm.options import ComputeOptions, EncoderOptions
from chiasm_encoder import service
from chiasm_encoder.files import MissingFileError
from chiasm_encoder.runner import TowerRunner
from chiasm_kernels import selection
from tests.support.media import numbered_pdf, rendered, video_of
from tests.support.pictures import file_of, picture

# The device, its dtype, and the relative error that rounding explains there.
DEVICES = pytest.mark.parametrize(
    "device, dtype, tolerance",
    [
        pytest.param("cpu", "float32", 2e-3, id="cpu"),
        pytest.param("cuda:0", "float16", 2e-2, id="gpu", marks=pytest.mark.gpu),
    ],
)


def error(rows, expected):
    assert rows.shape == expected.shape
    rows, expected = rows.astype(np.float32), expected.astype(np.float32)
    return np.linalg.norm(rows - expected) / np.linalg.norm(expected)


async def rows_of(encoder, source):
    return np.concatenate([r async for _, r in encoder.encode(source, range(source.plan.rows))])


async def picture_rows(encoder, image, adapter=0):
    return await rows_of(encoder, await encoder.open(file_of(image), ImageLimits(), b"", adapter))


async def file_rows(encoder, vision, data):
    planned = MediaPlanner(vision, encoder.files.workers).plan(data, ImageLimits(), Selection())
    digest = await encoder.store(data)
    sources = [encoder.open_excerpt(digest, i.excerpt, i.limits) for i in planned.images]
    with pytest.raises(MissingFileError):
        excerpt = planned.images[0].excerpt
        await rows_of(encoder, encoder.open_excerpt(digest, excerpt, ImageLimits(), b"other salt"))
    return await asyncio.gather(*(rows_of(encoder, source) for source in sources))


@DEVICES
def test_pages_give_the_features_of_their_renderings(write_qwen, device, dtype, tolerance):
    qwen = write_qwen("qwen3")
    data = numbered_pdf(
        3, "/MediaBox [0 0 100 60]" if device == "cpu" else "/MediaBox [0 0 595 842]"
    )

    async def run():
        async with qwen.encoder(device, dtype) as encoder:
            return await file_rows(encoder, qwen.spec.vision, data)

    for page, rows in enumerate(asyncio.run(run()), 1):
        assert error(rows, qwen.features(rendered(data, page), device)) < tolerance


@DEVICES
@pytest.mark.parametrize("name", ["qwen2.5", "qwen3"])
def test_frames_give_transformers_features(write_qwen, name, device, dtype, tolerance):
    import av

    qwen, data = write_qwen(name), video_of([picture(n, 190, 130) for n in range(4)], rate=2)
    with av.open(io.BytesIO(data)) as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    processor = tf.Qwen2VLVideoProcessor.from_pretrained(qwen.folder)
    inputs = processor(videos=[frames], return_tensors="pt")
    with torch.inference_mode():
        output = qwen.oracle(inputs["pixel_values_videos"], grid_thw=inputs["video_grid_thw"])
    levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or [])]

    async def run():
        async with qwen.encoder(device, dtype) as encoder:
            return await file_rows(encoder, qwen.spec.vision, data)

    assert error(np.concatenate(asyncio.run(run())), torch.cat(levels, 1).numpy()) < tolerance


def write_adapter(qwen, folder, targets, rank):
    """Returns the model with PEFT's own layers in its tower."""
    import peft

    model = tf.AutoModelForImageTextToText.from_pretrained(qwen.folder)
    modules = [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and re.search(targets, name)
    ]
    torch.manual_seed(rank)
    config = peft.LoraConfig(r=rank, lora_alpha=12, target_modules=modules, init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained(folder, save_embedding_layers=False)
    return dataclasses.replace(qwen, oracle=model.model.visual)


@DEVICES
@pytest.mark.parametrize("name", ["qwen2.5", "qwen3"])
def test_adapters_equal_peft_and_are_cached_apart(
    write_qwen, tmp_path, name, device, dtype, tolerance
):
    qwen, targets = write_qwen(name), {"all": "visual", "text": "q_proj", "projector": "merger"}
    folders = {adapter: str(tmp_path / adapter) for adapter in targets}
    models = {
        adapter: write_adapter(qwen, folders[adapter], pattern, rank=4 + 8 * index)
        for index, (adapter, pattern) in enumerate(targets.items())
    }
    # The second counts as large, so that it runs in steps between other adapters' batches.
    px = qwen.spec.vision.square_px
    pictures = [picture(1, 3 * px, 2 * px), picture(2, 10 * px, 7 * px)]

    async def run():
        async with qwen.encoder(device, dtype, folders) as encoder:
            numbers = qwen.loaded.adapters
            assert numbers == {"all": 1, "projector": 2, "text": 0} and not qwen.loaded.fallbacks
            calls = [picture_rows(encoder, p, numbers[a]) for a in targets for p in pictures]
            with mock.patch.object(TowerRunner, "large_rows", 32):
                results = await asyncio.gather(*calls)
            assert np.array_equal(await picture_rows(encoder, pictures[0], 1), results[0])
            assert encoder.tiles_encoded == 6
            return results

    expected = [model.features(image) for model in models.values() for image in pictures]
    assert error(expected[0], expected[2]) > 5 * tolerance < error(expected[4], expected[2])
    for rows, wanted in zip(asyncio.run(run()), expected, strict=True):
        assert error(rows, wanted) < tolerance


def test_a_quantised_tower_is_dequantised(write_qwen, tmp_path, monkeypatch):
    from tests.support import repacking

    qwen, image = write_qwen("qwen3"), picture(1, 96, 64)
    monkeypatch.setattr(repacking, "QUANTISED", re.compile(r".*blocks.*(qkv|proj|fc\d)\.weight"))

    async def run(folder):
        async with dataclasses.replace(qwen, folder=folder).encoder() as encoder:
            return await picture_rows(encoder, image)

    folders = repacking.quantise(qwen.folder, tmp_path, "ct-fp8-channel")
    quantised, exact = (asyncio.run(run(folder)) for folder in folders)
    assert error(quantised, exact) < 1e-5 and error(quantised, qwen.features(image)) > 1e-3


@DEVICES
def test_a_broken_kernel_falls_back_and_is_reported(
    write_qwen, monkeypatch, device, dtype, tolerance
):
    qwen, image = write_qwen("qwen2.5"), picture(1, 140, 168)
    find, select = selection._triton_kernel, service.select_tower_kernels

    def with_wrong_attention(name):
        right = selection.reference_op(name)
        return (lambda *x: 2 * right(*x)) if name == "varlen_attention" else find(name)

    def select_as_on_a_gpu(*arguments):
        kernels, name = select(*arguments), "varlen_attention"
        problem = selection.check_kernel(name, kernels._probes)
        kernels.varlen_attention = kernels._verdict(name, problem)
        return kernels

    monkeypatch.setattr(selection, "_triton_kernel", with_wrong_attention)
    if device == "cpu":
        monkeypatch.setattr(service, "select_tower_kernels", select_as_on_a_gpu)

    async def run():
        async with qwen.encoder(device, dtype) as encoder:
            return await picture_rows(encoder, image)

    assert error(asyncio.run(run()), qwen.features(image)) < tolerance
    assert list(qwen.loaded.fallbacks) == ["varlen_attention"]
    assert "differs" in qwen.loaded.fallbacks["varlen_attention"]
    strict = ComputeOptions(device=device, dtype=dtype, require_kernels=True)
    with pytest.raises(FatalError, match="varlen_attention"):
        service.load(qwen.checkpoint, qwen.spec, strict, EncoderOptions())


@DEVICES
def test_a_tower_rounded_to_fp8_stays_close(qwen, device, dtype, tolerance):
    """Three bits of mantissa err by about 3% in each product, and the layers are few."""
    image = picture(0, 333, 190)

    async def run():
        async with qwen.encoder(device, dtype, encoder_quantization="fp8") as encoder:
            return await picture_rows(encoder, image)

    assert 0.01 < error(asyncio.run(run()), qwen.features(image)) < 0.15
    assert not qwen.loaded.fallbacks
