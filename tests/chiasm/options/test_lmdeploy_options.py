"""LMDeploy's command line and configs, without a model."""

from unittest import mock

import pytest

import chiasm
from chiasm import ChatTemplateConfig, GenerationConfig, PytorchEngineConfig, TurbomindEngineConfig
from chiasm.core.errors import FatalError
from chiasm.lmdeploy_compat.engine import settings_of
from chiasm.lmdeploy_compat.prompts import body_of
from chiasm.options.lmdeploy import serve_arguments


def translated(line):
    warnings = []
    return " ".join(serve_arguments(line.split(), warnings.append)), warnings


@pytest.mark.parametrize(
    ("theirs", "ours", "warned"),
    [
        ("M --server-port 80 --tp 2", "M --tp 2 --port=80", ["Listening"]),
        ("--trust-remote-code M --host ::", "M --host ::", ["--trust-remote-code"]),
        ("M --server_name=a_b --session_len 9", "M --session-len 9 --host=a_b", []),
        ("M --host h --backend pytorch --backend turbomind", "M --host h", ["--backend"]),
        (
            "M --host h --api-keys a b --log-level WARN",
            "M --host h --api-keys=a,b --log-level=warning",
            [],
        ),
        ("M --host h --allow-methods GET POST --tp 2", "M --host h --tp 2", ["--allow-methods"]),
        ("M --host h --enable-prefix-caching", "M --host h --prefix-caching", []),
        ("M --host h --cache-max-entry-count 100", "M --host h --kv-cache-tokens=6400", []),
        ("M --host h --reasoning-parser qwen-qwq", "M --host h --reasoning-parser=deepseek_r1", []),
        ("M --host h --adapters p", 'M --host h --lora-modules={"default": "p"}', []),
        ("M --host h --adapters a=p b=q", 'M --host h --lora-modules={"a": "p", "b": "q"}', []),
        ("M --host h --ssl", "M --host h --tls-cert=cert --tls-key=key", []),
    ],
)
def test_the_command_line(theirs, ours, warned, monkeypatch):
    monkeypatch.setenv("SSL_CERTFILE", "cert")
    monkeypatch.setenv("SSL_KEYFILE", "key")
    line, warnings = translated(theirs)
    assert (line, [warning.split()[0] for warning in warnings]) == (ours, warned)


@pytest.mark.parametrize("option", ["--adapters a b", "--allowed-media-domains a.test", "--ssl"])
def test_what_cannot_be_ignored_is_refused(option, monkeypatch):
    monkeypatch.delenv("SSL_CERTFILE", raising=False)
    with pytest.raises(FatalError, match=option.split()[0]):
        translated(f"M {option}")


def test_an_engine_config():
    config = TurbomindEngineConfig(tp=2, session_len=99, model_format="awq", devices=[2, 3])
    config.enable_prefix_caching = False
    with pytest.warns(UserWarning, match="model_format is ignored") as warnings:
        settings = settings_of("M", vars(config), None)
    assert (len(warnings), settings.compute.device) == (1, "cuda:2,cuda:3")
    llm = settings.llm
    assert (llm.tp, llm.session_len, llm.prefix_caching, llm.max_batch_size) == (2, 99, False, 256)


@pytest.mark.parametrize(
    "named",
    [
        {"chat_template_config": ChatTemplateConfig("internvl2-phi3")},
        {"model_name": "internvl2-phi3"},
        {"backend_config": TurbomindEngineConfig(model_name="internvl2-phi3")},
    ],
)
def test_a_templates_name_reaches_the_gateway(named):
    with mock.patch("chiasm.lmdeploy_compat.pipe.PrivateDeployment") as deployment:
        chiasm.pipeline("M", **named)
    assert deployment.call_args.args[0].gateway.chat_template == "internvl2-phi3"


def test_mistakes_are_raised_before_anything_starts(tmp_path):
    with pytest.raises(TypeError, match="sesion_len"):
        PytorchEngineConfig(sesion_len=1)
    with pytest.raises(ValueError, match="--tp"):
        chiasm.pipeline("M", PytorchEngineConfig(tp=0))
    with pytest.raises(ValueError, match="adapters"):
        chiasm.pipeline("M", PytorchEngineConfig(adapters={"a": ""}))
    with pytest.raises(ValueError, match="eoh"):
        chiasm.pipeline("M", None, ChatTemplateConfig.from_json('{"user": null, "eoh": "<e>"}'))
    with pytest.raises(RuntimeError, match=r"no config\.json"):
        chiasm.pipeline(tmp_path)


@pytest.mark.parametrize(
    ("fields", "temperature", "top_k"),
    [
        ({}, 0, 50),
        ({"temperature": 0.5}, 0, 50),  # greedy in 0.5.3 and in 0.18
        ({"top_k": 40}, 0.8, 40),  # as 0.5.3 samples
        ({"do_sample": True}, 0.8, 50),  # as 0.18 samples
        ({"do_sample": False, "top_k": 40}, 0, 40),
    ],
)
def test_when_a_generation_config_samples(fields, temperature, top_k):
    body = body_of("Hi", GenerationConfig(**fields), ChatTemplateConfig())
    assert (body["temperature"], body["top_k"], body["max_tokens"]) == (temperature, top_k, 512)
