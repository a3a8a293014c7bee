"""From LMDeploy's prompts and `GenerationConfig` to the body of a chat completion."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from chiasm.client.gateway import Json
from chiasm.client.messages import inline, user_message, with_system
from chiasm.client.pictures import Picture, is_data_url, is_url
from chiasm.core.errors import invalid
from chiasm.lmdeploy_compat.engine import ChatTemplateConfig, warn

Prompt = str | tuple[str, Picture | list[Picture]] | list[Json]


@dataclass
class GenerationConfig:
    """LMDeploy's sampling settings.

    Answers are greedy, unless `do_sample` is true, or is left out while `top_k` is given.
    """

    n: int = 1
    max_new_tokens: int | None = 512
    _: KW_ONLY
    do_sample: bool | None = None
    top_p: float = 1.0
    top_k: int | None = None
    min_p: float = 0.0
    temperature: float = 0.8
    repetition_penalty: float = 1.0
    ignore_eos: bool = False
    random_seed: int | None = None
    stop_words: list[str] | None = None
    bad_words: list[str] | None = None
    stop_token_ids: list[int] | None = None
    bad_token_ids: list[int] | None = None
    min_new_tokens: int | None = None
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    logprobs: int | None = None
    response_format: Json | None = None


def body_of(prompt: Prompt, config: GenerationConfig, template: ChatTemplateConfig) -> Json:
    """Every sampling field is set, since LMDeploy's defaults are not the checkpoint's."""
    if config.n != 1:
        warn("GenerationConfig.n is ignored, as in LMDeploy: each prompt gets one answer.")
    # 0.5.3 has no do_sample, and is greedy through its default top_k of 1.
    sample = config.top_k not in (None, 1) if config.do_sample is None else config.do_sample
    return {
        "messages": inline(with_system(messages_of(prompt), template.meta_instruction)),
        "max_tokens": config.max_new_tokens,
        "temperature": config.temperature if sample else 0,
        "top_k": 50 if config.top_k is None else config.top_k,
        "top_p": config.top_p,
        "min_p": config.min_p,
        "repetition_penalty": 1 if config.do_sample is False else config.repetition_penalty,
        "seed": config.random_seed,
        "ignore_eos": config.ignore_eos,
        "stop": config.stop_words or template.stop_words,
        "bad_words": config.bad_words,
        "stop_token_ids": config.stop_token_ids,
        "logit_bias": {str(token): -100 for token in config.bad_token_ids or ()},
        "min_tokens": config.min_new_tokens,
        "skip_special_tokens": config.skip_special_tokens,
        "include_stop_str_in_output": config.include_stop_str_in_output,
        "logprobs": bool(config.logprobs),
        "top_logprobs": config.logprobs,
        "response_format": config.response_format,
        "return_token_ids": True,
    }


def is_single(prompts: object) -> bool:
    """Whether this is one prompt and not a list of them."""
    match prompts:
        case str() | tuple((_, _)) | [dict(), *_]:
            return True
    return False


def messages_of(prompt: Any) -> list[Any]:
    match prompt:
        case str():
            return [{"role": "user", "content": prompt}]
        case [dict(), *_]:
            return list(prompt)
        case (str(text), pictures) if not _is_reversed(text, pictures):
            pass
        case (pictures, str(text)):
            pass
        case _:
            raise invalid(
                "A prompt is a string, (text, image), (text, [images]) or a list of messages, "
                f"and this is a {type(prompt).__name__}."
            )
    return [user_message(text, pictures if isinstance(pictures, list | tuple) else [pictures])]


def _is_reversed(first: str, second: object) -> bool:
    """LMDeploy also takes (URL, text)."""

    def is_picture(text: str) -> bool:
        return (is_data_url(text) or is_url(text)) and " " not in text

    return isinstance(second, str) and is_picture(first) and not is_picture(second)
