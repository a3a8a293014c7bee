"""Samples a step's tokens on rank 0, and brings them to the host without waiting."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm.core.generation import Logprobs, Sampling
from chiasm.core.limits import MAX_TOP_LOGPROBS
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.tokenizer import load_tokenizer
from chiasm_kernels import Kernels
from chiasm_llm.rank.sampling.grammars import Grammars
from chiasm_llm.rank.sampling.masks import AllowedTokens
from chiasm_llm.rank.sampling.penalties import Penalties
from chiasm_llm.rank.sampling.scoring import PromptScores
from chiasm_llm.rank.transfer import upload
from chiasm_llm.scheduling.sequence import SequenceState
from chiasm_llm.scheduling.step import Chunk, Step

# Below this temperature sampling is greedy; dividing by it could overflow.
_MIN_TEMPERATURE = 1e-5


@dataclass(frozen=True)
class SampledTokens:
    """A step's tokens on their way to the host. Its host tensors are filled until `ready()`."""

    on_device: Tensor
    tokens: Tensor
    # The settings of each row that wants log-probabilities; then one row for each.
    wanted: dict[int, Sampling]
    logprobs: tuple[Tensor, ...]
    event: torch.cuda.Event | None

    def ready(self) -> bool:
        return self.event is None or self.event.query()

    def read(self) -> tuple[list[int], dict[int, Logprobs]]:
        counts = [len(s.logprob_token_ids) or s.top_logprobs or 0 for s in self.wanted.values()]
        rows = zip(self.wanted, counts, *(part.tolist() for part in self.logprobs), strict=True)
        return self.tokens.tolist(), {
            row: Logprobs(chosen, ids[:count], best[:count])
            for row, count, chosen, best, ids in rows
        }


class Sampler:
    """Applies each request's sampling settings to its logits, and chooses its next token."""

    def __init__(self, checkpoint: Checkpoint, vocab: int, kernels: Kernels) -> None:
        self.grammars = Grammars(load_tokenizer(checkpoint), vocab, kernels)
        self._kernels = kernels
        self._penalties = Penalties()
        self._allowed = AllowedTokens(kernels)

    def prompt_scores(self, step: Step) -> PromptScores | None:
        return PromptScores(step, self._kernels) if step.scored_rows else None

    def sample(self, step: Step, logits: Tensor) -> SampledTokens:
        """Call it once every earlier step is complete: penalties and grammars read their tokens."""
        settings: list[float] = []
        seeds: list[int] = []
        positions: list[int] = []
        # By their rows of logits. A chunk with a grammar is under its first.
        wanted: dict[int, Sampling] = {}
        limited: dict[int, SequenceState] = {}
        guided: dict[int, Chunk] = {}
        for chunk in step.chunks:
            sequence, first, count = chunk.sequence, len(seeds), 1 + chunk.drafted
            sampling = sequence.sampling
            temperature = sampling.temperature
            random = chunk.samples and temperature >= _MIN_TEMPERATURE
            settings += (
                temperature * random,
                sampling.top_k,
                sampling.top_p,
                sampling.min_p,
            ) * count
            seeds += (sampling.seed,) * count
            generated = chunk.start + chunk.count - sequence.prompt_tokens if random else count
            positions += range(generated + 1 - count, generated + 1)
            if not chunk.samples:
                continue
            if sampling.logprob_token_ids or sampling.top_logprobs is not None:
                wanted |= dict.fromkeys(range(first, first + count), sampling)
            if sampling.allowed_token_ids:
                limited |= dict.fromkeys(range(first, first + count), sequence)
            if sampling.grammar and not sequence.ended:
                guided[first] = chunk

        device = logits.device
        if wanted:
            rows = upload(np.array(list(wanted)), device)
            unadjusted = logits[rows]
            unadjusted -= self._kernels.logsumexp(unadjusted)
        self._penalties.apply(step, logits)
        if limited:
            self._allowed.apply(limited, logits)
        if guided:
            self.grammars.apply(guided, logits)
        tokens = self._kernels.sample(
            logits,
            upload(np.array(settings, np.float32).reshape(-1, 4), device),
            upload(_keys(seeds, positions), device),
        )
        logprobs: tuple[Tensor, ...] = ()
        if wanted:
            chosen = unadjusted.gather(1, tokens[rows, None].clamp(min=0).long())[:, 0]
            listed = [sampling.logprob_token_ids for sampling in wanted.values()]
            logprobs = (chosen, *_alternatives(unadjusted, listed))
        host_tokens, *host_logprobs = (t.to("cpu", non_blocking=True) for t in (tokens, *logprobs))
        event = torch.cuda.current_stream().record_event() if logits.is_cuda else None
        return SampledTokens(tokens, host_tokens, wanted, tuple(host_logprobs), event)


def _alternatives(logprobs: Tensor, listed: list[list[int]]) -> tuple[Tensor, Tensor]:
    """The values and ids of each row's `listed` tokens or, if it lists none, of its likeliest."""
    best, ids = logprobs.topk(min(MAX_TOP_LOGPROBS, logprobs.shape[1]))
    if not any(listed):
        return best, ids
    table = np.full((len(listed), max(ids.shape[1], *map(len, listed))), -1)
    for row, own in zip(table, listed, strict=True):
        row[: len(own)] = own
    given = upload(table, logprobs.device)
    ids = given.where(given >= 0, F.pad(ids, (0, table.shape[1] - ids.shape[1])))
    return logprobs.gather(1, ids), ids


def _keys(seeds: list[int], positions: list[int]) -> np.ndarray:
    """Mixes each seed with its output position (SplitMix64), into two int32."""
    x = _mix(np.array(seeds, np.uint64)) + np.array(positions, np.uint64) * 0x9E3779B97F4A7C15
    return _mix(x).view(np.int32).reshape(-1, 2)


def _mix(x: np.ndarray) -> np.ndarray:
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    mixed: np.ndarray = x ^ x >> 31
    return mixed
