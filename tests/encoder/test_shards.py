"""An encoder's download, from a stand-in for the hub on loopback."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers as tf

from chiasm.device.weights import Weights
from chiasm.models.checkpoint import Checkpoint
from chiasm_encoder.shards import tower_only


@pytest.fixture
def hub(write_qwen, tmp_path, monkeypatch):
    qwen, snapshot = write_qwen("qwen3"), tmp_path / "snapshots" / "abc"
    hub = SimpleNamespace(folder=tmp_path / "published", has_ranges=True, spec=qwen.spec)
    model = tf.AutoModelForImageTextToText.from_pretrained(qwen.folder)
    model.save_pretrained(hub.folder, max_shard_size="40KB")
    snapshot.mkdir(parents=True)

    class Files(BaseHTTPRequestHandler):
        def do_GET(self):
            data = (hub.folder / self.path[1:]).read_bytes()
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self.send_response_only(206 if hub.has_ranges else 200)
            if hub.has_ranges:
                self.send_header("Content-Range", f"bytes {first}-{last}/{len(data)}")
            self.end_headers()
            self.wfile.write(data[first : last + 1] if hub.has_ranges else b"")

    def download(repository, allow_patterns, **_):
        for file in (file for pattern in allow_patterns for file in hub.folder.glob(pattern)):
            shutil.copy(file, snapshot)
        return snapshot

    def metadata(url):
        name = url.rpartition("/")[2]
        location = f"http://127.0.0.1:{server.server_port}/{name}"
        return SimpleNamespace(location=location, size=(hub.folder / name).stat().st_size)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", metadata)
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 64)
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield hub
        server.shutdown()


def digest_of(checkpoint):
    return checkpoint.identity(weights=True).weights_digest


def test_only_the_towers_shards_are_downloaded_and_the_digest_is_the_whole_models(hub):
    checkpoint = tower_only(Checkpoint.open("team/model"), hub.spec)
    whole = Checkpoint.open(str(hub.folder))
    assert digest_of(checkpoint) == digest_of(whole)
    ours, theirs = (Weights(c, hub.spec, "cpu", torch.float32) for c in (checkpoint, whole))
    name = "model.visual.merger.linear_fc2.weight"
    assert torch.equal(ours.read(name), theirs.read(name))
    shard_of = json.loads((hub.folder / "model.safetensors.index.json").read_text())["weight_map"]
    downloaded = {file.name for file in checkpoint.folder.glob("*.safetensors")}
    assert downloaded == {file for name, file in shard_of.items() if "visual" in name}
    assert downloaded < set(shard_of.values())

    hub.has_ranges = False  # a restart needs no hub
    assert tower_only(Checkpoint.open("team/model"), hub.spec) == checkpoint


def test_without_ranges_everything_is_downloaded(hub):
    hub.has_ranges = False
    checkpoint = tower_only(Checkpoint.open("team/model"), hub.spec)
    assert checkpoint.subset is None
    assert digest_of(checkpoint) == digest_of(Checkpoint.open(str(hub.folder)))
