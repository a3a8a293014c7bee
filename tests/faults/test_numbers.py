"""NaN, overflow and drift, from checkpoints and memory that are made to produce them."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from chiasm.v1 import common_pb2, encoder_pb2
from tests.support.crafting import crafted
from tests.support.pictures import file_of, picture, user, words
from tests.support.reference import Reference
from tests.support.servers import CPU_FLOAT32, error_of, eventually, failure_of, serving

FINAL_NORM = "language_model.model.norm.weight"
RED, GREY = Image.new("RGB", (99, 99), "red"), picture(0).convert("L")
POISON = " acaa"


@pytest.fixture(scope="module")
def fragile(tiny, reference, tmp_path_factory):
    """Red overflows its tower in fp16, and one word's embedding is NaN."""
    folder = tmp_path_factory.mktemp("fragile") / "model"
    with crafted(tiny, folder) as (tensors, _):
        # One channel becomes 588 times the patch's redness (red minus blue, from 0 to 1) × 196.
        patches = "vision_tower.embeddings.patch_embeddings.projection"
        tensors[f"{patches}.weight"][0] = 588 * torch.tensor([0.229, 0, -0.225])[:, None, None]
        tensors[f"{patches}.bias"][0] = 588 * 196 * (0.485 - 0.406)
        (token,) = reference.processor.tokenizer.encode(POISON)
        tensors["language_model.model.embed_tokens.weight"][token] = torch.nan
    return folder


@pytest.fixture(scope="module")
def half_server(fragile):
    options = "--encoder-dtype=float16", "--tp=2", "--kv-cache-tokens=512"
    with serving(fragile, *CPU_FLOAT32, *options) as server:
        yield server


def test_features_that_are_not_finite(half_server):
    server, encoded = half_server, []
    for _ in range(2):
        status, code, message = error_of(lambda: server.chat([user(RED, "Hi")]))
        assert (status, code) == (500, "numeric_fault")
        for fact in ("Image 1", "vision tower", "--encoder-dtype float32"):
            assert fact in message
        encoded.append(server.encoder_info().tiles_encoded)
    assert encoded[1] == encoded[0] + 1, "the fault was cached"
    assert server.chat([user(GREY, "Hi")]).usage.completion_tokens == 8
    server.wait_until_idle()


def test_logits_that_are_not_finite_harm_no_other_request(half_server, reference):
    server = half_server
    # Each of these fills most of the cache with NaN, which the next owners then inherit.
    poisoned = [[user(words(n, 3) + POISON + words(n, 330))] for n in range(4)]
    healthy = [[user(words(n, 3) + words(50 + n, 20 * n))] for n in range(8)]
    with ThreadPoolExecutor(12) as pool:
        failures = [pool.submit(error_of, lambda m=m: server.chat(m)) for m in poisoned]
        replies = list(pool.map(server.chat, healthy))
    assert {failure.result()[:2] for failure in failures} == {(500, "numeric_fault")}
    for messages, reply in zip(healthy * 2, [*replies, *map(server.chat, healthy)], strict=True):
        reference.check(messages, reply)
    server.wait_until_idle()
    assert server.healthy()


def test_a_float32_tower_is_the_remedy_and_its_large_features_travel_whole(fragile, tmp_path):
    with crafted(fragile, tmp_path / "model") as (tensors, _):
        tensors["multi_modal_projector.linear_2.weight"] *= 1e5
    reference = Reference(tmp_path / "model")
    with serving(tmp_path / "model", *CPU_FLOAT32, "--encoder-dtype=float32", "--tp=2") as server:
        (response,) = server.encoder.Encode(encoder_pb2.EncodeRequest(image=file_of(picture(0))))
        assert response.features.data_type == common_pb2.DATA_TYPE_FLOAT32
        for messages in [user(picture(0, 300, 150), "Hi")], [user(RED, "Hi")]:
            reference.check(messages, server.chat(messages))


@pytest.mark.parametrize(
    "module, tensor, stage",
    [
        ("chiasm_llm", FINAL_NORM, "The language model failed its self-test"),
        ("chiasm_encoder", "vision_tower.encoder.layer.0.lambda_1", "the vision tower produced"),
        ("chiasm_encoder", "multi_modal_projector.linear_1.bias", "the projector produced"),
    ],
)
def test_a_service_that_fails_its_self_test_exits(tiny, tmp_path, module, tensor, stage):
    with crafted(tiny, tmp_path / "model") as (tensors, _):
        tensors[tensor][0] = torch.nan
    assert stage in failure_of(module, tmp_path / "model", *CPU_FLOAT32, "--listen=127.0.0.1:0")


def overwrite(pid, old, new):
    """Replaces a tensor's bytes in the private memory of a process that this test started."""
    maps = Path(f"/proc/{pid}/maps").read_text()
    with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
        for match in re.finditer(r"^(\w+)-(\w+) rw-p \w+ 00:00 ", maps, re.MULTILINE):
            start, stop = (int(address, 16) for address in match.groups())
            if stop - start < 1 << 30:
                for found in re.finditer(
                    re.escape(old), os.pread(memory.fileno(), stop - start, start)
                ):
                    os.pwrite(memory.fileno(), new, start + found.start())


def test_the_canary_catches_a_replica_that_drifts_under_load(tiny):
    weight = load_file(tiny / "model.safetensors")[FINAL_NORM]
    options = "--canary-interval=0.2", "--kv-cache-tokens=32768"
    with serving(tiny, *CPU_FLOAT32, *options) as server:
        server.chat([user("Hi")], max_tokens=300)
        assert "canary" not in server.log

        stream = server.chat([user("Hi")], max_tokens=30_000, stream=True)
        (rank,) = server.titled("chiasm-rank-0")
        overwrite(rank.pid, weight.numpy().tobytes(), (1.05 * weight).numpy().tobytes())
        _, code, message = error_of(lambda: list(stream))
        assert code == "backend_unavailable" and "canary" in message
        eventually(lambda: not server.healthy(), 5)
        eventually(lambda: "Restarting" in server.log)
