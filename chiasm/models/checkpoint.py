"""Finds a checkpoint's files, on disk or on the hub. Nothing in a checkpoint is ever run."""

import hashlib
import json
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from chiasm.core.errors import FatalError

log = logging.getLogger(__name__)

# Set by the launcher, so that a service it restarts cannot get a newer revision than the others.
FOLDER_VARIABLE = "_CHIASM_CHECKPOINT_FOLDER"

SAMPLE_BYTES = 4096

_SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]
# In the order in which transformers looks for them. An index lists the shards.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_WEIGHT_PATTERNS = ("model*.safetensors*", "pytorch_model*.bin*")
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
)
_PREPROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin", "adapter_config.json")


@dataclass(frozen=True)
class Identity:
    """Digests of a checkpoint, which services compare to be sure that they run the same model.

    It mirrors `ModelIdentity` in common.proto.
    """

    name: str
    config_digest: str
    # Empty in a gateway, which reads no weights.
    weights_digest: str = ""
    # These two are empty from an older release, which must keep serving during an upgrade.
    preprocessor_digest: str = ""
    tokenizer_digest: str = ""
    # Empty without LoRA adapters.
    adapters_digest: str = ""

    def conflict(self, other: "Identity") -> str | None:
        """Why a service that has loaded `other` cannot work with ours."""
        if self.config_digest != other.config_digest:
            difference = "config.json"
        elif self.weights_digest and self.weights_digest != other.weights_digest:
            difference = "weights"
        elif _differ(self.preprocessor_digest, other.preprocessor_digest):
            difference = "preprocessor settings"
        elif _differ(self.tokenizer_digest, other.tokenizer_digest):
            difference = "tokenizer files"
        elif self.adapters_digest != other.adapters_digest:
            return "has other LoRA adapters. Start every service with the same --lora-modules"
        else:
            return None
        return (
            f"has loaded {other.name}, not {self.name} (different {difference}). "
            "Start every service with the same MODEL"
        )


class Subset(NamedTuple):
    """The weight files that hold a vision tower, and the digest of all the model's."""

    files: list[Path]
    weights_digest: str


@dataclass(frozen=True)
class Checkpoint:
    """A model's folder. `name` is the hub id or path as the user typed it."""

    name: str
    folder: Path
    # Set in an encoder that has not downloaded the other weight files.
    subset: Subset | None = None

    @classmethod
    def open(cls, model: str, revision: str | None = None) -> "Checkpoint":
        """Finds the configs and the tokenizer. Weights wait for `fetch_weights`."""
        path = Path(model).expanduser()
        if folder := os.environ.get(FOLDER_VARIABLE):  # the launcher has checked it
            return cls(model, Path(folder))
        if path.is_dir():
            if revision:
                raise FatalError(f"{model} is a folder, and --revision is for a hub model.")
            checkpoint = cls(model, path.resolve())
        elif path.exists() or model.startswith(("/", ".", "~")) or model.count("/") > 1:
            raise FatalError(f"{model} is not a folder. MODEL is a checkpoint folder or a hub id.")
        else:
            checkpoint = cls(model, download(model, _SMALL_FILES, revision))
        checkpoint._refuse_adapter()
        if not (checkpoint.folder / "config.json").is_file():
            raise FatalError(f"{model} has no config.json, so it is not a model checkpoint.")
        checkpoint._warn_of_unused_weights()
        return checkpoint

    def json(self, file: str) -> dict[str, Any]:
        """The object in a JSON file, or an empty one if there is no such file."""
        text = self.text(file)
        try:
            content = {} if text is None else json.loads(text)
        except ValueError as error:
            raise self.damaged(self.folder / file, f"is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise FatalError(f"{self.folder / file} does not hold a JSON object.")
        return content

    def text(self, file: str) -> str | None:
        try:
            return (self.folder / file).read_text(encoding="utf-8-sig")
        except FileNotFoundError:
            return None
        except (OSError, UnicodeError) as error:
            raise FatalError(f"Cannot read {self.folder / file}: {error}.") from None

    def damaged(self, path: Path, problem: str) -> FatalError:
        """The error for a broken file, with how to get it again. `problem` begins with a verb."""
        remedy = "Copy or download it again."
        if self.in_hub_cache():
            remedy = (
                f"Fetch it again with: hf download {self.name} {path.name} "
                f"--revision {self.folder.name} --force-download"
            )
        return FatalError(f"{path} {problem.rstrip('.')}. {remedy}")

    def fetch_weights(self) -> list[Path]:
        """The weight files that transformers would load. A hub model's are downloaded first."""
        if self.subset:
            return self.subset.files
        files = self._present_weights()
        if self.in_hub_cache() and not (files and all(map(Path.is_file, files))):
            files = self._download_weights()
        files = files or max(
            self._weight_layouts(), key=len, default=[self.folder / _WEIGHT_FILES[0]]
        )
        if missing := [file for file in files if not file.is_file()]:
            raise FatalError(f"{self.name} lacks its weight file {missing[0].name}.")
        return files

    def identity(self, *, weights: bool) -> Identity:
        """The chat template is left out: only a gateway reads it, and gateways may differ."""
        tokenizer = {
            name: hashlib.sha256(path.read_bytes()).hexdigest()
            for name in _TOKENIZER_FILES
            if (path := self.folder / name).is_file()
        }
        added_tokens = self.json("tokenizer_config.json").get("added_tokens_decoder")
        return Identity(
            self.name,
            config_digest=_json_digest(self.json("config.json")),
            weights_digest=self._weights_digest() if weights else "",
            preprocessor_digest=_json_digest([self.json(name) for name in _PREPROCESSOR_FILES]),
            # An encoder's folder needs no tokenizer.
            tokenizer_digest=_json_digest([tokenizer, added_tokens]) if tokenizer else "",
        )

    def in_hub_cache(self) -> bool:
        return self.folder.parent.name == "snapshots" and not Path(self.name).expanduser().is_dir()

    def _weights_digest(self) -> str:
        if self.subset:
            return self.subset.weights_digest
        return digest_of_samples(map(samples_of, self.fetch_weights()))

    def _weight_layouts(self) -> Iterator[list[Path]]:
        """Each set of files that may hold the weights, the preferred one first."""
        named = self.json("config.json").get("transformers_weights")
        for name in [str(named)] if named else _WEIGHT_FILES:
            names = {name}
            if name.endswith(".json"):
                names = set(self.json(name).get("weight_map", {}).values())
            if names:
                yield [self.folder / name for name in sorted(names)]

    def _present_weights(self) -> list[Path]:
        """The first layout with any file here. An index without shards is an earlier save's."""
        return next(
            (files for files in self._weight_layouts() if any(map(Path.is_file, files))), []
        )

    def _download_weights(self) -> list[Path]:
        log.info("downloading the weights of %s", self.name)
        blobs = self.folder.parent.with_name("blobs")
        if any(blobs.glob("*.incomplete")):
            log.warning(
                "%s holds *.incomplete files of other downloads. They only take up space, and can "
                "be deleted once no download is running.",
                blobs,
            )
        for files in self._weight_layouts():
            download(self.name, [file.name for file in files], revision=self.folder.name)
            if any(map(Path.is_file, files)):
                return files
        return []

    def _warn_of_unused_weights(self) -> None:
        if not (used := [file.name for file in self._present_weights()]):
            return
        present = {path.name for pattern in _WEIGHT_PATTERNS for path in self.folder.glob(pattern)}
        indexes = {name for name in present if name.endswith(".json")}
        own = {n for n in indexes if set(self.json(n).get("weight_map", {}).values()) == set(used)}
        # A hub snapshot gets the indexes of all formats, with or without their shards.
        if unused := sorted(present - set(used) - (indexes if self.in_hub_cache() else own)):
            log.warning(
                "%s holds more than one save. Like transformers, Chiasm loads %s and ignores %s.",
                *(self.name, _some(used), _some(unused)),
            )

    def _refuse_adapter(self) -> None:
        found = [name for name in _ADAPTER_FILES if (self.folder / name).exists()]
        if not found:
            return
        if not (self.folder / "config.json").is_file():
            raise AdapterGivenError(self)
        raise FatalError(
            f"{self.name} holds both a model's config.json and a LoRA adapter ({found[0]}). To "
            f"apply the adapter, give its base as MODEL, with --lora-modules NAME={self.name}. To "
            "serve the weights here as they are, move the adapter_* files away."
        )


class AdapterGivenError(FatalError):
    """MODEL is a LoRA adapter. `chiasm serve` then looks for its base."""

    def __init__(self, files: Checkpoint) -> None:
        base = files.json("adapter_config.json").get("base_model_name_or_path") or "its base"
        super().__init__(
            f"{files.name} is a LoRA adapter. Give {base} as MODEL, with "
            f"--lora-modules NAME={files.name}."
        )
        self.files = files


def _differ(ours: str, theirs: str) -> bool:
    return bool(ours and theirs and ours != theirs)


def _json_digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def _some(names: list[str]) -> str:
    return ", ".join(names[:2]) + (f" and {len(names) - 2} more" if len(names) > 2 else "")


def sample_offsets(size: int) -> list[int]:
    """A digest reads 64 pages of each file: hashing all of a large model would take minutes."""
    return [size * sample // 64 for sample in range(64)]


def samples_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        for offset in sample_offsets(path.stat().st_size):
            file.seek(offset)
            yield file.read(SAMPLE_BYTES)


def digest_of_samples(files: Iterable[Iterable[bytes]]) -> str:
    return hashlib.sha256(b"".join(map(b"".join, files))).hexdigest()[:16]


def download(repository: str, patterns: list[str], revision: str | None = None) -> Path:
    """Fetches a hub repository's top-level files that match, and returns their folder."""
    import huggingface_hub  # slow to import, and a folder does not need it

    try:
        folder = huggingface_hub.snapshot_download(
            repository, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]
        )
    except Exception as error:  # the hub client lets its HTTP library's errors through
        reason = str(error).strip().partition("\n")[0]
        raise FatalError(
            f"{repository} is not a folder, and downloading it from the Hugging Face hub failed: "
            f"{reason}\nCheck the name and the network; a gated model needs HF_TOKEN."
        ) from None
    return Path(folder)
