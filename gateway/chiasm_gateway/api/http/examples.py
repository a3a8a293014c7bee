"""An example request and reply for each route, for `/docs`."""

from typing import NamedTuple

from chiasm_gateway.validation import Json

PICTURE_URL = "https://example.com/cat.jpg"
_MODEL, _QUESTION, _ANSWER, _TIME = (
    "Qwen/Qwen3-VL-8B-Instruct",
    "What is this?",
    "A cat.",
    1760000000,
)


class Example(NamedTuple):
    """A body, if the route takes one, and the unstreamed reply."""

    request: Json | None
    reply: Json | str


def _user(*parts: Json) -> list[Json]:
    return [{"role": "user", "content": list(parts)}]


def _completion(prefix: str, kind: str, choice: Json, prompt_tokens: int, details: Json) -> Json:
    return {
        "id": f"{prefix}-5f2c",
        "object": kind,
        "created": _TIME,
        "model": _MODEL,
        "choices": [{"index": 0, **choice, "logprobs": None, "finish_reason": "stop"}],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": 4,
            "total_tokens": prompt_tokens + 4,
            "prompt_tokens_details": {"cached_tokens": 0, **details},
            "completion_tokens_details": {
                "reasoning_tokens": 0,
                "accepted_prediction_tokens": 0,
                "rejected_prediction_tokens": 0,
            },
        },
    }


_TEXT = {"type": "text", "text": _QUESTION}
_CHAT = {"messages": _user({"type": "image_url", "image_url": {"url": PICTURE_URL}}, _TEXT)}
_MESSAGES = {
    "messages": _user({"type": "image", "source": {"type": "url", "url": PICTURE_URL}}, _TEXT)
}
_IMAGES = {
    "image_tokens": 300,
    "image_grids": [{"columns": 1, "rows": 1}],
    "image_sizes": [{"width": 640, "height": 480}],
}
_MODEL_CARD = {
    "id": _MODEL,
    "object": "model",
    "created": _TIME,
    "owned_by": "chiasm",
    "root": _MODEL,
    "parent": None,
    "model_type": "qwen3_vl",
    "max_model_len": 262144,
    "kernel_fallbacks": {},
}

EXAMPLES = {
    "/v1/chat/completions": Example(
        _CHAT | {"max_tokens": 200},
        _completion(
            "chatcmpl",
            "chat.completion",
            {"message": {"role": "assistant", "content": _ANSWER}},
            314,
            _IMAGES,
        ),
    ),
    "/v1/completions": Example(
        {"prompt": "The capital of France is", "max_tokens": 20},
        _completion("cmpl", "text_completion", {"text": " Paris."}, 5, {}),
    ),
    "/v1/responses": Example(
        {
            "input": _user(
                {"type": "input_image", "image_url": PICTURE_URL}, _TEXT | {"type": "input_text"}
            )
        },
        {
            "id": "resp_5f2c",
            "object": "response",
            "model": _MODEL,
            "status": "completed",
            "output": [
                {
                    "type": "message",
                    "role": "assistant",
                    "content": [{"type": "output_text", "text": _ANSWER}],
                }
            ],
            "usage": {"input_tokens": 314, "output_tokens": 4, "total_tokens": 318},
        },
    ),
    "/v1/messages": Example(
        _MESSAGES | {"max_tokens": 200},
        {
            "id": "msg_5f2c",
            "type": "message",
            "role": "assistant",
            "model": _MODEL,
            "content": [{"type": "text", "text": _ANSWER}],
            "stop_reason": "end_turn",
            "stop_sequence": None,
            "usage": {"input_tokens": 314, "cache_read_input_tokens": 0, "output_tokens": 4},
        },
    ),
    "/v1/messages/count_tokens": Example(_MESSAGES, {"input_tokens": 314}),
    "/tokenize": Example(
        {"prompt": _ANSWER},
        {"count": 3, "max_model_len": 262144, "tokens": [32, 1251, 13], "token_strs": None},
    ),
    "/detokenize": Example({"tokens": [32, 1251, 13]}, {"prompt": _ANSWER}),
    "/v1/models": Example(None, {"object": "list", "data": [_MODEL_CARD]}),
    "/v1/models/{name}": Example(None, _MODEL_CARD),
    **dict.fromkeys(("/health", "/readyz", "/livez"), Example(None, {"status": "ok"})),
    "/metrics": Example(None, "chiasm_gateway_healthy 1.0"),
}
