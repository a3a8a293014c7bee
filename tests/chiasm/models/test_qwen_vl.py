"""The Qwen vision-language families: their configs as published, and their pictures' sizes."""

import json
import random

import pytest
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from chiasm.core.errors import ChiasmError, FatalError
from chiasm.core.generation import ImageLimits
from chiasm.models import describe
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.families.qwen_vl import QwenTiler
from tests.support import configs

rng = random.Random(0)
SIZES = [(1, 1), (200, 1), (1, 200), (42, 42), (48, 80), (70, 14), (4096, 4096), (8000, 6000)]
SIZES += [(rng.randint(30, 6000), rng.randint(30, 6000)) for _ in range(500)]
SIZES += [(rng.randint(1, 200), rng.randint(1, 200)) for _ in range(500)]


@pytest.mark.parametrize("px", [28, 32])
@pytest.mark.parametrize("limits", [(0, 0), (3136, 1003520), (0, 50176), (10**6, 10**6), (1, 1000)])
def test_sizes_are_the_processors(px, limits):
    tiler, (least, most) = QwenTiler(px, 65536, 12845056), limits
    for width, height in SIZES:
        plan = tiler.plan(width, height, ImageLimits(min_pixels=least, max_pixels=most))
        down, across = smart_resize(height, width, px, least or 65536, most or 12845056)
        assert plan.resized == (across, down) and plan.row_grid == (1, down // px, across // px)
        assert plan.rows == down * across // px**2


@pytest.mark.parametrize(
    "size, limits, message",
    [
        ((4021, 20), {}, "over 200 times as long"),
        ((8000, 6000), {"max_pixels": 10**9}, "8000×6016.* Lower max_pixels"),
        ((100, 100), {"min_pixels": 10**9}, "Lower min_pixels"),
    ],
)
def test_a_size_that_cannot_be_read_is_refused(size, limits, message):
    with pytest.raises(ChiasmError, match=message):
        QwenTiler(32, 65536, 1 << 24).plan(*size, ImageLimits(**limits))


def published(name):
    return json.loads(configs.shared(f"qwen/{name}.json").read_text())


def spec_of(folder, config, **files):
    for name, content in {"config": config, **files}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return describe(Checkpoint.open(str(folder)))


def test_flat_and_nested_configs_describe_the_same_model(tmp_path):
    both = published("olmOCR-2-7B-1025")
    flat = {key: value for key, value in both.items() if key != "text_config"}
    nested = {key: both[key] for key in ("architectures", "text_config", "vision_config")}
    spec = spec_of(tmp_path, both)
    assert spec == spec_of(tmp_path, flat) == spec_of(tmp_path, nested)
    assert (spec.decoder.hidden, spec.vision.hidden, spec.vision.window_side) == (3584, 1280, 4)
    assert set(range(32)) - spec.vision.windowed_layers == {7, 15, 23, 31}


def test_either_level_of_a_config_may_tie_the_embeddings(tmp_path):
    config, tied = published("Qwen3.5-9B"), {"tie_word_embeddings": True}
    inner = config | {"text_config": config["text_config"] | tied}
    answers = [spec_of(tmp_path, c).decoder.may_tie_head for c in (config, config | tied, inner)]
    assert answers == [False, True, True]


EDGES = {"shortest_edge": 5000, "longest_edge": 90000}
PIXELS = {"min_pixels": 5000, "max_pixels": 90000}


@pytest.mark.parametrize(
    "files",
    [
        {"preprocessor_config": PIXELS},
        {"preprocessor_config": {"size": PIXELS}},
        {"preprocessor_config": {"size": EDGES, "min_pixels": None, "max_pixels": None}},
        {"preprocessor_config": PIXELS | {"size": {"shortest_edge": 1, "longest_edge": 2}}},
        {"processor_config": {"image_processor": {"size": EDGES}}},
    ],
)
def test_every_spelling_of_the_pixel_limits(tmp_path, files):
    spec = spec_of(tmp_path, published("Qwen3.5-9B"), **files)
    assert spec.vision.tiler == QwenTiler(32, 5000, 90000)


def test_a_processor_that_contradicts_the_tower_is_refused(tmp_path):
    with pytest.raises(FatalError, match="patch_size = 14"):
        spec_of(tmp_path, published("Qwen3.5-9B"), preprocessor_config={"patch_size": 14})


def test_old_and_new_tensor_names_are_the_same_tensors(tmp_path):
    spec = spec_of(tmp_path, published("olmOCR-2-7B-1025"))
    for name, old in [
        ("model.visual.merger.ln_q.weight", "visual.merger.ln_q.weight"),
        ("model.language_model.norm.weight", "model.norm.weight"),
        ("lm_head.weight", "lm_head.weight"),
    ]:
        assert spec.canonical_name(name) == spec.canonical_name(old) == name
        assert name in [*spec.vision.tensors.values(), *spec.decoder.tensors.values()]
