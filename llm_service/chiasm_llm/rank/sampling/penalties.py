"""Penalties, bias and forbidden tokens, as two sparse updates for the whole batch."""

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from chiasm_llm.rank.transfer import upload
from chiasm_llm.scheduling.sequence import SequenceState
from chiasm_llm.scheduling.step import Step

# Finite and added, so that the sampler can still tell a forbidden token from a broken logit.
FORBIDDEN = -1e30

_Update = tuple[npt.ArrayLike, npt.ArrayLike]


def apply_penalties(step: Step, logits: Tensor) -> None:
    factors: list[tuple[int, _Update]] = []
    terms: list[tuple[int, _Update]] = []
    for row, chunk in enumerate(step.chunks):
        request = chunk.request
        if chunk.draws and request.adjusts_logits:
            if request.sampling.repetition_penalty != 1:
                factors.append((row, (request.tokens[:], request.sampling.repetition_penalty)))
            terms += ((row, term) for term in _terms(request))
    if not factors and not terms:
        return
    # There may be gaps between the rows.
    flat = logits.as_strided([(len(logits) - 1) * logits.stride(0) + logits.shape[1]], [1])
    if factors:
        at, factor = _gather(factors, logits)
        # A repeated token is written several times, with the same value.
        seen = flat[at]
        flat[at] = torch.where(seen > 0, seen / factor, seen * factor)
    if terms:
        flat.index_add_(0, *_gather(terms, logits))


def _terms(request: SequenceState) -> Iterator[_Update]:
    sampling = request.sampling
    if sampling.presence_penalty or sampling.frequency_penalty:
        ids, counts = np.unique(request.tokens[request.prompt_tokens :], return_counts=True)
        yield ids, -sampling.presence_penalty - sampling.frequency_penalty * counts
    if sampling.logit_bias:
        yield list(sampling.logit_bias), list(sampling.logit_bias.values())
    if len(request.tokens) - request.prompt_tokens < sampling.min_tokens:
        yield list(request.stop_token_ids), FORBIDDEN
    if banned := sampling.banned_sequences:
        start = max(request.prompt_tokens, len(request.tokens) - max(map(len, banned)))
        tail = list(request.tokens[start:])
        yield [ids[-1] for ids in banned if ids[:-1] == tail[len(tail) + 1 - len(ids) :]], FORBIDDEN


def _gather(updates: list[tuple[int, _Update]], logits: Tensor) -> tuple[Tensor, Tensor]:
    at = [row * logits.stride(0) + np.asarray(ids, np.int64) for row, (ids, _) in updates]
    values = [
        np.broadcast_to(np.asarray(value, np.float32), where.shape)
        for where, (_, (_, value)) in zip(at, updates, strict=True)
    ]
    return upload(np.concatenate(at), logits.device), upload(np.concatenate(values), logits.device)
