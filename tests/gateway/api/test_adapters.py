"""Which LoRA adapter a request's `model` chooses."""

import json

import pytest

from benchmarks.adapters import write_adapter
from chiasm.core.errors import FatalError
from chiasm.models.adapters import open_adapters
from chiasm.models.checkpoint import Checkpoint
from chiasm.options import GatewayOptions
from chiasm.v1.chat_pb2 import ChatRequest
from chiasm_gateway.generation.model import ServedModel
from tests.support.gateways import chat_stub
from tests.support.in_process import serving_in_process
from tests.support.pictures import user
from tests.support.scripted_llm import scripted_gateway


@pytest.fixture
def folder(tmp_path):
    """The gateway reads none of an adapter's tensors."""
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4}))
    (tmp_path / "adapter_model.safetensors").touch()
    return str(tmp_path)


def chosen(gateway, model):
    reply = gateway.http.post(
        "/v1/chat/completions", json={"model": model, "messages": [user("Hi")]}
    )
    return reply.json()["model"], gateway.llm.submits[-1].adapter


def test_adapters_are_listed_and_chosen_by_model(tiny, folder):
    with scripted_gateway(
        tiny, lora_modules=f"ocr={folder},a/sql={folder}", model_name="m"
    ) as gateway:
        listed = [(model.id, model.root, model.parent) for model in gateway.client.models.list()]
        assert listed == [("m", "m", None), ("a/sql", folder, "m"), ("ocr", folder, "m")]
        assert chosen(gateway, None) == chosen(gateway, "m") == ("m", "")
        assert chosen(gateway, "sql") == ("a/sql", "a/sql")
        assert gateway.client.responses.create(model="ocr", input="Hi").model == "ocr"
        hi = [{"role": "user", "content": [{"text": "Hi"}]}]
        list(chat_stub(gateway).Chat(ChatRequest(model="ocr", messages=hi)))
        assert [submit.adapter for submit in gateway.llm.submits[-2:]] == ["ocr", "ocr"]
        assert "m, a/sql, ocr" in gateway.http.get("/v1/models/other").json()["error"]["message"]


def test_an_adapter_with_the_models_name_takes_its_place(tiny, folder):
    with scripted_gateway(tiny, lora_modules=f"m={folder}", served_model_name="m,n") as gateway:
        assert [model.id for model in gateway.client.models.list()] == ["m", "n"]
        assert [chosen(gateway, name)[1] for name in (None, "m", "n")] == ["m"] * 3
    options = GatewayOptions(served_model_name="m,n")
    with pytest.raises(FatalError, match="n names both the model and an adapter"):
        ServedModel(Checkpoint.open(str(tiny)), options, open_adapters({"n": folder}))


def test_an_adapter_is_served_by_its_hub_id(tiny, tmp_path, monkeypatch):
    """From a hub cache, laid out as the hub's client leaves it."""
    repository, commit = tmp_path / "models--acme--tuned", "0" * 40
    (repository / "snapshots").mkdir(parents=True)
    write_adapter(tiny, snapshot := repository / "snapshots" / commit, rank=4, seed=0)
    for name in ("refs", "blobs"):
        (repository / name).mkdir()
    (repository / "refs" / "main").write_text(commit)
    for number, file in enumerate(list(snapshot.iterdir())):
        file.rename(repository / "blobs" / str(number))
        file.symlink_to(f"../../blobs/{number}")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with serving_in_process(tiny, lora_modules=f"hub=acme/tuned,folder={snapshot}") as gateway:
        base, hub, folder = (
            gateway.chat([user("Hi")], extra_body={"model": name}).choices[0].logprobs
            for name in (None, "hub", "folder")
        )
    assert hub == folder != base
    with pytest.raises(FatalError, match="acme/other is not a folder, and downloading it"):
        open_adapters({"a": "acme/other"})
