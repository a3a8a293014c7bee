"""`get_ppl`'s requests, which score a prompt and generate nothing."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

from chiasm.client.gateway import Gateway, Json
from chiasm.client.messages import inline, with_system
from chiasm.core.errors import invalid
from chiasm.lmdeploy_compat.answers import Response, Whole
from chiasm.lmdeploy_compat.prompts import messages_of


def is_token_ids(given: object) -> bool:
    return isinstance(given, list) and bool(given) and isinstance(given[0], Integral)


def scoring_body(given: Any, system: str | None) -> Json:
    """Token ids and strings are scored as they are, and anything else as a conversation."""
    body: Json = {"max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
    if isinstance(given, str):
        return body | {"prompt": given}
    if is_token_ids(given):
        return body | {"prompt": [int(token) for token in given]}
    messages = inline(with_system(messages_of(given), system))
    return body | {"messages": messages, "add_generation_prompt": False}


@dataclass
class Scored(Whole):
    """A `BulkRequest` whose `Response` has the `logprobs` of the prompt's own tokens."""

    _is_chat: bool = False

    def body(self) -> Json:
        body = self.build()
        self._is_chat = "messages" in body
        return body

    async def send(self, gateway: Gateway, body: bytes) -> None:
        reply = await gateway.complete(body, chat=self._is_chat)
        # The first token and a picture's positions have none.
        entries = (reply if self._is_chat else reply["choices"][0])["prompt_logprobs"]
        logprobs = [
            {int(token): found["logprob"] for token, found in entry.items()}
            for entry in filter(None, entries)
        ]
        if not logprobs:
            raise invalid("It needs at least two tokens.")
        self.deliver(Response(index=self.index, logprobs=logprobs, finish_reason="length"))


def mean_loss(response: Response) -> float:
    logprobs = [value for entry in response.logprobs or () for value in entry.values()]
    return -sum(logprobs) / len(logprobs)
