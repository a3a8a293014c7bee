"""Tokenizers in a tokenizer.json, or in vocab.json with merges.txt."""

import functools

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from chiasm.core.errors import FatalError
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.tokenizer.pieces import piece_bytes
from chiasm.models.tokenizer.vocabulary import Added

# How Qwen cuts text into words. Without a tokenizer.json, only the tokenizer's class implies it.
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class Bpe:
    """A BPE vocabulary: byte-level, or converted from SentencePiece."""

    def __init__(self, checkpoint: Checkpoint, added: dict[int, Added]) -> None:
        source = checkpoint.text("tokenizer.json")
        backend = _from_merges(checkpoint) if source is None else Tokenizer.from_str(source)
        self._byte_level = isinstance(backend.decoder, decoders.ByteLevel)
        if not (self._byte_level or getattr(backend.model, "byte_fallback", False)):
            raise FatalError(
                f"{checkpoint.name} has a tokenizer that is neither byte-level BPE nor BPE with "
                "byte fallback."
            )
        self.added = added | {
            token_id: Added(token.content, token.special, token.lstrip, token.rstrip)
            for token_id, token in backend.get_added_tokens_decoder().items()
        }
        # These leave out the added tokens, so that no text can match one.
        self._first = self._later = _bare(backend, backend.pre_tokenizer)
        words = backend.pre_tokenizer
        if isinstance(words, pre_tokenizers.Metaspace) and words.prepend_scheme == "first":
            never = pre_tokenizers.Metaspace(words.replacement, "never", words.split)
            self._later = _bare(backend, never)

    def encode(self, text: str, *, first: bool) -> list[int]:
        # Unlike `encode`, the batch call lets go of the GIL.
        (encoded,) = (self._first if first else self._later).encode_batch_fast([text])
        ids: list[int] = encoded.ids
        return ids

    def bytes_of(self, token_id: int) -> bytes:
        token = self._first.id_to_token(token_id) or ""
        if self._byte_level:
            return token.translate(_byte_of_character()).encode("latin-1")
        return piece_bytes(token)


def _bare(backend: Tokenizer, words: pre_tokenizers.PreTokenizer | None) -> Tokenizer:
    bare = Tokenizer(backend.model)
    bare.normalizer, bare.pre_tokenizer = backend.normalizer, words
    return bare


def _from_merges(checkpoint: Checkpoint) -> Tokenizer:
    files = (str(checkpoint.folder / name) for name in ("vocab.json", "merges.txt"))
    backend = Tokenizer(models.BPE.from_file(*files))
    backend.decoder = decoders.ByteLevel()
    config = checkpoint.json("tokenizer_config.json")
    kind = config.get("tokenizer_class") or checkpoint.text("config.json") or ""
    if "qwen" in kind.lower():
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(bool(config.get("add_prefix_space")))
    return backend


@functools.cache
def _byte_of_character() -> dict[int, int]:
    """Byte-level BPE writes printable bytes as themselves, and the others from U+0100 on."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    others = sorted(set(range(256)) - printable)
    return {b: b for b in printable} | {256 + n: b for n, b in enumerate(others)}
