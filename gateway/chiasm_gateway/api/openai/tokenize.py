"""vLLM's `/tokenize` and `/detokenize`. Neither needs the GPU."""

from pydantic import Field

from chiasm.core.errors import ChiasmError, Code, invalid
from chiasm.core.limits import MAX_TEXT_CHARACTERS
from chiasm_gateway.api.http.dialect import PromptDialect
from chiasm_gateway.api.openai.messages import ChatInput, ChatMessage
from chiasm_gateway.api.openai.schema import checked_body
from chiasm_gateway.generation.job import Job
from chiasm_gateway.generation.model import ServedModel
from chiasm_gateway.generation.request import Request
from chiasm_gateway.validation import Fields, Json, checked


class TokenizeRequest(ChatInput):
    """A `prompt`, or `messages` with the other fields of a chat that decide its prompt."""

    model: str | None = None
    prompt: str | None = None
    messages: list[ChatMessage] = Field(default=[])
    add_special_tokens: bool = Field(
        default=True, description="For a prompt: begin with the BOS, if any."
    )
    return_token_strs: bool = False


class Tokenize(PromptDialect):
    """The token ids of a text, or of a chat with its pictures."""

    BODY = TokenizeRequest

    def parse(self, data: Json) -> Request:
        body = checked_body(TokenizeRequest, data)
        if (body.prompt is None) == (not body.messages):
            raise invalid("Give either prompt or messages.", "prompt")
        self._wants_texts = body.return_token_strs
        return Request(
            body.conversation(data) if body.prompt is None else [body.prompt],
            model=body.model,
            sizing=body.request_sizing(),
            add_special_tokens=body.add_special_tokens,
            unknown_fields=body.unknown_fields(),
        )

    def reply(self, job: Job, max_model_len: int) -> Json:
        ids, texts = job.prompts[0].ids, None
        if self._wants_texts:
            text_of = {token_id: self.model.tokenizer.decode([token_id]) for token_id in set(ids)}
            texts = list(map(text_of.get, ids))
        return {
            "count": len(ids),
            "max_model_len": max_model_len,
            "tokens": ids,
            "token_strs": texts,
        }


class DetokenizeRequest(Fields):
    """Token ids."""

    model: str | None = None
    tokens: list[int]


def detokenize(model: ServedModel, data: Json) -> Json:
    body, vocab = checked(DetokenizeRequest, data), model.spec.decoder.vocab
    model.name_for(body.model)
    if not all(0 <= token < vocab for token in body.tokens):
        raise invalid(f"tokens holds an id outside the vocabulary, 0..{vocab - 1}.", "tokens")
    if sum(len(model.tokenizer.bytes_of(token)) for token in body.tokens) > 4 * MAX_TEXT_CHARACTERS:
        message = f"The text would have over {MAX_TEXT_CHARACTERS} characters."
        raise ChiasmError(Code.REQUEST_TOO_LARGE, message, "tokens")
    return {"prompt": model.tokenizer.decode(body.tokens)}
