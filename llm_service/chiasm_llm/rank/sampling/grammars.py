"""Holds answers to their grammars: llguidance says which tokens may come next."""

import functools
from array import array
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.numpy import fill_next_token_bitmask_par
from torch import Tensor

from chiasm.models.tokenizer import Tokenizer
from chiasm_llm.messages import Abort, Refused, Submit, ToRank
from chiasm_llm.rank.sampling.grammar_trial import Trial
from chiasm_llm.rank.transfer import upload
from chiasm_llm.scheduling.sequence import SequenceState
from chiasm_llm.scheduling.step import Step

# Far below what penalties and bias can add up to, so that none of them can break a grammar.
_OFF_GRAMMAR = -1e35
_LIMITS = LLParserLimits(verbose_errors=False)
_MASK_THREADS = 4


@dataclass(slots=True)
class _Progress:
    matcher: LLMatcher
    # How many of the request's tokens, prompt included, lie behind the matcher.
    tokens: int


class Grammars:
    """Grammars compile in threads, and a request joins the scheduler's queue only afterwards."""

    def __init__(self, tokenizer: Tokenizer, vocab: int) -> None:
        self.compiling: dict[int, tuple[Submit, Future[LLMatcher | None]]] = {}
        self._vocabulary = _Vocabulary(tokenizer, vocab).compiled
        self._at_start = functools.lru_cache(16)(self._new_matcher)
        self._compilers = ThreadPoolExecutor(2, "grammar")
        self._trial = Trial()
        self._executor = LLExecutor(_MASK_THREADS)
        self._queued: dict[int, _Progress] = {}
        self._drawing: WeakKeyDictionary[SequenceState, _Progress] = WeakKeyDictionary()
        self._refusals: list[Refused] = []

    def gate(self, messages: list[ToRank]) -> list[ToRank]:
        """Keeps back the submissions that have a grammar, and adds those that are now compiled."""
        passed: list[ToRank] = []
        for message in messages:
            if isinstance(message, Submit) and message.sampling.grammar:
                job = self._compilers.submit(self._compile, message)
                self.compiling[message.request] = (message, job)
                continue
            if isinstance(message, Abort):
                self._queued.pop(message.request, None)
                if held := self.compiling.pop(message.request, None):
                    held[1].cancel()
            passed.append(message)
        for submit, job in [held for held in self.compiling.values() if held[1].done()]:
            del self.compiling[submit.request]
            if (matcher := job.result()) is None or matcher.is_error():
                self._refuse(submit.request, matcher)
                passed.append(Abort(submit.request))  # so that the engine reports at once
            else:
                self._queued[submit.request] = _Progress(matcher, len(array("i", submit.tokens)))
                passed.append(submit)
        return passed

    def take_refusals(self) -> list[Refused]:
        refusals, self._refusals = self._refusals, []
        return refusals

    def apply(self, step: Step, rows: list[int], logits: Tensor) -> None:
        """Rules out tokens in these rows. Every token that they drew before must be on the host."""
        requests = [step.chunks[row].request for row in rows]
        matchers = [self._catch_up(request) for request in requests]
        masks = np.zeros((len(rows), -(-self._vocabulary.vocab_size // 32)), np.int32)
        fill_next_token_bitmask_par(self._executor, [(m, n) for n, m in enumerate(matchers)], masks)
        allowed = masks.view(np.uint8)
        for request, matcher, bits in zip(requests, matchers, allowed, strict=True):
            if matcher.is_error():
                self._refuse(request.id, matcher)
            elif matcher.is_accepting():
                for token in request.stop_token_ids:
                    bits[token // 8] |= 1 << token % 8
        shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
        banned = (upload(~allowed, logits.device)[..., None] >> shifts & 1).flatten(1)
        at = upload(np.array(rows), logits.device)
        logits.index_add_(0, at, banned[:, : logits.shape[1]].float(), alpha=_OFF_GRAMMAR)

    def _compile(self, submit: Submit) -> LLMatcher | None:
        if (fresh := self._at_start(submit.sampling.grammar)) is None:
            return None
        matcher = fresh.deep_copy()
        if resumed := array("i", submit.tokens)[submit.prompt_tokens :]:
            matcher.consume_tokens(list(resumed))
        return matcher

    def _new_matcher(self, grammar: str) -> LLMatcher | None:
        if not self._trial.survives(grammar):
            return None
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # the first is the slowest, and may show that it is too complex
        return matcher

    def _catch_up(self, request: SequenceState) -> LLMatcher:
        if (progress := self._drawing.get(request)) is None:
            progress = self._drawing[request] = self._queued.pop(request.id)
        for token in request.tokens[progress.tokens :]:
            progress.matcher.consume_token(token)
        progress.tokens = len(request.tokens)
        return progress.matcher

    def _refuse(self, request: int, matcher: LLMatcher | None) -> None:
        reason = matcher.get_error().partition("\n")[0][:400] if matcher else "it is too complex."
        self._refusals.append(Refused(request, f"The output format cannot be followed: {reason}"))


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
        self.compiled = LLTokenizer(TokenizerWrapper(self))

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
