"""Rules tokens out by bit masks, which take 1/32 of the room of a row of logits."""

from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from chiasm_kernels import Kernels
from chiasm_llm.rank.transfer import upload
from chiasm_llm.scheduling.sequence import SequenceState

# Below what penalties, bias and banned tokens can add up to, and above what a grammar adds.
_NOT_ALLOWED = -1e32


def empty_masks(count: int, vocab: int, device: torch.device) -> Tensor:
    """Host memory for the masks of `rule_out`. It is pinned, to save copying megabytes a step."""
    return torch.empty(count, -(-vocab // 32), dtype=torch.int32, pin_memory=device.type == "cuda")


def rule_out(kernels: Kernels, logits: Tensor, rows: list[int], masks: Tensor, term: float) -> None:
    """Adds `term` to each logit whose bit is clear."""
    at = upload(np.array(rows, np.int32), logits.device)
    kernels.rule_out(logits, at, masks.to(logits.device, non_blocking=True), term)


class AllowedTokens:
    """Holds answers to their `allowed_token_ids`, at a cost that the lists' lengths do not set."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._masks: WeakKeyDictionary[SequenceState, np.ndarray] = WeakKeyDictionary()

    def apply(self, rows: dict[int, SequenceState], logits: Tensor) -> None:
        masks = empty_masks(len(rows), logits.shape[1], logits.device)
        np.stack([self._mask(each, masks.shape[1]) for each in rows.values()], out=masks.numpy())
        rule_out(self._kernels, logits, list(rows), masks, _NOT_ALLOWED)

    def _mask(self, sequence: SequenceState, words: int) -> np.ndarray:
        if sequence not in self._masks:
            allowed = np.zeros(32 * words, bool)
            allowed[sequence.sampling.allowed_token_ids] = True
            self._masks[sequence] = np.packbits(allowed, bitorder="little").view(np.int32)
        return self._masks[sequence]
