"""vLLM's command lines, as the options that `chiasm serve` ends up with."""

import json
import shlex

import pytest
import typer

from chiasm.cli.main import app
from chiasm.cli.serve_line import ServeLine
from chiasm.core.errors import FatalError
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.overrides import link_files, overridden
from chiasm.options import vllm
from chiasm.options.serve import ServeOptions

SERVE = typer.main.get_command(app).commands["serve"]
YARN = '{"text_config": {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}}'


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    for name in ("VLLM_API_KEY", "CHIASM_API_KEYS", "VLLM_BATCH_INVARIANT"):
        monkeypatch.delenv(name, raising=False)


def parsed(line):
    """The options that differ from their defaults, and the first word of each warning."""
    warnings = []
    arguments = ServeLine(SERVE, warnings.append).arguments(shlex.split(line))
    found, defaults = (SERVE.make_context("serve", words).params for words in (arguments, ["M"]))
    changed = {name: value for name, value in found.items() if value != defaults[name]}
    return changed, [warning.split()[0] for warning in warnings if "default address" not in warning]


@pytest.mark.parametrize(
    ("line", "options", "warned"),
    [
        ("M --tp 2 --no-access-log --port=80", {"tp": 2, "access_log": False, "port": 80}, []),
        ("--model N -tp 2 -dp=3", {"model": "N", "tp": 2, "data_parallel_size": 3}, []),
        ("--enforce-eager --max_num_seqs 8 -- M", {"eager_mode": True, "max_batch_size": 8}, []),
        ("--trust-remote-code M", {}, ["--trust-remote-code"]),
        ("M --no-enable-prefix-caching", {"prefix_caching": False}, []),
        ("M --max-model-len 32K", {"session_len": 32768}, []),
        ("M --max-model-len 25.6k", {"session_len": 25600}, []),
        ("M --max-model-len -1", {}, []),
        ("M --dtype half -q awq_marlin", {"dtype": "float16"}, ["--quantization"]),
        ("M --quantization fp8 --task generate --tokenizer M", {"quantization": "fp8"}, []),
        ("M -pp 2 --tp 2", {"tp": 4}, ["There"]),
        ("M --api-key a b --uds /s", {"api_keys": "a,b", "host": "unix:/s"}, []),
        ('M --allowed-origins \'["a", "b"]\'', {"allow_origins": "a,b"}, []),
        ("M --ssl-certfile c --ssl-keyfile k", {"tls_cert": "c", "tls_key": "k"}, []),
        ("M --allowed-local-media-path /a", {"allowed_image_folders": "/a"}, []),
        ("M --otlp-traces-endpoint grpc://a:1", {"otlp_endpoint": "http://a:1"}, []),
        ("M --num-gpu-blocks-override 10", {"kv_cache_tokens": 160}, []),
        ("M --lora-modules a=/b c=/d=e", {"lora_modules": '{"a": "/b", "c": "/d=e"}'}, []),
        (
            "M --enable-lora --lora-modules "
            """'{"name": "a", "path": "b", "base_model_name": "M"}'""",
            {"lora_modules": '{"a": "b"}'},
            ["--enable-lora"],
        ),
        ("M --nnodes 2 --master-addr a", {"nnodes": 2, "dist_addr": "a:29501"}, []),
        ("M -O3 -cc.mode=1 --hf-token", {}, ["--optimization-level", "--compilation-config"]),
        ("--api-key a b --model M", {"api_keys": "a,b"}, []),
        ("M -sc.method ngram -sc.num_speculative_tokens 4", {"max_draft_tokens": 4}, []),
        ("M --speculative-model [ngram] --num-speculative-tokens 99", {}, []),
        ("M -sc.method eagle3 -sc.num_speculative_tokens 3", {}, ["--speculative-config"]),
        ("M --spec-model org/model_mtp", {}, ["--spec-model"]),
        ("M --kv-cache-dtype fp8_e4m3", {"kv_cache_dtype": "fp8"}, []),
        ("M --kv-cache-dtype bfloat16", {}, ["--kv-cache-dtype"]),
        ("--api-key a M", {"api_keys": "a"}, []),
        (
            """M --rope-scaling '{"factor": 4}' --hf-overrides '{"a": 1}'""",
            {"hf_overrides": '{"a": 1, "rope_scaling": {"factor": 4}}'},
            [],
        ),
        (f"M --hf-overrides '{YARN}'", {"hf_overrides": YARN}, []),
        (
            "M --hf-overrides.text_config.rope_parameters.rope_type yarn "
            "--hf-overrides.text_config.rope_parameters.factor=4.0",
            {"hf_overrides": YARN},
            [],
        ),
    ],
)
def test_a_flag_is_mapped_or_ignored(line, options, warned):
    assert parsed(line) == (options, warned)


@pytest.mark.parametrize(
    ("line", "options", "ignored"),
    [
        (
            "--port 8000 --tensor-parallel-size 8 --max-model-len 262144 --reasoning-parser qwen3 "
            "--enable-auto-tool-choice --tool-call-parser qwen3_coder --language-model-only "
            """--speculative-config '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}'""",
            {
                "port": 8000,
                "tp": 8,
                "session_len": 262144,
                "reasoning_parser": "qwen3",
                "limit_mm_per_prompt": '{"image": 0, "video": 0}',
                "draft_sources": "prediction,grammar,ngram,mtp",
                "max_draft_tokens": 2,
            },
            2,
        ),
        (
            "--mm-encoder-tp-mode data --enable-expert-parallel --async-scheduling "
            """--media-io-kwargs '{"video": {"num_frames": -1}}' --limit-mm-per-prompt.video 0""",
            {"limit_mm_per_prompt": '{"video": 0}'},
            4,
        ),
        (
            "--dtype bfloat16 --limit-mm-per-prompt image=5,video=5 --served-model-name a b "
            "--mm-processor-kwargs.max_pixels 1003520",
            {
                "dtype": "bfloat16",
                "limit_mm_per_prompt": '{"image": 5, "video": 5}',
                "served_model_name": "a,b",
                "mm_processor_kwargs": '{"max_pixels": 1003520}',
            },
            0,
        ),
    ],
    ids=["Qwen3.5", "Qwen3-VL", "Qwen2.5-VL"],
)
def test_the_lines_that_people_serve_qwen_with(line, options, ignored):
    found, warned = parsed(f"M {line}")
    assert (found, len(warned)) == (options, ignored)


def test_no_option_of_ours_is_ignored_or_refused_as_vllms():
    assert not {option.name for option in SERVE.params} & {*vllm.IGNORED, *vllm.REFUSED}


def test_every_problem_is_reported_at_once():
    line = "M --lora-modules a=b a=d --tensor-paralel-size 2 --port 0 --runner pooling extra "
    with pytest.raises(FatalError) as caught:
        parsed(line + "--hf-overrides [] --max-model-len long --api-key a,b --max-num-seqs")
    heading, *problems = str(caught.value).splitlines()
    assert heading == "The command line has 9 problems:"
    for problem, expected in zip(
        problems,
        [
            "Did you mean --tensor-parallel-size?",
            "'extra' is one word too many",
            "--max-num-seqs needs a value",
            "--lora-modules gives the name 'a' to two adapters",
            "--port has a bad value",
            "--runner can only be auto or generate",
            "needs a JSON object",
            "--max-model-len needs a whole number",
            "a key with a comma",
        ],
        strict=True,
    ):
        assert expected in problem


def test_a_config_file_yields_to_the_command_line(tmp_path):
    (path := tmp_path / "c.yaml").write_text(
        "model: N\ntensor_parallel_size: 2\nport: 8000\napi-key: [a, b]\nenforce-eager: true\n"
        f"enable-prefix-caching: false\nchat-template: null\nhf-overrides: {YARN}\n"
    )
    options = {"port": 8000, "api_keys": "a,b", "prefix_caching": False, "hf_overrides": YARN}
    assert parsed(f"--config {path}")[0] == options | {"model": "N", "tp": 2, "eager_mode": True}
    assert parsed(f"M --tp 4 --no-eager-mode --config {path}")[0] == options | {"tp": 4}
    path.write_text("prot: 1\nport: yes\nenforce-eager: 2\n")
    with pytest.raises(FatalError, match=r"(?s)4 problems.*prot in.*a value.*true or false.*MODEL"):
        parsed(f"--config {path}")


def test_vllms_key_variable_is_never_dropped_in_silence(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "key")
    assert parsed("M --max-num-seqs 256") == ({"api_keys": "key"}, [])
    assert parsed("M --api-key other") == ({"api_keys": "other"}, [])
    assert parsed("M") == ({}, ["VLLM_API_KEY"])


def test_vllms_variable_turns_batch_invariance_on(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert parsed("M") == ({"batch_invariant": True}, [])
    assert parsed("M --no-batch-invariant") == ({}, [])


def test_overrides_are_merged_into_a_copy_of_the_configs(tmp_path):
    config = {"text_config": {"rope_parameters": {"rope_type": "default", "rope_theta": 9}}}
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text('{"top_k": 1, "eos_token_id": 2}')
    original = Checkpoint.open(str(folder))
    options, _ = parsed(f"M --hf-overrides '{YARN}' --generation-config vllm")
    copy = overridden(original, ServeOptions(**options).overrides(), tmp_path / "copy")
    (folder / "model.safetensors").write_text("downloaded later")
    link_files(original, copy)

    rope = {"rope_type": "yarn", "rope_theta": 9, "factor": 4.0}
    assert copy.json("config.json") == {"text_config": {"rope_parameters": rope}}
    generation = copy.json("generation_config.json")
    assert [generation[key] for key in ("top_k", "temperature", "eos_token_id")] == [None, 1, 2]
    assert copy.fetch_weights()[0].read_text() == "downloaded later"
    assert original.json("config.json") == config
    with pytest.raises(FatalError, match="keeps rope_scaling under text_config"):
        overridden(original, {"config.json": {"rope_scaling": {}}}, tmp_path / "other")


def test_two_models_are_refused():
    with pytest.raises(FatalError, match="one word too many"):
        parsed("M --model N")
