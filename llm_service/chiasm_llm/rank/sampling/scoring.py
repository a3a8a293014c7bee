"""Log-probabilities of the prompt's own tokens, computed on rank 0 as its chunks are."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from chiasm.core.generation import Logprobs
from chiasm_kernels import Kernels
from chiasm_llm.messages import Scored
from chiasm_llm.rank.transfer import upload
from chiasm_llm.scheduling.step import Step


class PromptScores:
    """One step's scores. Logits come a few rows at a time, and only a few numbers of each stay."""

    def __init__(self, step: Step, kernels: Kernels) -> None:
        self._kernels = kernels
        self._chunks = [chunk for chunk in step.chunks if chunk.scored]
        targets = [c.sequence.tokens[c.scored.start + 1 : c.scored.stop + 1] for c in self._chunks]
        self._targets = np.concatenate(targets, dtype=np.int64)
        self._most = max(chunk.sequence.sampling.prompt_logprobs or 0 for chunk in self._chunks)
        # On their way to the host: log-probabilities, and the ids and ranks that go with them.
        self._parts: list[tuple[Tensor, ...]] = []

    def add(self, logits: Tensor) -> None:
        """Takes the logits of the next scored rows, and overwrites them."""
        targets, self._targets = np.split(self._targets, [len(logits)])
        own = logits.gather(1, upload(targets, logits.device)[:, None])
        best, ids = logits.topk(min(self._most, logits.shape[1]))
        logprobs = torch.cat([own, best], 1) - self._kernels.logsumexp(logits)
        ranks = logits.gt_(own).sum(1).int() + 1
        self._parts.append(tuple(t.to("cpu", non_blocking=True) for t in (logprobs, ids, ranks)))

    def read(self) -> Iterator[Scored]:
        """Call it once the device has finished the step."""
        columns = (torch.cat(parts).tolist() for parts in zip(*self._parts, strict=True))
        rows = zip(*columns, strict=True)
        for chunk in self._chunks:
            count = chunk.sequence.sampling.prompt_logprobs or 0
            entries = [
                Logprobs(logprobs[0], ids[:count], logprobs[1 : 1 + count], rank)
                for logprobs, ids, rank in islice(rows, len(chunk.scored))
            ]
            yield Scored(chunk.sequence.id, entries)
