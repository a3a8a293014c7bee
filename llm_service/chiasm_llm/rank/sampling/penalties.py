"""Penalties, bias and forbidden tokens, as sparse updates for the whole batch."""

from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from chiasm.core.generation import Sampling
from chiasm_llm.rank.transfer import upload
from chiasm_llm.scheduling.sequence import SequenceState
from chiasm_llm.scheduling.step import Step

# Finite and added, so that the sampler can still tell a forbidden token from a broken logit.
FORBIDDEN = -1e30
_PAGE_ENTRIES = 256
_NO_DRAFT: list[int] = []

_Update = tuple[npt.ArrayLike, npt.ArrayLike]


@dataclass(slots=True)
class _History:
    """The host's index to one request's entries in the table."""

    # How many of the request's tokens, prompt included, have been counted.
    counted: int
    pages: "array[int]" = field(default_factory=lambda: array("q"))
    # For each distinct token: its entry, and how often the answer has it.
    entries: dict[int, int] = field(default_factory=dict)
    counts: Counter[int] = field(default_factory=Counter)


class Penalties:
    """Adjusts logits for penalties, bias and forbidden tokens.

    The penalties of each request's distinct tokens stay in a paged table on the device. A step
    uploads only what its newest tokens changed, so its host time does not grow with the context.
    """

    def __init__(self) -> None:
        self._histories: dict[SequenceState, _History] = {}
        # [pages, _PAGE_ENTRIES, (token, divisor, term)]. float32 holds ids up to 2**24 exactly.
        self._table = torch.empty(0, _PAGE_ENTRIES, 3)
        self._pages = 0
        self._free: list[int] = []
        self._new_pages: list[int] = []

    def apply(self, step: Step, logits: Tensor) -> None:
        for ended in [sequence for sequence in self._histories if sequence.ended]:
            self._free += self._histories.pop(ended).pages
        penalised: list[tuple[int, SequenceState]] = []
        terms: list[tuple[int, _Update]] = []
        drafts: list[tuple[int, SequenceState, list[int]]] = []
        first = 0
        for chunk in step.chunks:
            sequence, draft = chunk.sequence, chunk.draft.tokens if chunk.draft else _NO_DRAFT
            if chunk.samples and sequence.adjusts_logits:
                has_penalty = sequence.sampling.has_penalty() and not sequence.ended
                for depth in range(1 + len(draft)):
                    for term in _terms(sequence, draft[:depth]):
                        terms.append((first + depth, term))
                    if has_penalty:
                        penalised.append((first + depth, sequence))
                if has_penalty and draft:
                    drafts.append((first, sequence, draft))
            first += 1 + len(draft)
        if not penalised and not terms:
            return
        # There may be gaps between the rows.
        stride = logits.stride(0)
        flat = logits.as_strided([(len(logits) - 1) * stride + logits.shape[1]], [1])
        if penalised:
            self._update([sequence for _, sequence in penalised], logits.device)
            drafted = self._penalise_drafts(drafts, flat, stride) if drafts else None
            self._penalise(penalised, flat, stride)
            if drafted:
                flat.index_copy_(0, *drafted)
        if terms:
            flat.index_add_(0, *_gather(terms, logits))

    def _update(self, sequences: list[SequenceState], device: torch.device) -> None:
        entries, values = array("q"), array("f")
        for sequence in sequences:
            sampling, changed = sequence.sampling, array("i")
            if (history := self._histories.get(sequence)) is None:
                history = self._histories[sequence] = _History(sequence.prompt_tokens)
                if sampling.repetition_penalty != 1:
                    changed += sequence.tokens[: sequence.prompt_tokens]
            for token in sequence.tokens[history.counted :]:
                history.counts[token] += 1
                changed.append(token)
            history.counted = len(sequence.tokens)
            for token in set(changed):
                entries.append(self._entry(history, token))
                values.extend((token, *_penalty(sampling, history.counts[token])))
        if self._pages > len(self._table):
            old, self._table = (
                self._table,
                torch.empty(2 * self._pages, _PAGE_ENTRIES, 3, device=device),
            )
            if len(old):
                self._table[: len(old)] = old
        if self._new_pages:
            # An unused entry divides token 0 by 1, and adds nothing.
            blank = upload(np.array([0, 1, 0], np.float32), device)
            self._table[upload(np.array(self._new_pages), device)] = blank
            self._new_pages.clear()
        if entries:
            uploaded = upload(np.array(values).reshape(-1, 3), device)
            self._table.view(-1, 3)[upload(np.array(entries), device)] = uploaded

    def _entry(self, history: _History, token: int) -> int:
        if token not in history.entries:
            if (offset := len(history.entries) % _PAGE_ENTRIES) == 0:
                if not self._free:
                    self._free.append(self._pages)
                    self._pages += 1
                history.pages.append(self._free.pop())
                self._new_pages.append(history.pages[-1])
            history.entries[token] = history.pages[-1] * _PAGE_ENTRIES + offset
        return history.entries[token]

    def _penalise(self, rows: list[tuple[int, SequenceState]], flat: Tensor, stride: int) -> None:
        pages, row_starts = array("q"), array("q")
        for row, sequence in rows:
            own = self._histories[sequence].pages
            pages += own
            row_starts += array("q", [row * stride]) * len(own)
        if not pages:
            return
        page_at, start_at = upload(np.array(pages + row_starts).reshape(2, -1), flat.device)
        tokens, divisors, terms = self._table[page_at].unbind(-1)
        at = tokens.long() + start_at[:, None]
        # Added rather than assigned, since the unused entries name token 0 as well.
        flat.index_add_(0, at.flatten(), _change(flat[at], divisors, terms).flatten())

    def _penalise_drafts(
        self, drafts: list[tuple[int, SequenceState, list[int]]], flat: Tensor, stride: int
    ) -> tuple[Tensor, Tensor]:
        """The places and final values of the logits of tokens that came earlier in their draft.

        The table counts only real tokens, so it is wrong about these.
        """
        places, values = array("q"), array("f")
        for first, sequence, draft in drafts:
            real, counts = self._histories[sequence].counts, dict[int, int]()
            for row, newest in enumerate(draft, first + 1):
                counts[newest] = counts.get(newest, real[newest]) + 1
                for token, count in counts.items():
                    places.append(row * stride + token)
                    values.extend(_penalty(sequence.sampling, count))
        at = upload(np.array(places), flat.device)
        divisors, terms = upload(np.array(values).reshape(-1, 2), flat.device).unbind(1)
        before = flat[at]
        return at, before + _change(before, divisors, terms)


def _penalty(sampling: Sampling, count: int) -> tuple[float, float]:
    """The divisor and the term for a token that the answer has so many times."""
    term = count and -sampling.presence_penalty - sampling.frequency_penalty * count
    return sampling.repetition_penalty, term


def _change(logits: Tensor, divisors: Tensor, terms: Tensor) -> Tensor:
    return torch.where(logits > 0, logits / divisors, logits * divisors) + terms - logits


def _terms(sequence: SequenceState, draft: list[int]) -> Iterator[_Update]:
    """The (ids, values) to add for bias and forbidden tokens, after its tokens and then `draft`."""
    sampling = sequence.sampling
    if sampling.logit_bias:
        yield list(sampling.logit_bias), list(sampling.logit_bias.values())
    if len(sequence.tokens) + len(draft) - sequence.prompt_tokens < sampling.min_tokens:
        yield list(sequence.stop_token_ids), FORBIDDEN
    if banned := sampling.banned_sequences:
        start = max(sequence.prompt_tokens, len(sequence.tokens) - max(map(len, banned)))
        tail = [*sequence.tokens[start:], *draft]
        yield [ids[-1] for ids in banned if ids[:-1] == tail[len(tail) + 1 - len(ids) :]], FORBIDDEN


def _gather(updates: list[tuple[int, _Update]], logits: Tensor) -> tuple[Tensor, Tensor]:
    at = [row * logits.stride(0) + np.asarray(ids, np.int64) for row, (ids, _) in updates]
    values = [
        np.broadcast_to(np.asarray(value, np.float32), where.shape)
        for where, (_, (_, value)) in zip(at, updates, strict=True)
    ]
    return upload(np.concatenate(at), logits.device), upload(np.concatenate(values), logits.device)
