"""Text to ids and ids to bytes, with control tokens kept apart from ordinary text."""

import functools
import re
from typing import Any

import msgspec

from chiasm.core.errors import FatalError
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.tokenizer.bpe import Bpe
from chiasm.models.tokenizer.pieces import Pieces
from chiasm.models.tokenizer.vocabulary import Added, Vocabulary, named_token, read_added

__all__ = ["Tokenizer", "load_tokenizer", "named_token", "opening"]

# These were trained with SentencePiece itself, and a converted tokenizer.json gives other ids.
_PREFER_PIECES = ("internlm2", "internvl_chat")


class Tokenizer:
    """A checkpoint's tokenizer. `opening` is the BOS token, if it writes one."""

    def __init__(self, vocabulary: Vocabulary, opening: str) -> None:
        self._vocabulary = vocabulary
        self._added = vocabulary.added
        # The special tokens, which only a template may write.
        self.controls = {token.text: i for i, token in self._added.items() if token.control}
        # What `skip_special_tokens` leaves out of an answer.
        self.special_ids = frozenset(i for i, t in self._added.items() if t.skipped)
        self._words = {token.text: i for i, token in self._added.items() if not token.control}
        longest_first = sorted(self._words, key=len, reverse=True)
        self._word = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        # What comes before a prompt that no template has written.
        self.prefix = [self.controls[opening]] if opening in self.controls else []
        self.bytes_of = functools.cache(self._bytes_of)
        # Whether a text's first token begins with a space that is not part of the text.
        self.adds_space = self.bytes_of(self.encode(["a"])[0]).startswith(b" ")

    def encode(self, pieces: list[str | int]) -> list[int]:
        """Ints are control ids and pass through. A string never becomes a control id."""
        split: list[str | int] = []
        for piece in pieces:
            if isinstance(piece, int):
                split.append(piece)
            else:
                parts = enumerate(self._word.split(piece))
                split += [self._words[part] if n % 2 else part for n, part in parts if part]
        ids: list[int] = []
        neighbours = [None, *(self._added.get(p) if isinstance(p, int) else None for p in split)]
        for before, piece, after in zip(neighbours, split, [*neighbours[2:], None], strict=False):
            if isinstance(piece, int):
                ids.append(piece)
            elif text := _strip(before, piece, after):
                ids += self._vocabulary.encode(text, first=not ids)
        return ids

    def decode(self, ids: list[int]) -> str:
        """The text of these tokens, special ones included."""
        return b"".join(map(self.bytes_of, ids)).decode(errors="replace")

    def _bytes_of(self, token_id: int) -> bytes:
        """May be part of a character. Empty for an id that has no token."""
        if token_id in self._added:
            return self._added[token_id].text.encode()
        return self._vocabulary.bytes_of(token_id)


def _strip(before: Added | None, text: str, after: Added | None) -> str:
    text = text.lstrip() if before and before.rstrip else text
    return text.rstrip() if after and after.lstrip else text


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    files = {path.name for path in checkpoint.folder.iterdir()}
    pieces_first = checkpoint.json("config.json").get("model_type") in _PREFER_PIECES
    vocabulary: Vocabulary
    try:
        added = read_added(checkpoint)
        if "tokenizer.model" in files and (pieces_first or "tokenizer.json" not in files):
            vocabulary = Pieces(checkpoint, added)
        elif "tokenizer.json" in files or {"vocab.json", "merges.txt"} <= files:
            vocabulary = Bpe(checkpoint, added)
        else:
            raise FatalError(
                f"{checkpoint.name} has no tokenizer: no tokenizer.json, no tokenizer.model, and "
                "no vocab.json with merges.txt."
            )
        return Tokenizer(vocabulary, opening(checkpoint))
    except FatalError:
        raise
    except Exception as error:  # tokenizers raises plain Exception
        raise FatalError(f"The tokenizer of {checkpoint.name} is broken: {error!r}.") from None


class _TokenizerFile(msgspec.Struct):
    """The part of a tokenizer.json that `opening` reads."""

    post_processor: dict[str, Any] | None = None


def _post_processor(checkpoint: Checkpoint) -> dict[str, Any]:
    """It skips the vocabulary, which would take a fifth of a second to parse."""
    text = checkpoint.text("tokenizer.json") or "{}"
    try:
        return msgspec.json.decode(text, type=_TokenizerFile).post_processor or {}
    except msgspec.DecodeError as error:
        path = checkpoint.folder / "tokenizer.json"
        raise checkpoint.damaged(path, f"is not valid: {error}") from None


def opening(checkpoint: Checkpoint) -> str:
    """The BOS token if the checkpoint's tokenizer puts one before every text, else nothing."""
    adds = checkpoint.json("tokenizer_config.json").get("add_bos_token")
    if adds is False:
        return ""
    if adds or (checkpoint.folder / "tokenizer.model").exists():
        return named_token(checkpoint, "bos_token") or "<s>"
    processor = _post_processor(checkpoint)
    for step in processor.get("processors", [processor]):
        if step.get("type") == "TemplateProcessing":
            return str(step["single"][0].get("SpecialToken", {}).get("id", ""))
    return ""
