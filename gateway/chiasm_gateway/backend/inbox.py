"""Holds a generation's tokens between the LLM service's stream and the client's reply."""

import asyncio
from collections.abc import Sequence

import msgspec

from chiasm.core.errors import ChiasmError
from chiasm.core.generation import Logprobs, Sampling, Token
from chiasm_gateway.memory import Account

# Keeps a reply to a slow client under 4 MiB, even with 128 alternatives for each token.
_TOKENS_AT_ONCE = 256
# The memory of a token that waits for a slow client, and of each of its alternatives.
_TOKEN_BYTES, _ALTERNATIVE_BYTES = 320, 80
# Waiting tokens are charged this many at a time, to keep the account's lock off the hot path.
_CHARGE_EVERY = 64


class Inbox:
    """One generation's tokens. They pile up while its client is slow, which stalls no other."""

    def __init__(self, account: Account, sampling: Sampling) -> None:
        self.tokens: list[Token] = []
        self.error: ChiasmError | None = None
        self.arrived = asyncio.Event()
        # Whether the error is that the gateway has no memory for more tokens.
        self.overflowed = False
        self._account = account
        alternatives = len(sampling.logprob_token_ids) or sampling.top_logprobs or 0
        self._token_bytes = _TOKEN_BYTES + alternatives * _ALTERNATIVE_BYTES
        self._score_bytes = _TOKEN_BYTES + (sampling.prompt_logprobs or 0) * _ALTERNATIVE_BYTES
        self._charged_tokens = 0
        # The prompt's scores, until they are handed to the first token.
        self._scores: list[Logprobs] | None = None if sampling.prompt_logprobs is None else []

    def put_scores(self, scores: Sequence[Logprobs]) -> None:
        assert self._scores is not None
        self._scores += scores
        self._charge(len(scores) * self._score_bytes)

    def put(self, token: Token) -> None:
        """The account is charged for the longest backlog so far."""
        if self._scores is not None:
            token, self._scores = msgspec.structs.replace(token, prompt_logprobs=self._scores), None
        self.tokens.append(token)
        if len(self.tokens) >= self._charged_tokens + _CHARGE_EVERY:
            self._charged_tokens += _CHARGE_EVERY
            self._charge(_CHARGE_EVERY * self._token_bytes)

    def _charge(self, size_bytes: int) -> None:
        try:
            self._account.charge(size_bytes)
        except ChiasmError as error:
            self.error, self.overflowed = error.with_traceback(None), True

    async def take(self) -> list[Token]:
        while not self.tokens:
            if self.error:
                raise ChiasmError(self.error.code, self.error.message)
            self.arrived.clear()
            await self.arrived.wait()
        tokens, self.tokens = self.tokens[:_TOKENS_AT_ONCE], self.tokens[_TOKENS_AT_ONCE:]
        return tokens
