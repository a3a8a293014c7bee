"""Which files of a folder or a hub snapshot are used, and what is said about the others."""

import json

import huggingface_hub
import pytest

from chiasm.core.errors import FatalError
from chiasm.models.checkpoint import Checkpoint, Identity

SINGLE, INDEX, PICKLE = "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


def fill(folder, names, config=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config or {}))
    for name in names:
        content = {"weight_map": dict(zip("ab", SHARDS, strict=True))} if name == INDEX else {}
        (folder / name).write_text(json.dumps(content))
    return str(folder)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Takes a repository's file names, and returns its snapshot folder."""

    def publish(names):
        snapshot = tmp_path / "snapshots" / "abc"

        def download(repository, allow_patterns, **_):
            small = "*.json" in allow_patterns
            fill(snapshot, [n for n in names if n in allow_patterns or (small and ".json" in n)])
            return snapshot

        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        return snapshot

    return publish


@pytest.mark.parametrize(
    ("names", "loaded", "ignored"),
    [
        ([SINGLE], [SINGLE], None),
        ([INDEX, *SHARDS], SHARDS, None),
        ([SINGLE, INDEX], [SINGLE], INDEX),
        ([SINGLE, INDEX, *SHARDS], [SINGLE], SHARDS[0]),
        ([SINGLE, *SHARDS], [SINGLE], SHARDS[0]),
        ([INDEX, *SHARDS, PICKLE], SHARDS, PICKLE),
        ([INDEX, PICKLE], [PICKLE], INDEX),
    ],
)
def test_the_save_that_transformers_would_load(tmp_path, hub, caplog, names, loaded, ignored):
    files = Checkpoint.open(fill(tmp_path / "folder", names)).fetch_weights()
    assert [file.name for file in files] == loaded
    assert f"ignores {ignored}" in caplog.text if ignored else not caplog.text

    snapshot = hub(names)
    assert [file.name for file in Checkpoint.open("some/model").fetch_weights()] == loaded
    assert [p.name for p in sorted(snapshot.iterdir()) if p.suffix != ".json"] == loaded


def test_a_config_may_name_its_weights(tmp_path):
    folder = fill(
        tmp_path, [SINGLE, "new.safetensors"], {"transformers_weights": "new.safetensors"}
    )
    assert Checkpoint.open(folder).fetch_weights() == [tmp_path / "new.safetensors"]


def test_a_missing_shard_is_not_replaced_by_another_save(tmp_path):
    with pytest.raises(FatalError, match=f"lacks its weight file {SHARDS[1]}"):
        Checkpoint.open(fill(tmp_path, [INDEX, SHARDS[0], PICKLE])).fetch_weights()


@pytest.mark.parametrize("with_base", [False, True])
def test_an_adapter_is_refused_with_the_remedy(tmp_path, with_base):
    if with_base:
        fill(tmp_path, [SINGLE])
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "org/base"}')
    (tmp_path / "adapter_model.safetensors").touch()
    with pytest.raises(FatalError, match=r"LoRA adapter.*--lora-modules NAME=") as caught:
        Checkpoint.open(str(tmp_path))
    assert ("move the adapter_* files away" in str(caught.value)) == with_base


def test_nothing_in_the_hubs_cache_is_deleted(tmp_path, hub, caplog):
    snapshot = hub([SINGLE])
    (tmp_path / "blobs").mkdir()
    (stopped := tmp_path / "blobs" / "stopped.incomplete").touch()
    checkpoint = Checkpoint.open("some/model")
    checkpoint.fetch_weights()
    assert stopped.exists() and "*.incomplete" in caplog.text

    (snapshot / "tokenizer.json").write_text("{")
    command = "hf download some/model tokenizer.json --revision abc --force-download"
    with pytest.raises(FatalError, match=command):
        checkpoint.json("tokenizer.json")
    assert (snapshot / "tokenizer.json").exists()


@pytest.mark.parametrize(
    ("name", "content", "difference"),
    [
        ("preprocessor_config.json", '{"max_pixels": 9}', "preprocessor settings"),
        ("processor_config.json", '{"image_processor": {}}', "preprocessor settings"),
        ("tokenizer.json", '{"model": {}}', "tokenizer files"),
        ("tokenizer_config.json", '{"added_tokens_decoder": {"7": {}}}', "tokenizer files"),
        ("tokenizer_config.json", '{"chat_template": "Hi"}', None),
        ("preprocessor_config.json", "{\r\n}", None),
    ],
)
def test_services_compare_the_files_that_shape_a_prompt(tmp_path, name, content, difference):
    checkpoint = Checkpoint.open(fill(tmp_path, ["tokenizer.json", "preprocessor_config.json"]))
    before = checkpoint.identity(weights=False)
    (tmp_path / name).write_text(content)
    after = checkpoint.identity(weights=False)
    conflict = before.conflict(after)
    assert f"different {difference}" in conflict if difference else conflict is None

    released = Identity("old", "44136fa355b3678a")  # what release 0.1.0 sends for this config.json
    assert released.conflict(after) is None and after.conflict(released) is None
