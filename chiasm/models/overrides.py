"""Changes a checkpoint's JSON files without touching its folder.

The services are given a folder of links with edited copies among them, so none knows of overrides.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from chiasm.core.errors import FatalError
from chiasm.models.checkpoint import Checkpoint


def overridden(
    original: Checkpoint, changes: Mapping[str, dict[str, Any]], folder: Path
) -> Checkpoint:
    """The checkpoint with `changes` merged into the files that they name, in a new `folder`."""
    if not changes:
        return original
    _check_level(original.json("config.json"), changes.get("config.json", {}))
    folder.mkdir()
    for name, change in changes.items():
        (folder / name).write_text(json.dumps(_merged(original.json(name), change)))
    copy = Checkpoint(original.name, folder)
    link_files(original, copy)
    return copy


def link_files(original: Checkpoint, copy: Checkpoint) -> None:
    """Links the files that `copy` lacks. Call it again after a download."""
    for path in original.folder.iterdir():
        link = copy.folder / path.name
        if not (link.is_symlink() or link.exists()):
            link.symlink_to(path.absolute())


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}


def _check_level(config: dict[str, Any], change: dict[str, Any]) -> None:
    """A language model's setting at the top of a nested config would have no effect."""
    for section in ("text_config", "llm_config"):
        if isinstance(inner := config.get(section), dict):
            for key in sorted(change.keys() - config.keys()):
                if key in inner or key.startswith("rope_"):
                    raise FatalError(
                        f"This model keeps {key} under {section}. Write --hf-overrides as "
                        f'{{"{section}": {{"{key}": ...}}}}.'
                    )
