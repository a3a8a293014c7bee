"""Describes LoRA adapters as PEFT saves them, and matches their tensors to a model's matrices."""

import hashlib
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from chiasm.core.errors import ChiasmError, Code, FatalError
from chiasm.models.checkpoint import Checkpoint, Identity, download
from chiasm.models.config import Config
from chiasm.models.shapes import stored_shapes
from chiasm.models.spec import ModelSpec
from chiasm.models.tensors import Shape

_CONFIG = "adapter_config.json"
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# Settings of PEFT's LoraConfig under which an adapter is more than a sum of low-rank products.
_UNSUPPORTED = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "lora_bias": "a bias in lora_B",
    "layer_replication": "replicated layers",
    "modules_to_save": "fully trained modules",
    "trainable_token_indices": "trained token embeddings",
    "target_parameters": "LoRA on parameters, such as experts",
}
# These initialisations change the base model's weights too, which the adapter does not hold.
_ALTERING_INITS = ("astra", "corda", "loftq", "lora_ga", "olora", "pissa")
# An adapter's name comes before `.weight` in a state dict that was saved without PEFT's help.
_TENSOR = re.compile(r"(?P<module>.+)\.lora_(?P<factor>[AB])(\.[^.]+)?\.weight")
_WRAPPER = "base_model.model."
# Roles of matrices that are not applied as linear layers of their own.
_FIXED_ROLES = ("embedding", "head", "expert_gate", "expert_up", "expert_down", "positions")
_MERGE = "Merge it into its base with PEFT's merge_and_unload(), and serve the saved result."


class Update(NamedTuple):
    """What an adapter adds to one matrix: `scale` × B × A, named as in the adapter's file."""

    a: str
    b: str
    rank: int
    scale: float


@dataclass(frozen=True)
class Adapter:
    """One adapter. Requests choose it by `name`, and `files` is its folder."""

    name: str
    files: Checkpoint
    config: Config
    weight_file: Path

    @classmethod
    def open(cls, name: str, source: str) -> "Adapter":
        """`source` is a folder or a hub id. Reads no tensors."""
        folder = Path(source).expanduser()
        if not folder.is_dir():
            if folder.exists() or source.startswith(("/", ".", "~")) or source.count("/") != 1:
                raise FatalError(f"The adapter {name}: {source} is not a folder or a hub id.")
            folder = download(source, [_CONFIG, *_WEIGHT_FILES])
        files = Checkpoint(source, folder)
        present = [folder / file for file in _WEIGHT_FILES if (folder / file).is_file()]
        if not (config := files.json(_CONFIG)) or not present:
            lacking = _WEIGHT_FILES[0] if config else _CONFIG
            raise FatalError(f"The adapter {name}: {source} has no {lacking}.")
        adapter = cls(name, files, config, present[0])
        if features := ", ".join(adapter._unsupported_features()):
            raise adapter.refusal(f"uses {features}, which Chiasm does not support. {_MERGE}")
        return adapter

    @property
    def source(self) -> str:
        return self.files.name

    @property
    def base_model(self) -> str | None:
        return self.config.get("base_model_name_or_path") or None

    def refusal(self, problem: str) -> FatalError:
        """`problem` begins with a verb."""
        return FatalError(f"The adapter {self.name} ({self.source}) {problem}")

    def updates(self, spec: ModelSpec, stored: Mapping[str, Shape]) -> dict[str, Update]:
        """By the name of the model's matrix. Each of the `stored` tensors is used, or refused."""
        factors: dict[str, dict[str, str]] = {}
        for name in sorted(stored):
            if not (match := _TENSOR.fullmatch(name)):
                raise self.refusal(f"holds {name}, which is not a linear layer's LoRA. {_MERGE}")
            if factors.setdefault(match["module"], {}).setdefault(match["factor"], name) != name:
                raise self.refusal(f"holds several adapters for {match['module']}.")
        if not factors:
            raise self.refusal("holds no tensors.")
        shapes, fixed, updates = stored_shapes(spec), _fixed_matrices(spec), {}
        for wrapped, pair in factors.items():
            module = wrapped.replace(_WRAPPER, "")
            matrix = next((name for name in _spellings(spec, module) if name in shapes), None)
            if matrix is None:
                raise self.refusal(f"adapts {module}, which this model lacks.{self._base_hint()}")
            if len(shapes[matrix]) != 2 or fixed.fullmatch(matrix):
                raise self.refusal(f"adapts {module}, which Chiasm does not support. {_MERGE}")
            if len(pair) != 2 or matrix in updates:
                raise self.refusal(f"does not hold one lora_A and one lora_B for {module}.")
            rank, scale = self._rank_and_scale(wrapped.rpartition(_WRAPPER)[2])
            outputs, inputs = shapes[matrix]
            for name, shape in ((pair["A"], (rank, inputs)), (pair["B"], (outputs, rank))):
                if stored[name] != shape:
                    raise self.refusal(
                        f"holds {name} of shape {list(stored[name])}, but its rank and this model "
                        f"imply {list(shape)}.{self._base_hint()}"
                    )
            updates[matrix] = Update(pair["A"], pair["B"], rank, scale)
        return updates

    def digest(self) -> str:
        digest = hashlib.sha256()
        for path in (self.files.folder / _CONFIG, self.weight_file):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def _unsupported_features(self) -> Iterator[str]:
        config = self.config
        if (kind := config.get("peft_type", "LORA")) != "LORA":
            yield f"the method {kind} (peft_type)"
        yield from (f"{what} ({key})" for key, what in _UNSUPPORTED.items() if config.get(key))
        if config.get("bias", "none") != "none":
            yield "trained biases (bias)"
        if str(init := config.get("init_lora_weights")).lower().startswith(_ALTERING_INITS):
            yield f"a base model that {init} has altered (init_lora_weights)"

    def _rank_and_scale(self, module: str) -> tuple[int, float]:
        def setting(key: str, patterns: str) -> float:
            # The first pattern that matches the end of the module's name wins, as in PEFT.
            given = (self.config.get(patterns) or {}).items()
            found = (value for end, value in given if re.fullmatch(rf"(.*\.)?({end})", module))
            return float(next(found, self.config.get(key, 8)))

        try:
            rank, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
            return int(rank), alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
        except (ArithmeticError, AttributeError, TypeError, ValueError, re.error) as error:
            raise self.refusal(f"has a bad rank or alpha in its {_CONFIG}: {error}.") from None

    def _base_hint(self) -> str:
        return f" It was trained on {self.base_model}." if self.base_model else ""


class Adapters(tuple[Adapter, ...]):
    """A service's adapters. They are numbered from 1 in this order; 0 is the base model."""

    @property
    def names(self) -> list[str]:
        return [adapter.name for adapter in self]

    def number(self, name: str) -> int:
        """The empty name is the base model's."""
        if name not in (names := ["", *self.names]):
            served = ", ".join(self.names) or "none"
            message = f"No adapter is named {name[:100]!r}. --lora-modules has loaded: {served}."
            raise ChiasmError(Code.MODEL_NOT_FOUND, message)
        return names.index(name)

    def identify(self, model: Identity) -> Identity:
        """Adds the adapters to a model's identity. Where their files lie does not count."""
        if not self:
            return model
        listed = repr([(adapter.name, adapter.digest()) for adapter in self])
        return replace(model, adapters_digest=hashlib.sha256(listed.encode()).hexdigest()[:16])


def open_adapters(sources: Mapping[str, str]) -> Adapters:
    """`sources` has a folder or a hub id for each name. All nodes number them alike, by name."""
    return Adapters(Adapter.open(name, source) for name, source in sorted(sources.items()))


def base_model_of(folder: Path) -> str | None:
    """The model that the adapter in this folder names as its base, if there is one."""
    return Checkpoint(str(folder), folder).json(_CONFIG).get("base_model_name_or_path") or None


def _spellings(spec: ModelSpec, module: str) -> Iterator[str]:
    """The names that a module's weight may have in the tensor maps, the likeliest first."""
    name = f"{module}.weight"
    yield spec.canonical_name(name)
    # PEFT may have wrapped the language model alone, whose names then lack its place in the whole.
    if layer := re.fullmatch(r"(?:model\.)?(layers\..+)", name):
        yield spec.decoder.tensors["mlp_norm"].partition("layers.")[0] + layer[1]


def _fixed_matrices(spec: ModelSpec) -> re.Pattern[str]:
    maps = [spec.decoder.tensors, spec.vision.tensors if spec.vision else {}]
    names = [tensors[role] for tensors in maps for role in _FIXED_ROLES if role in tensors]
    return re.compile("|".join(re.escape(name).replace(r"\{\}", r"\d+") for name in names))
