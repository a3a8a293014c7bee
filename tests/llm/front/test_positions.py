"""M-RoPE positions, from the front to the chunks, against transformers."""

import functools
import random
from array import array
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLModel

from chiasm.core.errors import ChiasmError
from chiasm.core.generation import Generation, Image, Span
from chiasm_llm.front.intake import Intake
from chiasm_llm.messages import Fetch, Ready
from chiasm_llm.scheduling.blocks import BlockPool
from chiasm_llm.scheduling.budget import Budget
from chiasm_llm.scheduling.pages import PagePool
from chiasm_llm.scheduling.scheduler import Scheduler

DECODER = SimpleNamespace(vocab=9, rope=SimpleNamespace(mrope_section=(2, 1, 1)))
INTAKE = Intake(SimpleNamespace(decoder=DECODER, feature_width=1), Ready(1000, "", "float32"))
ANSWER_TOKENS = 12


def submit_of(length, spans, grids):
    pairs = zip(spans, grids, strict=True)
    images = [Image(bytes(2 * span.length), features="float16", grid=grid) for span, grid in pairs]
    generation = Generation([1] * length, spans=spans, max_tokens=ANSWER_TOKENS)
    return INTAKE.check(0, generation, INTAKE.check_images(images))


def planned_positions(submit, step_tokens):
    limits = Budget(requests=1, tokens=step_tokens, tokens_while_decoding=step_tokens)
    scheduler = Scheduler(limits, BlockPool(99), PagePool(99, 4), 4, prefix_caching=False)
    scheduler.add(submit)
    positions = []
    while scheduler.load().waiting or scheduler.load().running:
        scheduler.admit()
        for notice in scheduler.take_notices():
            for ticket, _, _ in notice.slices if isinstance(notice, Fetch) else ():
                scheduler.arrived(ticket, None)
        (chunk,) = (step := scheduler.plan()).chunks
        first = chunk.start + chunk.rope_offset
        plain = np.arange(first, first + chunk.count).repeat(3)
        positions += list(chunk.positions or plain)
        scheduler.complete(step, [1], {})
    return np.reshape(positions, (-1, 3)).T.tolist()


def transformers_positions(length, spans, grids):
    kinds = torch.zeros(1, length, dtype=torch.long)
    for span in spans:
        kinds[0, span.position : span.position + span.length] = 1
    model = SimpleNamespace(
        config=SimpleNamespace(vision_config=SimpleNamespace(spatial_merge_size=2))
    )
    model.get_vision_position_ids = functools.partial(Qwen3VLModel.get_vision_position_ids, model)
    patches = torch.tensor(grids) * torch.tensor([1, 2, 2])
    positions, _ = Qwen3VLModel.get_rope_index(
        model, input_ids=kinds, mm_token_type_ids=kinds, image_grid_thw=patches
    )
    return positions[:, 0].tolist()


@pytest.mark.parametrize("seed", range(10))
def test_positions_equal_those_of_transformers(seed):
    rng, length, spans, grids = random.Random(seed), 0, [], []
    for image in range(rng.randint(1, 4)):
        length += rng.randint(bool(image), 5)
        grids.append((1, rng.randint(1, 7), rng.randint(1, 7)))
        spans.append(Span(image, 0, length, grids[-1][1] * grids[-1][2]))
        length += spans[-1].length
    length += rng.randint(0, 5)
    expected = transformers_positions(length + ANSWER_TOKENS - 1, spans, grids)
    for step_tokens in (1, 7, 500):
        assert planned_positions(submit_of(length, spans, grids), step_tokens) == expected


def test_the_same_rows_in_another_grid_are_another_prefix():
    tall, flat = (submit_of(9, [Span(0, 0, 1, 6)], [grid]) for grid in [(1, 3, 2), (1, 2, 3)])
    assert array("q", tall.keys)[1] != array("q", flat.keys)[1]


@pytest.mark.parametrize("grid", [None, (1, 2, 2)])
def test_feature_rows_need_their_grid(grid):
    with pytest.raises(ChiasmError, match=r"Image 1: .* its 6 rows need a grid"):
        submit_of(9, [Span(0, 0, 1, 6)], [grid])


def test_a_span_must_cover_its_whole_image():
    images = INTAKE.check_images([Image(bytes(12), features="float16", grid=(1, 2, 3))])
    with pytest.raises(ChiasmError, match="must cover all 6 rows"):
        INTAKE.check(0, Generation([1] * 9, spans=[Span(0, 0, 1, 5)]), images)
