"""What the kinds of tokenizer have in common: tokens that are found by their text."""

from dataclasses import dataclass
from typing import Any, Protocol

from chiasm.models.checkpoint import Checkpoint

# Some vocabularies have these as ordinary tokens, which would let a user end a turn.
CONTROLS = ("<s>", "</s>", "<|im_start|>", "<|im_end|>", "<img>", "</img>", "<IMG_CONTEXT>")
# InternVL flags these as special, but users write them in questions.
_GROUNDING = ("<ref>", "</ref>", "<box>", "</box>", "<quad>", "</quad>")


@dataclass(frozen=True)
class Added:
    text: str
    special: bool
    # Whether it swallows the whitespace on that side.
    lstrip: bool = False
    rstrip: bool = False

    @property
    def control(self) -> bool:
        return self.text in CONTROLS or (self.special and self.text not in _GROUNDING)


class Vocabulary(Protocol):
    added: dict[int, Added]

    def encode(self, text: str, *, first: bool) -> list[int]:
        """Never gives a control id. `first` says that nothing precedes the text."""
        ...

    def bytes_of(self, token_id: int) -> bytes: ...


def read_added(checkpoint: Checkpoint) -> dict[int, Added]:
    """added_tokens.json is the older list. It has no flags, and omits tokens that rename an id."""
    added = {i: Added(text, True) for text, i in checkpoint.json("added_tokens.json").items()}
    listed = checkpoint.json("tokenizer_config.json").get("added_tokens_decoder", {})
    for token_id, token in listed.items():
        flags = (bool(token.get(flag)) for flag in ("special", "lstrip", "rstrip"))
        added[int(token_id)] = Added(token["content"], *flags)
    return added


def named_token(checkpoint: Checkpoint, name: str) -> str | None:
    """The text of `bos_token`, `eos_token` and the like."""
    named = checkpoint.json("special_tokens_map.json") | checkpoint.json("tokenizer_config.json")
    token: Any = named.get(name)
    text: str | None = token["content"] if isinstance(token, dict) else token
    return text
