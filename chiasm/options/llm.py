"""The options of the LLM service."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

import typer

from chiasm.options.declaring import option, positive, share
from chiasm.planning.cache import MAX_DRAFT_TOKENS

# Where two are equally sure of their guesses, the earlier one drafts.
DRAFT_SOURCES = ("prediction", "grammar", "ngram", "mtp")


class Quantization(StrEnum):
    FP8 = "fp8"


def _check_sources(text: str) -> str:
    if not set(text.split(",")) <= set(DRAFT_SOURCES):
        raise typer.BadParameter(f"takes any of {', '.join(DRAFT_SOURCES)}, joined by commas")
    return text


class KvCacheDType(StrEnum):
    AUTO = "auto"
    FP8 = "fp8"


@dataclass(frozen=True)
class LlmOptions:
    tp: Annotated[int, option("LLM", "Tensor-parallel ranks.", min=1)] = 1
    quantization: Annotated[
        Quantization | None, option("LLM", "Round the decoder's linear layers while loading.")
    ] = None
    session_len: Annotated[
        int | None,
        option("LLM", "The most tokens in a prompt and its answer. Default: the model's.", min=2),
    ] = None
    cache_max_entry_count: Annotated[
        float,
        option("LLM", "The KV cache's share of the memory that is left.", callback=share),
    ] = 0.8
    gpu_memory_utilization: Annotated[
        float | None,
        option(
            "LLM",
            "Instead, the share of each GPU's whole memory for the model and its cache together.",
            min=0.01,
            max=1.0,
        ),
    ] = None
    kv_cache_tokens: Annotated[
        int | None,
        option("LLM", "An exact KV cache size instead, rounded up to 64 tokens.", min=1),
    ] = None
    prefix_caching: Annotated[
        bool, option("LLM", "Reuse the KV cache of prompts that begin alike.")
    ] = True
    speculation: Annotated[
        bool, option("LLM", "Check guessed tokens, so that one step can yield several.")
    ] = True
    draft_sources: Annotated[
        str,
        option(
            "LLM",
            "Where the guesses come from. Add mtp to use the checkpoint's MTP layer.",
            callback=_check_sources,
        ),
    ] = "prediction,grammar,ngram"
    max_draft_tokens: Annotated[
        int,
        option("LLM", "The most guessed tokens in a request's step.", min=1, max=MAX_DRAFT_TOKENS),
    ] = MAX_DRAFT_TOKENS
    max_batch_size: Annotated[
        int, option("LLM", "The most requests that run at once.", min=1, max=1024)
    ] = 256
    max_queue_size: Annotated[
        int, option("LLM", "How many more may wait. Further ones get 429.", min=0)
    ] = 4096
    queue_timeout: Annotated[
        float,
        option("LLM", "Seconds in which a request must start its prefill.", callback=positive),
    ] = 600.0
    feature_buffer_mib: Annotated[
        int | None,
        option("LLM", "Host memory for features that await prefill. Default: 32,768 rows.", min=1),
    ] = None

    def drafts_from(self, source: str) -> bool:
        return self.speculation and source in self.draft_sources.split(",")

    kv_cache_dtype: Annotated[
        KvCacheDType, option("LLM", "auto is --dtype. fp8 holds twice the tokens, less exactly.")
    ] = KvCacheDType.AUTO

    @property
    def fp8_cache(self) -> bool:
        return self.kv_cache_dtype == KvCacheDType.FP8
