"""A LoRA adapter given as MODEL, and scores through `pipeline()`."""

import json

import pytest
import torch

import chiasm
from benchmarks.adapters import write_adapter
from chiasm.core.errors import FatalError
from chiasm.options import CommonOptions, GatewayOptions
from chiasm.runtime.base_model import open_base
from tests.support.pictures import picture, user
from tests.support.reference import Reference

IDS = [list(range(300, 340)), [7, 9]]


def adapter_of(base, tiny, folder, seed=0):
    tensors = write_adapter(tiny, folder, rank=4, seed=seed)
    config = json.loads((path := folder / "adapter_config.json").read_text())
    path.write_text(json.dumps(config | {"base_model_name_or_path": base}))
    return tensors


def merged(tiny, tensors):
    reference = Reference(tiny)
    layers = reference.model.model.language_model.layers
    for name, a in tensors.items():
        if name.endswith(".lora_A.weight"):
            module = layers.get_submodule(
                name.partition("layers.")[2].removesuffix(".lora_A.weight")
            )
            module.weight.data += tensors[name.replace("lora_A", "lora_B")].float() @ a.float()
    return reference


@torch.inference_mode()
def loss(reference, input_ids, **pixels):
    labels = input_ids.masked_fill(input_ids == reference.model.config.image_token_id, -100)
    return float(reference.model(input_ids=input_ids, labels=labels, **pixels).loss)


def test_the_adapter_answers_and_scores_in_its_bases_place(tiny, reference, tmp_path):
    tuned, other = (
        merged(tiny, adapter_of(str(tiny), tiny, tmp_path / name, seed))
        for seed, name in enumerate(("tuned", "other"))
    )
    config = chiasm.PytorchEngineConfig(dtype="float32", adapters={"other": tmp_path / "other"})
    with chiasm.pipeline(tmp_path / "tuned", config, device="cpu", kv_cache_tokens=4096) as pipe:
        for name, model in [(None, tuned), ("other", other)]:
            expected = [loss(model, torch.tensor([ids])) for ids in IDS]
            assert abs(expected[1] - loss(reference, torch.tensor([IDS[1]]))) > 0.02
            assert pipe.get_ppl(IDS, adapter_name=name) == pytest.approx(expected, abs=0.005)
            found = pipe("Hi", adapter_name=name, max_new_tokens=1, logprobs=1)
            (token,), inputs = found.token_ids, model.inputs([user("Hi")])
            assert found.logprobs[0][token] == pytest.approx(
                float(model.logprobs(inputs, [token])[0, token]), abs=0.005
            )

        # With a picture, over the text of a finished conversation.
        inputs = tuned.inputs([user(picture(0), "What?")])
        ids = inputs["input_ids"]
        last_turn = (
            ids[0] == tuned.processor.tokenizer.convert_tokens_to_ids("<|im_start|>")
        ).nonzero()
        expected = loss(tuned, ids[:, : int(last_turn[-1])], pixel_values=inputs["pixel_values"])
        assert pipe.get_ppl(("What?", picture(0))) == pytest.approx([expected], abs=0.005)

        with pytest.raises(ValueError, match="Input 1 cannot be scored"):
            pipe.get_ppl([IDS[0], [7]])
        with pytest.raises(ValueError, match="the adapters are: other"):
            pipe("Hi", adapter_name="third")


@pytest.mark.parametrize("base", [None, "/on/the/training/machine"])
def test_a_base_that_cannot_be_found_is_asked_for(tiny, tmp_path, base):
    adapter_of(base, tiny, tmp_path / "tuned")
    with pytest.raises(FatalError, match="Give the base as MODEL, with --lora-modules"):
        open_base(str(tmp_path / "tuned"), CommonOptions(), GatewayOptions())
