"""Checkpoints that are made to go wrong in one way."""

import contextlib
import json
import os
import shutil

from safetensors.torch import load_file, save_file


@contextlib.contextmanager
def crafted(source, folder):
    """Copies a checkpoint, and yields its tensors and its config to be changed in place."""
    shutil.copytree(source, folder)
    tensors = load_file(source / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    config = json.loads((source / "config.json").read_text())
    yield tensors, config
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def injecting(folder, code):
    """The environment in which every Python process first runs `code`."""
    (folder / "sitecustomize.py").write_text(code)
    return {
        "PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")]).rstrip(":")
    }
