"""Rules tokens out by bit masks, which take 1/32 of the room of a row of logits."""

from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from chiasm_llm.rank.transfer import upload
from chiasm_llm.scheduling.sequence import SequenceState

# Below what penalties, bias and banned tokens can add up to, and above what a grammar adds.
_NOT_ALLOWED = -1e32


def rule_out(logits: Tensor, rows: list[int], allowed: np.ndarray, term: float) -> None:
    """Adds `term` to each logit whose bit is clear. `allowed` is uint8, the lowest bit first."""
    shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
    banned = (upload(~allowed, logits.device)[..., None] >> shifts & 1).flatten(1)
    at = upload(np.array(rows), logits.device)
    logits.index_add_(0, at, banned[:, : logits.shape[1]].float(), alpha=term)


class AllowedTokens:
    """Holds answers to their `allowed_token_ids`, at a cost that the lists' lengths do not set."""

    def __init__(self) -> None:
        self._masks: WeakKeyDictionary[SequenceState, np.ndarray] = WeakKeyDictionary()

    def apply(self, rows: dict[int, SequenceState], logits: Tensor) -> None:
        masks = [self._mask(sequence, logits.shape[1]) for sequence in rows.values()]
        rule_out(logits, list(rows), np.stack(masks), _NOT_ALLOWED)

    def _mask(self, sequence: SequenceState, vocab: int) -> np.ndarray:
        if sequence not in self._masks:
            allowed = np.zeros(vocab, bool)
            allowed[sequence.sampling.allowed_token_ids] = True
            self._masks[sequence] = np.packbits(allowed, bitorder="little")
        return self._masks[sequence]
