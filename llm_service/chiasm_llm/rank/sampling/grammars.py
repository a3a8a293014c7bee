"""Holds answers to their grammars: llguidance says which tokens may come next."""

import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
from llguidance import LLExecutor, LLMatcher, LLTokenizer, TokenizerWrapper
from llguidance.numpy import fill_next_token_bitmask_par
from torch import Tensor

from chiasm.core.errors import ChiasmError
from chiasm.models.tokenizer import Tokenizer
from chiasm_kernels import Kernels
from chiasm_llm.messages import Abort, Predict, Refused, Submit, ToRank
from chiasm_llm.rank.sampling.grammar_compiler import CompiledGrammar, GrammarCompiler, refusal
from chiasm_llm.rank.sampling.masks import empty_masks, rule_out
from chiasm_llm.scheduling.sequence import SequenceState
from chiasm_llm.scheduling.step import Chunk
from chiasm_llm.speculation.sources import Guess, Guesser

# Far below what penalties and bias can add up to, so that none of them can break a grammar.
_OFF_GRAMMAR = -1e35
# Most masks take microseconds, but some over a millisecond, and a batch's must be ready in a step.
_MASK_THREADS = 8
# llguidance allows a slice of the vocabulary at once if all of it fits, and tries the other tokens
# one by one. These are the tokens of a JSON string, by their most characters. Near a `maxLength`
# they save a third of the time of the default 10 and 30. Each adds about 0.07 s to the start.
_SLICES = [rf'[^"\\\x00-\x1F\x7F]{{1,{most}}}' for most in (5, 8, 12, 20, "")]


@dataclass(slots=True)
class _Progress:
    matcher: LLMatcher
    lexer: int
    # How many of the request's tokens, prompt included, the matcher has consumed.
    tokens: int


class Grammars:
    """The grammars of all requests. A request reaches the scheduler once its own is compiled."""

    name, prior = "grammar", 0.95

    def __init__(self, tokenizer: Tokenizer, vocab: int, kernels: Kernels) -> None:
        self._kernels = kernels
        self.compiling: dict[int, Submit] = {}
        self._vocabulary = _Vocabulary(tokenizer, vocab).compiled
        threads = min(_MASK_THREADS, len(os.sched_getaffinity(0)))
        self._compiler = GrammarCompiler(self._vocabulary, lexers=threads)
        self._executor = LLExecutor(threads)
        # A request moves from the first to the second when it samples its first token.
        self._queued: dict[int, CompiledGrammar] = {}
        self._sampling: WeakKeyDictionary[SequenceState, _Progress] = WeakKeyDictionary()
        self._refusals: list[Refused] = []

    def gate(self, messages: list[ToRank]) -> list[ToRank]:
        """Keeps back the submissions that have a grammar, and adds those that are now compiled."""
        passed: list[ToRank] = []
        for message in messages:
            if isinstance(message, Submit) and message.sampling.grammar:
                self.compiling[message.request] = message
                self._compiler.add(message)
                continue
            if isinstance(message, Predict) and message.request in self.compiling:
                self.compiling[message.request].prediction = message.prediction
            elif isinstance(message, Abort):
                self._queued.pop(message.request, None)
                if submit := self.compiling.pop(message.request, None):
                    self._compiler.cancel(submit)
            passed.append(message)
        for request, result in self._compiler.poll():
            if (submit := self.compiling.pop(request, None)) is None:
                continue
            if isinstance(result, ChiasmError):
                self._refusals.append(Refused(request, result.message, result.code))
                passed.append(Abort(request))  # so that the engine reports at once
            else:
                self._queued[request] = result
                passed.append(submit)
        return passed

    def take_refusals(self) -> list[Refused]:
        refusals, self._refusals = self._refusals, []
        return refusals

    def apply(self, chunks: dict[int, Chunk], logits: Tensor) -> None:
        """Rules out tokens in each chunk's rows, which begin at its key.

        All earlier tokens must be on the host.
        """
        answers = [(self._catch_up(c.sequence), first, c) for first, c in chunks.items()]
        # A thread takes neighbouring rows, so in this order it seldom waits for a lexer's lock.
        answers.sort(key=lambda answer: answer[0].lexer)
        rows = [
            (first + depth, depth, chunk, matcher)
            for progress, first, chunk in answers
            for depth, matcher in enumerate(_along_draft(progress.matcher, chunk))
        ]
        masks = self._masks([matcher for _, _, _, matcher in rows], logits.device)
        allowed = masks.numpy().view(np.uint8)
        for index, (_, depth, chunk, matcher) in enumerate(rows):
            if not matcher.is_error():
                for token in chunk.sequence.stop_token_ids if matcher.is_accepting() else ():
                    allowed[index, token // 8] |= 1 << token % 8
            elif depth and chunk.draft:
                chunk.draft.reject_from(depth - 1)  # if the answer gets there, it is refused then
            else:
                message = refusal(matcher.get_error()).message
                self._refusals.append(Refused(chunk.sequence.id, message))
        rule_out(self._kernels, logits, [row for row, _, _, _ in rows], masks, _OFF_GRAMMAR)

    def guesser(self, sequence: SequenceState) -> Guesser | None:
        """As a `Source` of drafts: the tokens that the grammar leaves no choice about."""
        if not sequence.sampling.grammar:
            return None
        return lambda most: Guess(self._catch_up(sequence).matcher.compute_ff_tokens()[:most])

    def _masks(self, matchers: list[LLMatcher], device: torch.device) -> Tensor:
        # This calls `_Vocabulary`, and the matcher keeps the result for its mask. Otherwise the
        # executor's threads would make those calls, and queue for the GIL.
        for matcher in matchers:
            matcher.compute_ff_tokens()
        masks = empty_masks(len(matchers), self._vocabulary.vocab_size, device)
        numbered = [(matcher, index) for index, matcher in enumerate(matchers)]
        fill_next_token_bitmask_par(self._executor, numbered, masks.numpy())
        return masks

    def _catch_up(self, sequence: SequenceState) -> _Progress:
        if (progress := self._sampling.get(sequence)) is None:
            progress = _Progress(*self._queued.pop(sequence.id).start(), sequence.prompt_tokens)
            self._sampling[sequence] = progress
        for token in sequence.tokens[progress.tokens :]:
            progress.matcher.consume_token(token)
        progress.tokens = len(sequence.tokens)
        return progress


def _along_draft(matcher: LLMatcher, chunk: Chunk) -> Iterator[LLMatcher]:
    """One for each of the chunk's rows, up to the first draft token that is off the grammar."""
    yield matcher
    for token in chunk.draft.tokens if chunk.draft else ():
        matcher = matcher.deep_copy()
        matcher.consume_token(token)
        yield matcher
        if matcher.is_error():
            return


class _Vocabulary:
    """A tokenizer in the shape that llguidance asks for.

    Its end token is one past the model's vocabulary, since each request has stop tokens of its own.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab: int) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = vocab
        self.tokens = [*map(tokenizer.bytes_of, range(vocab)), b"<end>"]
        self.special_token_ids = [i for i in tokenizer.controls.values() if i < vocab] + [vocab]
        self._encode = functools.lru_cache(4096)(self._encode_exactly)
        self.compiled = LLTokenizer(TokenizerWrapper(self), slices=_SLICES)

    def __call__(self, text: str) -> list[int]:
        """Tokenizes text that the grammar dictates, so that the model sees its usual tokens."""
        if not isinstance(text, str):
            raise TypeError  # this is how llguidance learns not to pass bytes
        return self._encode(text) if len(text) < 256 else self._encode_exactly(text)

    def _encode_exactly(self, text: str) -> list[int]:
        ids = self._tokenizer.encode([text])
        known = all(i < self.eos_token_id for i in ids)
        if known and b"".join(self.tokens[i] for i in ids) == text.encode():
            return ids
        return self.compiled.greedy_tokenize(text)  # the tokenizer added a space, or normalized
