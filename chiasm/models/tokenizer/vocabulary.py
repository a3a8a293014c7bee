"""What the kinds of tokenizer have in common: tokens that are found by their text."""

from dataclasses import dataclass
from typing import Any, Protocol

from chiasm.models.checkpoint import Checkpoint

# Some vocabularies have these as ordinary tokens, which would let a user end a turn.
CONTROLS = ("<s>", "</s>", "<|im_start|>", "<|im_end|>", "<img>", "</img>", "<IMG_CONTEXT>")
# These are flagged as special, but users write them in questions.
_GROUNDING = (
    *("<ref>", "</ref>", "<box>", "</box>", "<quad>", "</quad>"),
    *(f"<|{tag}_{end}|>" for tag in ("object_ref", "box", "quad") for end in ("start", "end")),
)
# The gateway reads these in an answer's text, so they are text even where a file flags them.
_MARKUP = ("<think>", "</think>", "<tool_call>", "</tool_call>")


@dataclass(frozen=True)
class Added:
    """A token that is matched by its text, before the tokenizer's model sees that text."""

    text: str
    special: bool
    # Whether it swallows the whitespace on that side.
    lstrip: bool = False
    rstrip: bool = False

    @property
    def control(self) -> bool:
        """Whether only a chat template may write it."""
        return self.text in CONTROLS or (self.skipped and self.text not in _GROUNDING)

    @property
    def skipped(self) -> bool:
        """Whether `skip_special_tokens` leaves it out of an answer."""
        return self.text in CONTROLS or (self.special and self.text not in _MARKUP)


class Vocabulary(Protocol):
    """A tokenizer's model, in whichever kind of file the checkpoint has it."""

    added: dict[int, Added]

    def encode(self, text: str, *, first: bool) -> list[int]:
        """Never gives a control id. `first` says that nothing precedes the text."""
        ...

    def bytes_of(self, token_id: int) -> bytes: ...


def read_added(checkpoint: Checkpoint) -> dict[int, Added]:
    """The added tokens by id. added_tokens.json is the older list.

    That file has no flags, and omits tokens that rename an id.
    """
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
