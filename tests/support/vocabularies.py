"""Writes tiny tokenizers of each published kind. Each writer returns its reference encoder."""

import io
import json
import re

import sentencepiece
import transformers as tf
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from tests.support.published import write_json

VOCAB = 421
IMAGE = ["<img>", "</img>", "<IMG_CONTEXT>"]
CHATML = ["<|im_start|>", "<|im_end|>"]
PHI3 = ["<|assistant|>", "<|system|>", "<|end|>", "<|user|>"]
_TEXT = [
    "the user asks what this picture is, and the assistant looks at the two shapes in it",
    "Be brief. Hello world! How do these differ? In shape, system and colour. 你好，世界",
]


def by_sentencepiece(folder, text, *, bos=True):
    """The slow tokenizers' procedure: cut at added tokens, and let the library encode the rest."""
    config = json.loads((folder / "tokenizer_config.json").read_text())
    added = {t["content"]: (int(i), t) for i, t in config["added_tokens_decoder"].items()}
    model = sentencepiece_model_pb2.ModelProto.FromString((folder / "tokenizer.model").read_bytes())
    if model.normalizer_spec.add_dummy_prefix:
        model.normalizer_spec.add_dummy_prefix, text = False, " " + text
    for piece in model.pieces:
        piece.piece = piece.piece.replace("\0", "\ue000")  # some versions refuse a NUL
    library = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())
    ids, strip = [1] * bos, False
    for span in re.split(f"({'|'.join(map(re.escape, added))})", text):
        if span in added:
            ids.append(added[span][0])
            strip = added[span][1].get("rstrip")
        else:
            ids += library.encode(span.lstrip() if strip else span)
    return ids


def _train(**options):
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_TEXT),
        model_writer=file,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        **options,
    )
    return file.getvalue()


def _pieces(folder, model, added, *, rstrip=(), **config):
    (folder / "tokenizer.model").write_bytes(model)
    listed = {
        i: {"content": text, "special": True, "rstrip": text in rstrip}
        for i, text in ({0: "<unk>", 1: "<s>", 2: "</s>"} | added).items()
    }
    config |= {"added_tokens_decoder": listed, "bos_token": "<s>", "eos_token": "</s>"}
    write_json(folder / "tokenizer_config.json", config)
    return lambda text: by_sentencepiece(folder, text, bos=config.get("add_bos_token", True))


def internlm2(folder):
    """The turn tokens are other names for pieces of the model."""
    unused = ["[UNUSED_TOKEN_146]", "[UNUSED_TOKEN_145]"]
    model = _train(add_dummy_prefix=False, user_defined_symbols=unused)
    return _pieces(folder, model, dict(enumerate(CHATML, 3)) | dict(enumerate(IMAGE, 400)))


def yi(folder):
    """The model itself knows the turn tokens, `<img>` and `</img>`. There is no BOS."""
    model = _train(add_dummy_prefix=False, user_defined_symbols=CHATML + IMAGE[:2])
    added = dict(enumerate(CHATML + IMAGE[:2], 3)) | {400: IMAGE[2]}
    return _pieces(folder, model, added, add_bos_token=False)


def phi3(folder):
    return _pieces(folder, _train(), dict(enumerate(PHI3 + IMAGE, 400)), rstrip=PHI3, legacy=False)


def converted(model, added, rstrip):
    """A SentencePiece model in tokenizer.json's form, as transformers 4 converted Llama's."""
    pieces = sentencepiece_model_pb2.ModelProto.FromString(model).pieces
    vocab = {piece.piece: i for i, piece in enumerate(pieces)}
    cuts = ((piece[:n], piece[n:]) for piece in vocab for n in range(1, len(piece)))
    merges = [cut for cut in cuts if cut[0] in vocab and cut[1] in vocab]
    merges.sort(key=lambda cut: -pieces[vocab["".join(cut)]].score)
    backend = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.ByteFallback()
    backend.add_special_tokens(
        [AddedToken(t, rstrip=t in rstrip, normalized=False) for t in ["<s>", "</s>", *added]]
    )
    return backend


def _json(folder, backend, bos=None, **config):
    if bos:
        backend.post_processor = processors.TemplateProcessing(
            f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
        )
    backend.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", config | {"bos_token": bos})
    return lambda text: backend.encode(text).ids


def phi3_json(folder):
    return _json(folder, converted(_train(), [*PHI3, "<|image|>"], PHI3[:1]), "<s>")


def _byte_level():
    trained = tf.Qwen2Tokenizer().train_new_from_iterator([_TEXT], 400, show_progress=False)
    trained.backend_tokenizer.add_special_tokens([*CHATML, *IMAGE, "<|begin_of_text|>"])
    return trained.backend_tokenizer


def llama3(folder):
    return _json(folder, _byte_level(), "<|begin_of_text|>")


def qwen_json(folder):
    return _json(folder, _byte_level())


def qwen_merges(folder):
    backend = _byte_level()
    backend.model.save(str(folder))
    added = {token.content: i for i, token in backend.get_added_tokens_decoder().items()}
    write_json(folder / "added_tokens.json", added)
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "Qwen2Tokenizer"})
    return lambda text: backend.encode(text).ids
