"""Finds a checkpoint's files, on disk or on the hub. Nothing in a checkpoint is ever run."""

import contextlib
import hashlib
import json
import logging
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chiasm.core.errors import FatalError

log = logging.getLogger(__name__)

# Set by the launcher, so that a service it restarts cannot get a newer revision than the others.
FOLDER_VARIABLE = "_CHIASM_CHECKPOINT_FOLDER"

_SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]
# The preferred format comes first. Each is one file, or the shards that NAME.index.json lists.
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_ABANDONED_AFTER_S = 1800


@dataclass(frozen=True)
class Identity:
    """As `ModelIdentity` in common.proto. A gateway reads no weights and has no digest of them."""

    name: str
    config_digest: str
    weights_digest: str = ""

    def conflict(self, other: "Identity") -> str | None:
        """Why a service that has loaded `other` cannot work with ours."""
        if self.config_digest != other.config_digest:
            difference = "config.json"
        elif self.weights_digest and self.weights_digest != other.weights_digest:
            difference = "weights"
        else:
            return None
        return (
            f"has loaded {other.name}, not {self.name} (different {difference}). "
            "Start every service with the same MODEL"
        )


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path

    @classmethod
    def open(cls, model: str, revision: str | None = None) -> "Checkpoint":
        """Finds the configs and the tokenizer. Weights wait for `fetch_weights`."""
        path = Path(model).expanduser()
        if folder := os.environ.get(FOLDER_VARIABLE):
            checkpoint = cls(model, Path(folder))
        elif path.is_dir():
            if revision:
                raise FatalError(f"{model} is a folder, and --revision is for a hub model.")
            checkpoint = cls(model, path.resolve())
        elif path.exists() or model.startswith(("/", ".", "~")) or model.count("/") > 1:
            raise FatalError(f"{model} is not a folder. MODEL is a checkpoint folder or a hub id.")
        else:
            checkpoint = cls(model, _download(model, _SMALL_FILES, revision))
        if not (checkpoint.folder / "config.json").is_file():
            raise FatalError(f"{model} has no config.json, so it is not a model checkpoint.")
        return checkpoint

    def json(self, file: str) -> dict[str, Any]:
        """The object in a JSON file, or an empty one if there is no such file."""
        text = self.text(file)
        try:
            content = {} if text is None else json.loads(text)
        except ValueError as error:
            raise FatalError(f"{self.folder / file} is not valid JSON: {error}.") from None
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

    def fetch_weights(self) -> list[Path]:
        """The weight files, downloaded first if this is a hub model that lacks them."""
        formats = [self._weight_files(name) for name in _WEIGHT_FILES]
        for files in formats:
            if all(map(Path.is_file, files)):
                return files
        if self.folder.parent.name == "snapshots" and not Path(self.name).expanduser().is_dir():
            log.info("downloading the weights of %s", self.name)
            _remove_abandoned(self.folder.parent.with_name("blobs"))
            for files in formats:
                _download(self.name, [file.name for file in files], revision=self.folder.name)
                if all(map(Path.is_file, files)):
                    return files
        missing = next(file for file in max(formats, key=len) if not file.is_file())
        raise FatalError(f"{self.name} lacks its weight file {missing.name}.")

    def _weight_files(self, name: str) -> list[Path]:
        shards = set(self.json(f"{name}.index.json").get("weight_map", {}).values())
        return [self.folder / shard for shard in sorted(shards) or [name]]

    def identity(self, *, weights: bool) -> Identity:
        config = json.dumps(self.json("config.json"), sort_keys=True)
        return Identity(
            self.name,
            hashlib.sha256(config.encode()).hexdigest()[:16],
            _sample_digest(self.fetch_weights()) if weights else "",
        )


def _sample_digest(files: list[Path]) -> str:
    """Reads 64 pages of each file: hashing all of a large model would take minutes."""
    digest = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        with path.open("rb") as file:
            for sample in range(64):
                file.seek(size * sample // 64)
                digest.update(file.read(4096))
    return digest.hexdigest()[:16]


def _remove_abandoned(blobs: Path) -> None:
    """A stopped download leaves gigabytes that the hub client neither resumes nor removes."""
    for partial in blobs.glob("*.incomplete"):
        with contextlib.suppress(OSError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER_S:
                partial.unlink()


def _download(repository: str, patterns: list[str], revision: str | None = None) -> Path:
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
