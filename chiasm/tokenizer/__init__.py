"""Text to ids and ids to bytes, with control tokens kept apart from ordinary text."""

import functools
from typing import Protocol

import tokenizers

from chiasm.checkpoint import Checkpoint
from chiasm.errors import FatalError


class Tokenizer(Protocol):
    @property
    def controls(self) -> dict[str, int]:
        """The special tokens, which only a template may write."""
        ...

    def encode(self, pieces: list[str | int]) -> list[int]:
        """Ints are control ids and pass through. A string never becomes a control id."""
        ...

    def bytes_of(self, token_id: int) -> bytes:
        """May be part of a character. Empty for an id that has no token."""
        ...


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    text = checkpoint.text("tokenizer.json")
    if text is None:
        raise FatalError(f"{checkpoint.name} has no tokenizer.json.")
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises plain Exception
        raise FatalError(f"The tokenizer.json of {checkpoint.name} is broken: {error}.") from None
    if not isinstance(backend.decoder, tokenizers.decoders.ByteLevel):
        raise FatalError(f"{checkpoint.name} has a tokenizer that is not byte-level BPE.")
    return ByteLevelTokenizer(backend)


class ByteLevelTokenizer:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True  # that is, as ordinary text
        self._backend = backend
        self._added = backend.get_added_tokens_decoder()
        self.controls = {token.content: i for i, token in self._added.items() if token.special}
        self.bytes_of = functools.cache(self._bytes_of)

    def encode(self, pieces: list[str | int]) -> list[int]:
        texts = [piece for piece in pieces if isinstance(piece, str)]
        # Unlike `encode`, the batch call lets go of the GIL.
        encoded = iter(self._backend.encode_batch_fast(texts, add_special_tokens=False))
        ids: list[int] = []
        for piece in pieces:
            ids += next(encoded).ids if isinstance(piece, str) else [piece]
        return ids

    def _bytes_of(self, token_id: int) -> bytes:
        if token_id in self._added:
            return str(self._added[token_id].content).encode()
        return bytes(
            map(_byte_of_character().__getitem__, self._backend.id_to_token(token_id) or "")
        )


@functools.cache
def _byte_of_character() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and the others from U+0100 on."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    others = sorted(set(range(256)) - printable)
    return {chr(b): b for b in printable} | {chr(256 + n): b for n, b in enumerate(others)}
