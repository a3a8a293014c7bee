"""Tokenizers in a SentencePiece tokenizer.model."""

from typing import Any

from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

from chiasm.models.checkpoint import Checkpoint
from chiasm.models.tokenizer.vocabulary import CONTROLS, Added

# InternLM2 has a piece that is one NUL, which newer versions of the library refuse or ignore. It is
# renamed to this noncharacter.
_NUL = "\U0010ffff"


class Pieces:
    """A SentencePiece vocabulary."""

    def __init__(self, checkpoint: Checkpoint, added: dict[int, Added]) -> None:
        model: Any = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
        model.ParseFromString((checkpoint.folder / "tokenizer.model").read_bytes())
        self.added = dict(added)
        self._has_nul = False
        for token_id, piece in enumerate(model.pieces):
            if piece.type in (piece.CONTROL, piece.UNKNOWN) or piece.piece in CONTROLS:
                self.added.setdefault(token_id, Added(piece.piece, True))
            if piece.piece == "\0":
                piece.piece, self._has_nul = _NUL, True
            elif piece.type != piece.UNKNOWN and token_id in self.added:
                # Otherwise the text [UNUSED_TOKEN_145] would end a turn of InternLM2.
                piece.type = piece.CONTROL if self.added[token_id].control else piece.type
        # A model with a dummy prefix adds it after every added token too, unless `legacy` is off.
        config, normalizer = checkpoint.json("tokenizer_config.json"), model.normalizer_spec
        self._space_first = (
            normalizer.add_dummy_prefix and config.get("add_prefix_space") is not False
        )
        self._space_later = self._space_first and config.get("legacy") is not False
        normalizer.add_dummy_prefix = False
        self._processor = SentencePieceProcessor(model_proto=model.SerializeToString())

    def encode(self, text: str, *, first: bool) -> list[int]:
        if self._space_first if first else self._space_later:
            text = " " + text
        ids: list[int] = self._processor.encode(text.replace("\0", _NUL) if self._has_nul else text)
        return ids

    def bytes_of(self, token_id: int) -> bytes:
        if token_id >= len(self._processor):
            return b""
        return piece_bytes(self._processor.id_to_piece(token_id).replace(_NUL, "\0"))


def piece_bytes(piece: str) -> bytes:
    """A piece is one byte, written as <0x0A>, or text with ▁ for a space."""
    if len(piece) == 6 and piece.startswith("<0x") and piece.endswith(">"):
        return bytes.fromhex(piece[3:5])
    return piece.replace("▁", " ").encode()
