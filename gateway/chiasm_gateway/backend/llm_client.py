"""Runs generations on the LLM replicas, over one gRPC stream to each."""

from array import array
from collections.abc import AsyncGenerator
from typing import NamedTuple

import msgspec

from chiasm.core.errors import ChiasmError, Code
from chiasm.core.generation import (
    Generation,
    Token,
)
from chiasm.models.checkpoint import Identity
from chiasm.transport.replicas import Replica, Replicas
from chiasm.transport.tls import Tls
from chiasm_gateway.backend.llm_info import LlmInfo, probe
from chiasm_gateway.backend.pacing import Pacer
from chiasm_gateway.backend.stream import Caller, Stream


class ContextLimit(NamedTuple):
    """The most tokens in a prompt and its answer, and a sentence on what sets that."""

    tokens: int
    reason: str


class LlmClient:
    """The client of all LLM replicas. It routes each generation, and moves it if one is lost."""

    def __init__(self, targets: str, identity: Identity, tls: Tls | None = None) -> None:
        self.replicas = Replicas("LLM service", targets, identity, probe, tls)
        self._streams: dict[Replica[LlmInfo], Stream] = {}
        self._pacer = Pacer()
        self._closed: ChiasmError | None = None

    def limits(self) -> LlmInfo:
        """The report of the most limited replica, whose limits hold wherever a request goes."""
        if problem := self.replicas.problem():
            raise ChiasmError(Code.BACKEND_UNAVAILABLE, problem)
        return min((info for _, info in self.replicas.up()), key=lambda info: info.max_model_len)

    def context_limit(self, default_tokens: int) -> ContextLimit:
        """Unlike `limits`, this does not raise while no replica is up."""
        known = [
            ContextLimit(i.max_model_len, i.max_model_len_reason) for _, i in self.replicas.up()
        ]
        return min(known, default=ContextLimit(default_tokens, ""))

    def speculates(self) -> bool:
        """Whether any replica has a use for a prediction."""
        return any(info.speculates for _, info in self.replicas.up())

    def close(self, error: ChiasmError) -> None:
        """Ends every generation, running or future, with this error."""
        self._closed = error
        for stream in self._streams.values():
            stream.fail(error)

    async def generate(self, generation: Generation, caller: Caller) -> AsyncGenerator[list[Token]]:
        """Yields tokens as they come. If a replica is lost, another resumes after those yielded."""
        tried: list[Replica[LlmInfo]] = []
        output = array("I")
        # Of the weights that began the answer.
        digest: str | None = None
        while self._closed is None:
            replica = self._choose(generation, tried + self._with_other_weights(digest))
            assert replica.info
            weights_digest = replica.info.identity.weights_digest
            tried.append(replica)
            resumed = _resumed(generation, output.tolist()) if output else generation
            try:
                with replica.loaded(), self._stream(replica).open(resumed, caller) as inbox:
                    while True:
                        tokens = await inbox.take()
                        digest = weights_digest
                        output.extend([token.id for token in tokens])
                        yield tokens
                        if tokens[-1].finish_reason:
                            return
            except ChiasmError as error:
                if inbox.overflowed:
                    raise
                unfit = self._with_other_weights(digest)
                can_move = self.replicas.has_other(tried + unfit)
                if can_move and self.replicas.may_retry(error, tried):
                    continue
                if error.code == Code.BACKEND_UNAVAILABLE and self._closed is None:
                    await self.replicas.refresh(replica)
                    if unfit and not can_move:
                        why = "The other replicas have other weights, and cannot continue it."
                        raise ChiasmError(error.code, f"{error.message} {why}") from None
                raise
        raise self._closed

    def _with_other_weights(self, digest: str | None) -> list[Replica[LlmInfo]]:
        """The replicas that must not continue an answer, as in a rolling update to a fine-tune."""
        if digest is None:
            return []
        up = self.replicas.up()
        return [r for r, info in up if info.identity.weights_digest != digest]

    def _choose(self, generation: Generation, avoid: list[Replica[LlmInfo]]) -> Replica[LlmInfo]:
        """Equal prompts and equal pictures go to the same replica, which has them cached."""
        if not generation.images:
            return self.replicas.choose(repr(generation.prompt_ids[:128]).encode(), avoid)
        no_encoder = avoid + [r for r, info in self.replicas.up() if info.encoder_problem]
        # With no encoder anywhere, the picture may still be in a prefix cache.
        avoid = no_encoder if self.replicas.has_other(no_encoder) else avoid
        first = generation.images[0]
        # Requests about different pages of one document share no cache, so they may spread out.
        page = b"%d" % first.excerpt.page if first.excerpt else b""
        return self.replicas.choose(first.data[-1024:] + page, avoid)

    def _stream(self, replica: Replica[LlmInfo]) -> Stream:
        if replica not in self._streams or self._streams[replica].ended:
            self._streams = {r: s for r, s in self._streams.items() if not s.ended}
            self._streams[replica] = Stream(replica, self.replicas, self._pacer)
        return self._streams[replica]


def _resumed(generation: Generation, output_ids: list[int]) -> Generation:
    """The prompt's scores came with the first token, and are not asked for again."""
    sampling = msgspec.structs.replace(generation.sampling, prompt_logprobs=None)
    return msgspec.structs.replace(generation, sampling=sampling, output_ids=output_ids)
