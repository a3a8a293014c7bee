"""LoRA adapters beside their base model in one batch, against PEFT or against merged weights."""

import contextlib
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.adapters import write_adapter
from chiasm.core.errors import FatalError
from chiasm.device.adapters import AdapterWeights
from chiasm.models import describe
from chiasm.models.adapters import open_adapters
from chiasm.models.checkpoint import Checkpoint
from chiasm.v1 import common_pb2, llm_pb2
from tests.support.families import FAMILIES, Oracle
from tests.support.in_process import services_in_process
from tests.support.pictures import picture, user, words
from tests.support.reference import Reference
from tests.support.repacking import quantise, repack
from tests.support.servers import serving
from tests.support.submissions import TOLERANCE, Prompt, exchange

# Of this size a picture is not resized, which torchvision and Pillow do a level apart.
MESSAGES = [user(words(1, 70), picture(1, 448, 448), "Why?")]
WEIGHTS = "adapter_model.safetensors"


def train(reference, folder):
    """Puts three random adapters into the reference's model, and saves them as PEFT does."""
    import peft

    linear = [
        name
        for name, module in reference.model.named_modules()
        if isinstance(module, torch.nn.Linear) and name != "lm_head"
    ]
    decoder = [name for name in linear if "language_model" in name]
    configs = {
        "everywhere": dict(target_modules=linear, r=8, lora_alpha=4),
        "patterned": dict(
            target_modules=decoder,
            use_rslora=True,
            r=4,
            lora_alpha=1,
            rank_pattern={"down_proj": 24, r"layers\.1\..*_proj": 2},
            alpha_pattern={"up_proj": 2},
        ),
        "sparse": dict(target_modules=decoder[1::3], r=32, lora_alpha=32),
    }
    torch.manual_seed(0)
    (name, first), *others = (
        (name, peft.LoraConfig(init_lora_weights=False, **config))
        for name, config in configs.items()
    )
    model = peft.get_peft_model(reference.model, first, name)
    for name, config in others:
        model.add_adapter(name, config)
    model.save_pretrained(folder)
    return model, list(configs)


@pytest.mark.parametrize(
    "shape, tp, form",
    [
        ("tiny", 1, None),
        ("tiny-qwen2.5-vl", 2, None),
        ("tiny-qwen3-vl", 1, None),
        ("tiny-qwen3.5-moe", 2, None),
        ("tiny-qwen3.5-blocks", 3, "ct-w4a16-128"),
        ("tiny-qwen3.5-blocks", 1, "fp8-blocks"),
    ],
)
def test_adapters_and_their_base_equal_peft(shape, tp, form, write_checkpoint, tmp_path):
    model = exact = write_checkpoint(shape)
    if form:
        model, exact = quantise(model, tmp_path, form)
    reference = Reference(exact)
    adapted, names = train(reference, tmp_path)
    prompt, order = Prompt(reference, MESSAGES), [names[0], "", *names[1:]]
    modules = ",".join(f"{name}={tmp_path / name}" for name in names)
    with services_in_process(model, tp=tp, overlap=tp != 1, lora_modules=modules) as server:
        # All have the same prompt and picture, so each would find the others' in a shared cache.
        (alone,) = exchange(server, prompt.submit(adapter=names[0]))
        again = exchange(server, *(prompt.submit(adapter=name) for name in order))
        scored = exchange(server, *(prompt.submit(adapter=n, prompt_logprobs=1) for n in order))
        (unknown,) = exchange(server, prompt.submit(adapter="other"))
    assert [bool(answer.cached) for answer in (alone, *again)] == [False, True, False, False, False]
    assert unknown.last.error.code == common_pb2.ERROR_CODE_MODEL_NOT_FOUND
    for name, *answers in zip(order, again, scored, strict=True):
        adapted.set_adapter(name or names[0])
        with contextlib.nullcontext() if name else adapted.disable_adapter():
            for answer in answers:
                prompt.check(answer)
    with adapted.disable_adapter():
        for answer in (scored[0], *scored[2:]):
            with pytest.raises(AssertionError):
                prompt.check(answer, 10 * TOLERANCE)


def merged(model, folder, factors):
    def merge(tensors):
        for name in (name for name in factors if "lora_A" in name):
            update = factors[name.replace("lora_A", "lora_B")].float() @ factors[name].float()
            own = spec.canonical_name(name.removeprefix("base_model.model.").replace("lora_A.", ""))
            (stored,) = (key for key in tensors if spec.canonical_name(key) == own)
            tensors[stored] = tensors[stored].float() + update
        return tensors

    spec = describe(Checkpoint.open(str(model)))
    return repack(model, folder, merge)


@pytest.mark.parametrize("family", ["internlm2-chat", "Phi-3"])
def test_fused_matrices_equal_the_merged_model(family, tmp_path):
    (model := tmp_path / "model").mkdir()
    Oracle(FAMILIES[family], model)
    factors = write_adapter(model, tmp_path / "lora", rank=5, seed=0)
    fields = dict(prompt_ids=range(5, 45), max_tokens=1, sampling={"prompt_logprobs": 0})
    with services_in_process(model, tp=2, lora_modules=f"a={tmp_path / 'lora'}") as server:
        answers = exchange(server, *(llm_pb2.Submit(adapter=n, **fields) for n in ("a", "")))
    with services_in_process(merged(model, tmp_path / "merged", factors)) as server:
        answers += exchange(server, llm_pb2.Submit(**fields))
    adapted, base, expected = torch.tensor([[e.logprob for e in a.scores] for a in answers])
    assert (adapted - expected).abs().max() < TOLERANCE < (base - expected).abs().max() / 10


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape, dtype, form",
    [
        ("tiny-qwen3.5", "float32", None),
        ("tiny-qwen3.5", "float16", None),
        ("tiny-qwen3.5-blocks", "float32", "fp8-blocks"),
        ("tiny-qwen3.5-blocks", "float32", "ct-w4a16-128"),
    ],
)
def test_adapters_and_scores_in_cuda_graphs(shape, dtype, form, write_checkpoint, tmp_path):
    served = model = write_checkpoint(shape)
    if form:
        served, model = quantise(model, tmp_path, form)
    ranks = {"a": 16, "b": 8, "c": 40}
    folders = {"": model} | {
        name: merged(
            model,
            tmp_path / f"with-{name}",
            write_adapter(model, tmp_path / name, rank=rank, seed=rank),
        )
        for name, rank in ranks.items()
    }
    prompts = {
        name: Prompt(Reference(folder), [user(words(1, 300), picture(1), "Why?")])
        for name, folder in folders.items()
    }
    modules = ",".join(f"{name}={tmp_path / name}" for name in ranks)
    options = "--kv-cache-tokens=8192", "--max-batch-size=16", "--require-kernels"
    with serving(served, *options, f"--dtype={dtype}", f"--lora-modules={modules}") as server:
        assert "CUDA graphs are on" in server.log
        together = [prompt.submit(8, name, prompt_logprobs=1) for name, prompt in prompts.items()]
        answers = [*exchange(server, *together), *exchange(server, prompts["c"].submit(8, "c"))]
    for prompt, answer in zip([*prompts.values(), prompts["c"]], answers, strict=True):
        prompt.check(answer, TOLERANCE if dtype == "float32" else 0.1)


@pytest.fixture
def saved(tiny, tmp_path):
    """Changes an adapter's files, and reads it as a service does."""
    tensors = write_adapter(tiny, tmp_path, rank=4, seed=0)
    config = json.loads((tmp_path / "adapter_config.json").read_text())

    def read(change=dict, **settings):
        save_file(change(dict(tensors)), tmp_path / WEIGHTS)
        (tmp_path / "adapter_config.json").write_text(json.dumps(config | settings))
        return stacked(tiny, tmp_path)

    return read


def stacked(model, folder):
    spec, adapters = describe(Checkpoint.open(str(model))), open_adapters({"a": str(folder)})
    weights = AdapterWeights(adapters, spec, torch.device("cpu"), torch.float32)
    return weights.stack([(spec.decoder.tensors["out"].format(0), range(256))], range(256))


@pytest.mark.parametrize(
    "old, new",
    [
        ("base_model.model.", ""),
        (".weight", ".default.weight"),
        ("language_model.model.", "model.language_model."),
        ("language_model.", ""),
        ("base_model.model.language_model.", "language_model.base_model.model."),
    ],
)
def test_every_layout_of_names_gives_the_same_factors(saved, old, new):
    renamed = saved(lambda tensors: {name.replace(old, new): t for name, t in tensors.items()})
    assert all(map(torch.equal, renamed[:2], saved()[:2]))


def test_a_pickled_adapter_is_read(saved, tiny, tmp_path):
    expected = saved()
    torch.save(load_file(tmp_path / WEIGHTS), tmp_path / "adapter_model.bin")
    (tmp_path / WEIGHTS).unlink()
    assert all(map(torch.equal, stacked(tiny, tmp_path)[:2], expected[:2]))


def adding(module, *suffixes):
    suffixes = suffixes or ("lora_A.weight", "lora_B.weight")
    return lambda t: t | {f"base_model.model.{module}.{s}": torch.ones(4, 4) for s in suffixes}


@pytest.mark.parametrize(
    "change, settings, complaint",
    [
        (dict, {"use_dora": True}, "DoRA"),
        (dict, {"modules_to_save": ["lm_head"]}, "modules_to_save"),
        (dict, {"peft_type": "IA3"}, "IA3"),
        (dict, {"bias": "all"}, "trained biases"),
        (dict, {"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4 has altered"),
        (dict, {"r": 8}, r"imply \[8, "),
        (dict, {"r": 0}, "bad rank or alpha"),
        (dict, {"rank_pattern": {"(": 4}}, "bad rank or alpha"),
        (adding("lm_head"), {}, "adapts lm_head, which Chiasm does not support"),
        (adding("model.nothing"), {}, "adapts model.nothing, which this model lacks"),
        (adding("lm_head", "base_layer.weight"), {}, "holds .*lm_head.base_layer.weight"),
        (lambda t: dict(list(t.items())[1:]), {}, "one lora_A and one lora_B"),
        (lambda t: {name: tensor / 0 for name, tensor in t.items()}, {}, "NaN or infinity"),
        (lambda t: {}, {}, "holds no tensors"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(saved, change, settings, complaint):
    with pytest.raises(FatalError, match=f"The adapter a .*{complaint}"):
        saved(change, **settings)


def test_services_with_other_adapters_refuse_each_other(tiny, tmp_path):
    for seed, name in ((0, "one"), (0, "copy"), (1, "two")):
        write_adapter(tiny, tmp_path / name, rank=4, seed=seed)

    def identity(**folders):
        adapters = open_adapters({name: str(tmp_path / own) for name, own in folders.items()})
        return adapters.identify(Checkpoint.open(str(tiny)).identity(weights=False))

    ours = identity(a="one", b="two")
    assert ours.conflict(identity(b="two", a="copy")) is None
    for other in (identity(), identity(a="two", b="one"), identity(a="one", c="two")):
        assert "--lora-modules" in ours.conflict(other) and other.conflict(ours)
