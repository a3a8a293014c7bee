"""What an LLM replica says of itself."""

from collections.abc import Mapping
from dataclasses import dataclass

import grpc

from chiasm.models.checkpoint import Identity
from chiasm.transport import codec
from chiasm.transport.replicas import PROBE_TIMEOUT_S
from chiasm.v1 import llm_pb2, llm_pb2_grpc


@dataclass(frozen=True)
class LlmInfo:
    """What an LLM replica last reported of itself."""

    identity: Identity
    max_model_len: int
    max_model_len_reason: str
    encoder_problem: str
    running: int
    waiting: int
    used_blocks: int
    total_blocks: int
    kernel_fallbacks: Mapping[str, str]
    speculates: bool


async def probe(channel: grpc.aio.Channel) -> LlmInfo:
    stub = llm_pb2_grpc.LlmServiceStub(channel)
    info = await stub.Info(llm_pb2.LlmServiceInfoRequest(), timeout=PROBE_TIMEOUT_S)
    return LlmInfo(
        codec.identity_of_message(info.model),
        info.max_model_len,
        info.max_model_len_reason,
        info.encoder_problem,
        info.load.running,
        info.load.waiting,
        info.load.used_blocks,
        info.load.total_blocks,
        dict(info.kernel_fallbacks),
        info.speculates,
    )
