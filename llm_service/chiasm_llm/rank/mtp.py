"""The MTP layer as a source of drafts, on rank 0."""

from array import array
from typing import NamedTuple

import torch
from torch import Tensor

from chiasm_kernels import BLOCK_TOKENS
from chiasm_llm.rank.distributed.group import Group
from chiasm_llm.rank.runner import ModelRunner
from chiasm_llm.scheduling.sequence import SequenceState
from chiasm_llm.scheduling.step import Chunk, Step
from chiasm_llm.speculation.sources import Guess, Guesser

# Each further token takes one more pass through the layer and the output head, and the layer's
# guesses get worse as it builds on its own.
_LONGEST_GUESS = 3


class Guessed(NamedTuple):
    """The layer's guesses, on their way to the host."""

    tokens: Tensor
    event: torch.cuda.Event | None

    @classmethod
    def of(cls, tokens: Tensor) -> "Guessed":
        on_host = tokens.to("cpu", non_blocking=True)
        return cls(on_host, torch.cuda.current_stream().record_event() if tokens.is_cuda else None)

    def read(self) -> list[int]:
        if self.event:
            self.event.synchronize()
        return self.tokens.tolist()


class MtpDrafts:
    """After every step the layer guesses one token for each request, which also fills its cache.

    It guesses further only while its drafts are being verified, and one token more than they had.
    """

    name, prior = "mtp", 0.7

    def __init__(self, runner: ModelRunner, group: Group) -> None:
        self._runner = runner
        self._group = group
        self._guesses: dict[SequenceState, list[int]] = {}

    def guesser(self, sequence: SequenceState) -> Guesser:
        return lambda most: Guess(self._guesses.get(sequence, [])[:most], renewed=True)

    def launch(self) -> Guessed:
        """Call it after each step's tokens have been shared."""
        return Guessed.of(self._runner.predict())

    def complete(self, step: Step, guessed: Guessed) -> None:
        """Call it once the scheduler has completed the step."""
        # Each request's row of guesses: the one after its last accepted token.
        rows: dict[SequenceState, int] = {}
        first, longest = 0, 0
        for chunk in step.chunks:
            if chunk.samples and chunk.blocks is chunk.sequence.blocks:
                known = chunk.start + chunk.count - chunk.drafted
                rows[chunk.sequence] = first + len(chunk.sequence.tokens) - 1 - known
            if chunk.draft and chunk.draft.source == self.name:
                longest = max(longest, chunk.drafted)
            first += 1 + chunk.drafted
        passes = [(rows, guessed)]
        # Only then is no later step under way, which would have replaced the layer's results.
        for depth in range(min(longest, _LONGEST_GUESS - 1) if step.awaited else 0):
            if not (chunks := _continuations(rows, depth)):
                break
            plan = self._runner.packer.pack(Step({}, chunks, mtp_only=True))
            self._group.send_plan(plan)
            rows = {chunk.sequence: row for row, chunk in enumerate(chunks)}
            passes.append((rows, Guessed.of(self._runner.predict_further(plan))))
        self._guesses = {}
        for rows, guessed in passes:
            tokens = guessed.read()
            for sequence, row in rows.items():
                self._guesses.setdefault(sequence, []).append(tokens[row])


def _continuations(rows: dict[SequenceState, int], depth: int) -> list[Chunk]:
    """They borrow the slots after a request's computed tokens, as far as its blocks go."""
    chunks = []
    for sequence, row in rows.items():
        position, offset = sequence.computed + depth, sequence.rope_offset + sequence.mrope_delta
        if position < min(sequence.limit - 1, len(sequence.blocks) * BLOCK_TOKENS):
            token = array("i", [-1 - row])
            chunks.append(Chunk(sequence, position, 1, offset, sequence.blocks, token, True, True))
    return chunks
