"""Downloads only those shards of a hub model that hold the vision tower's tensors."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import huggingface_hub as hub
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from chiasm.models import ModelSpec
from chiasm.models.checkpoint import (
    SAMPLE_BYTES,
    Checkpoint,
    Subset,
    digest_of_samples,
    download,
    sample_offsets,
    samples_of,
)
from chiasm.models.vision import vision_shapes

log = logging.getLogger(__name__)

_SINGLE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"
# Beside the snapshot's files, so that an encoder can restart while the hub is down.
_DIGEST_FILE = ".chiasm-weights-digest"
_REQUESTS_AT_ONCE = 16
_TIMEOUT_S = 30


def tower_only(checkpoint: Checkpoint, spec: ModelSpec) -> Checkpoint:
    """The checkpoint cut down to the tower's shards, if that saves a download.

    Services compare a digest of samples of every shard, so the others' samples are read from the
    hub. If that fails, the checkpoint stays whole.
    """
    if not (spec.vision and checkpoint.in_hub_cache()):
        return checkpoint
    folder, shard_of = checkpoint.folder, checkpoint.json(_INDEX).get("weight_map", {})
    # By module, since a quantised matrix is several tensors.
    modules = {_module(name) for name in vision_shapes(spec.vision, spec.decoder.hidden)}
    own = {file for name, file in shard_of.items() if _module(spec.canonical_name(name)) in modules}
    shards = [folder / name for name in sorted(set(shard_of.values()))]
    is_whole = all(shard.is_file() or shard.name in own for shard in shards)
    if is_whole or not own or "transformers_weights" in checkpoint.json("config.json"):
        return checkpoint
    log.info("using %d of the %d weight files of %s", len(own), len(shards), checkpoint.name)
    files = [shard for shard in shards if shard.name in own]
    if not all(map(Path.is_file, files)):
        download(checkpoint.name, [_SINGLE_FILE, *own], revision=folder.name)
    if (folder / _SINGLE_FILE).is_file():  # it outranks an index
        return checkpoint
    try:
        return replace(checkpoint, subset=Subset(files, _weights_digest(checkpoint, shards)))
    except Exception as error:  # the hub client lets its HTTP library's errors through
        # The error's text may hold a signed URL.
        log.warning("cannot sample the other weight files (%s)", type(error).__name__)
        return checkpoint


def _module(tensor: str) -> str:
    return tensor.rpartition(".")[0]


def _weights_digest(checkpoint: Checkpoint, shards: list[Path]) -> str:
    if digest := checkpoint.text(_DIGEST_FILE):
        return digest
    digest = digest_of_samples(
        samples_of(shard) if shard.is_file() else _remote_samples(checkpoint, shard.name)
        for shard in shards
    )
    (checkpoint.folder / _DIGEST_FILE).write_text(digest)
    return digest


def _remote_samples(checkpoint: Checkpoint, file: str) -> Iterator[bytes]:
    url = hub.hf_hub_url(checkpoint.name, file, revision=checkpoint.folder.name)
    found = hub.get_hf_file_metadata(url)
    size = found.size or 0
    # The token is for the hub alone, and not for the store to which it redirects.
    headers = build_hf_headers() if urlsplit(found.location)[:2] == urlsplit(url)[:2] else {}

    def read(offset: int) -> bytes:
        last = min(size, offset + SAMPLE_BYTES) - 1
        wanted = headers | {"Range": f"bytes={offset}-{last}", "Accept-Encoding": "identity"}
        with hub.get_session().stream(
            "GET", found.location, headers=wanted, timeout=_TIMEOUT_S
        ) as response:
            if not response.headers.get("Content-Range", "").startswith(f"bytes {offset}-{last}/"):
                raise ConnectionError
            return response.read()

    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        yield from pool.map(read, sample_offsets(size))
