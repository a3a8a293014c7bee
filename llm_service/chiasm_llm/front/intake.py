"""Checks a request before anything of it reaches a rank, and computes its cache keys."""

import dataclasses
import hashlib
import math
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from chiasm.core.errors import ChiasmError, context_exceeded, invalid, prompt_too_long
from chiasm.core.generation import Generation, Image, Sampling
from chiasm.core.limits import (
    LOGIT_BIAS_RANGE,
    MAX_BANNED_SEQUENCES,
    MAX_GRAMMAR_BYTES,
    MAX_LOGPROB_TOKEN_IDS,
    MAX_PREDICTION_TOKENS,
    MAX_TILES,
    MAX_TOP_LOGPROBS,
    SAMPLING_RANGES,
)
from chiasm.models import ModelSpec
from chiasm.models.adapters import Adapters
from chiasm.models.media import plan_of
from chiasm_llm.front.positions import Grid, mrope_positions
from chiasm_llm.messages import Ready, Submit

_MAX_TENANT_CHARACTERS = 128
_TENANT_WEIGHTS = (1e-3, 1e6)
# Each costs a hash at every look-up, and state is saved only at the first and the last few.
_MAX_CACHE_POINTS = 16


@dataclass(frozen=True)
class CheckedImage:
    """An image whose rows have been counted."""

    image: Image
    # Of everything that decides its rows and their positions.
    digest: bytes
    rows: int
    # The (time, height, width) in which the rows lie, for M-RoPE.
    grid: Grid | None
    # The file's SHA-256.
    file_digest: bytes = b""
    # Its request's, for the encoder's cache.
    cache_salt: str = ""
    adapter: str = ""


@dataclass(frozen=True)
class Intake:
    """Turns a client's request into the scheduler's, or refuses it."""

    spec: ModelSpec
    ready: Ready
    adapters: Adapters = dataclasses.field(default_factory=Adapters)

    def check_images(self, given: Sequence[Image]) -> list[CheckedImage]:
        """It hashes every file, so large ones are best checked in a thread."""
        checked = []
        # The excerpts of a document or a video share one object, which is hashed once.
        digests: dict[int, bytes] = {}
        for index, image in enumerate(given):
            if id(image.data) not in digests:
                digests[id(image.data)] = hashlib.sha256(image.data).digest()
            try:
                rows, grid, recipe = self._measure(image)
            except ChiasmError as error:
                raise error.about_image(index) from None
            file_digest = digests[id(image.data)]
            digest = hashlib.sha256(file_digest + recipe.encode()).digest()
            checked.append(CheckedImage(image, digest, rows, grid, file_digest))
        return checked

    def check(self, request: int, generation: Generation, checked: list[CheckedImage]) -> Submit:
        prompt_tokens = len(generation.prompt_ids)
        tokens = generation.prompt_ids + generation.output_ids
        limit = self._limit(generation)
        if len(tokens) >= limit:
            raise invalid(f"output_ids already fills the limit of {limit} tokens.", "output_ids")
        self._check_ids("prompt_ids", generation.prompt_ids)
        self._check_ids("output_ids", generation.output_ids)
        self._check_ids("stop_token_ids", generation.stop_token_ids)
        self._check_ids("logit_bias", generation.sampling.logit_bias)
        self._check_ids("banned_sequences", chain(*generation.sampling.banned_sequences))
        self._check_ids("allowed_token_ids", generation.sampling.allowed_token_ids)
        self._check_ids("logprob_token_ids", generation.sampling.logprob_token_ids)
        _check_sampling(generation.sampling)
        if generation.sampling.prompt_logprobs is not None and generation.output_ids:
            raise invalid("prompt_logprobs cannot go with output_ids.", "prompt_logprobs")
        if generation.sampling.grammar and not generation.stop_token_ids:
            raise invalid("A grammar needs stop_token_ids, for its answer to end.", "grammar")
        _check_spans(generation, checked)

        # Placeholder ids are the same for every picture, so its rows get keys of their own.
        ids = array("i", tokens)
        keys = np.array(ids, np.int64)
        row_keys = [hashlib.shake_128(image.digest).digest(8 * image.rows) for image in checked]
        for span in generation.spans:
            rows = np.frombuffer(row_keys[span.image], np.int64, span.length, 8 * span.row_start)
            keys[span.position : span.position + span.length] = rows | np.iinfo(np.int64).min
        positions, delta = b"", 0
        if self._has_mrope() and generation.spans:
            excerpts = [checked[span.image].image.excerpt for span in generation.spans]
            times = [excerpt.time_position if excerpt else None for excerpt in excerpts]
            grids = _whole_grids(generation, checked)
            positions, delta = mrope_positions(generation.spans, grids, times)
            if delta > 0:
                limit = min(limit, self._limit_by_positions(len(tokens), delta))
        points = sorted({point for point in generation.cache_points if 0 < point < prompt_tokens})
        del points[1 : 1 - _MAX_CACHE_POINTS]
        return Submit(
            request,
            ids.tobytes(),
            keys.tobytes(),
            prompt_tokens,
            limit,
            generation.spans,
            generation.sampling,
            frozenset(generation.stop_token_ids),
            tenant=generation.tenant,
            tenant_weight=generation.tenant_weight,
            priority=generation.priority,
            cache_salt=generation.cache_salt,
            cache_points=points,
            mrope_positions=positions,
            mrope_delta=delta,
            adapter=self.adapters.number(generation.adapter),
            prediction=self.check_prediction(generation.prediction_ids),
        )

    def check_prediction(self, ids: Sequence[int]) -> bytes:
        if len(ids) > MAX_PREDICTION_TOKENS:
            message = f"prediction_ids is limited to {MAX_PREDICTION_TOKENS} tokens."
            raise invalid(message, "prediction_ids")
        self._check_ids("prediction_ids", ids)
        return array("i", ids).tobytes()

    def _has_mrope(self) -> bool:
        return bool(self.spec.decoder.rope.mrope_section)

    def _limit(self, generation: Generation) -> int:
        length, most = len(generation.prompt_ids), self.ready.max_model_len
        if not length:
            raise invalid("prompt_ids is empty.", "prompt_ids")
        if length >= most:
            image_tokens = min(length, sum(span.length for span in generation.spans))
            raise prompt_too_long(length - image_tokens, image_tokens, most, self.ready.reason)
        return min(most, length + (generation.max_tokens or most))

    def _limit_by_positions(self, tokens: int, delta: int) -> int:
        """A video's positions may follow the clock, and so run `delta` ahead of its tokens."""
        most = self.spec.decoder.max_positions
        if tokens + delta >= most:
            raise context_exceeded(
                most,
                "This model gives a video positions by its duration, so the prompt takes up "
                f"{tokens + delta} of them. Send a shorter video.",
            )
        return most - delta

    def _check_ids(self, field: str, ids: Iterable[int]) -> None:
        vocab = self.spec.decoder.vocab
        if (largest := max(ids, default=0)) >= vocab:
            raise invalid(f"{field} holds the id {largest}, but ids end at {vocab - 1}.", field)

    def _measure(self, image: Image) -> tuple[int, Grid | None, str]:
        """The image's rows, their grid, and how they are made from its bytes."""
        if image.features is not None:
            row_bytes = self.spec.feature_width * np.dtype(image.features).itemsize
            if not image.data or len(image.data) % row_bytes:
                raise invalid(
                    f"its {len(image.data)} bytes are not whole rows of "
                    f"{self.spec.feature_width} {image.features} values."
                )
            if not np.isfinite(np.frombuffer(image.data, image.features)).all():
                raise invalid("its features hold NaN or infinity.")
            rows = len(image.data) // row_bytes
            if self._has_mrope() and math.prod(image.grid or [0]) != rows:
                raise invalid(
                    f"this model places feature rows in a grid (M-RoPE), so its {rows} rows need a "
                    "grid of time, height and width with that product. Or send the image file."
                )
            return rows, image.grid, f"{image.features} {image.grid}"
        if self.spec.vision is None:
            raise invalid("this model reads text only.")
        if image.limits.max_tiles > MAX_TILES:
            raise invalid(f"max_tiles is {image.limits.max_tiles}; the limit is {MAX_TILES}.")
        plan = plan_of(self.spec.vision, image)
        return plan.rows, plan.row_grid, repr((plan, image.excerpt))


def _check_sampling(sampling: Sampling) -> None:
    for field, ranges in SAMPLING_RANGES.items():
        least, most = ranges.service
        if not least <= (value := getattr(sampling, field)) <= most:
            raise invalid(f"{field} is {value:g}; it must lie in {least:g}..{most:g}.", field)
    for field, count, limit in (
        ("top_logprobs", sampling.top_logprobs, MAX_TOP_LOGPROBS),
        ("prompt_logprobs", sampling.prompt_logprobs, MAX_TOP_LOGPROBS),
        ("logprob_token_ids", len(sampling.logprob_token_ids), MAX_LOGPROB_TOKEN_IDS),
    ):
        if (count or 0) > limit:
            raise invalid(f"{field} is limited to {limit}.", field)
    least, most = LOGIT_BIAS_RANGE.service
    if not all(least <= bias <= most for bias in sampling.logit_bias.values()):
        raise invalid(f"logit_bias values must lie in {least:g}..{most:g}.", "logit_bias")
    if len(sampling.banned_sequences) > MAX_BANNED_SEQUENCES or [] in sampling.banned_sequences:
        message = f"banned_sequences is limited to {MAX_BANNED_SEQUENCES}, none of them empty."
        raise invalid(message, "banned_sequences")
    if len(sampling.grammar.encode()) > MAX_GRAMMAR_BYTES:
        raise invalid(f"grammar is limited to {MAX_GRAMMAR_BYTES} bytes.", "grammar")


def _check_spans(generation: Generation, checked: list[CheckedImage]) -> None:
    covered = 0
    for index, span in enumerate(generation.spans):
        problem = None
        if span.image >= len(checked):
            problem = f"names image {span.image}, but there are {len(checked)} images"
        elif not span.length:
            problem = "is empty"
        elif span.position < covered:
            problem = "overlaps the span before it, or comes before it"
        elif (covered := span.position + span.length) > len(generation.prompt_ids):
            problem = f"ends at {covered}, past the prompt's {len(generation.prompt_ids)} tokens"
        elif span.row_start + span.length > checked[span.image].rows:
            problem = f"reaches past the {checked[span.image].rows} rows of its image"
        if problem:
            raise invalid(f"spans[{index}] {problem}.", "spans")


def _whole_grids(generation: Generation, checked: list[CheckedImage]) -> list[Grid]:
    """Each span's grid. Positions within a part of a grid would have no meaning to the model."""
    grids = []
    for index, span in enumerate(generation.spans):
        image = checked[span.image]
        if image.grid is None or span.length != image.rows:
            message = f"spans[{index}] must cover all {image.rows} rows of its image (M-RoPE)."
            raise invalid(message, "spans")
        grids.append(image.grid)
    return grids


def check_tenant(name: str, weight: float) -> None:
    """The name goes into log lines, so it cannot hold a line break."""
    if len(name) > _MAX_TENANT_CHARACTERS or not name.isprintable():
        message = f"tenant is limited to {_MAX_TENANT_CHARACTERS} printable characters."
        raise invalid(message, "tenant")
    least, most = _TENANT_WEIGHTS
    if not least <= weight <= most:
        message = f"tenant_weight is {weight:g}; it must lie in {least:g}..{most:g}."
        raise invalid(message, "tenant_weight")
