"""`chiasm serve`, `chiasm ask` and the single-service commands."""

import json
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest
import trustme

from tests.support.metrics import Scrape
from tests.support.pictures import picture, user
from tests.support.ports import free_port
from tests.support.servers import (
    CPU_FLOAT32,
    Gateway,
    Process,
    Server,
    eventually,
    failure_of,
    serving,
)

TITLES = ["chiasm-encoder", "chiasm-gateway", "chiasm-llm", "chiasm-rank-0", "chiasm-rank-1"]


def assert_stops_cleanly(server):
    family = server.family()
    server.popen.send_signal(signal.SIGINT)
    assert server.popen.wait(15) == 130
    assert psutil.wait_procs(family, timeout=2)[1] == []
    assert not list(server.tmp.glob("chiasm-*"))
    assert "Traceback" not in server.log


def test_ctrl_c_mid_stream_leaves_nothing_behind(tiny):
    with serving(tiny, *CPU_FLOAT32, "--tp=2", "--encoders=2") as server:
        assert [len(server.titled(title)) for title in TITLES] == [2, 1, 1, 1, 1]
        with server.chat([user("Hi")], max_tokens=30_000, stream=True) as stream:
            next(iter(stream))
            assert_stops_cleanly(server)


def test_vllms_command_line_with_two_replicas(tiny, tmp_path):
    (tmp_path / "vllm.yaml").write_text(f"model: {tiny}\ndata-parallel-size: 2\ndtype: float\n")
    line = ["--config", tmp_path / "vllm.yaml", "--device", "cpu", "--trust_remote_code"]
    line += ["--hf-overrides", '{"text_config": {"max_position_embeddings": 999}}']
    with serving(*line, "--override-generation-config.max_new_tokens", 3) as server:
        assert server.client.models.list().data[0].max_model_len == 999
        assert server.chat([user(picture(0))], max_tokens=None).usage.completion_tokens == 3
        metrics = Scrape(server.http.get("/metrics").text)
        assert [metrics("chiasm_llm_ready", process=f"llm-{n}") for n in range(2)] == [1, 1]
        eventually(lambda: Scrape(server.http.get("/metrics").text)("chiasm_gateway_llms_up") == 2)


def test_ctrl_c_while_loading_leaves_nothing_behind(tiny):
    with Server(tiny, *CPU_FLOAT32) as server:
        server.wait_until(lambda: server.titled("chiasm-rank-0"))
        assert_stops_cleanly(server)


@pytest.mark.parametrize("remote", [False, True], ids=["model", "url"])
def test_ask_prints_the_answer_alone(server, tiny, tmp_path, remote):
    picture(0).save(tmp_path / "picture.png")
    arguments = [f"127.0.0.1:{server.port}"] if remote else [tiny, *CPU_FLOAT32]
    arguments += ["What?", "--image", tmp_path / "picture.png", "--max-tokens=6"]
    printed = subprocess.check_output([sys.executable, "-m", "chiasm", "ask", *arguments])
    expected = server.chat([user(picture(0), "What?")], max_tokens=6).choices[0].message.content
    assert printed.decode() == expected.lstrip() + "\n"


def test_single_services_start_in_any_order(tiny, reference):
    llm, encoder = (f"localhost:{free_port()}" for _ in range(2))
    with Gateway("chiasm_gateway", tiny, f"--llm={llm}") as gateway:
        gateway.wait_until(lambda: socket.socket().connect_ex(("127.0.0.1", gateway.port)) == 0)
        assert "No LLM service" in gateway.http.get("/health").json()["error"]["message"]
        with Process("chiasm_llm", tiny, *CPU_FLOAT32, f"--listen={llm}", f"--encoder={encoder}"):
            eventually(lambda: "No encoder" in gateway.http.get("/health").text, 200)
            reference.check([user("Hi")], gateway.chat([user("Hi")]))
            with Process("chiasm_encoder", tiny, *CPU_FLOAT32, f"--listen={encoder}"):
                gateway.wait_until(gateway.healthy)
                reference.check([user(picture(0))], gateway.chat([user(picture(0))]))


def test_lmdeploys_command_line_with_keys_and_tls(tiny, tmp_path):
    line = (
        "--backend turbomind --server-name 127.0.0.1 --model-format awq --log-level INFO --ssl "
        "--cache-max-entry-count 0.05 --session-len 256000 --model-name x --api-keys k1 k2"
    )
    authority, pem = trustme.CA(), str(tmp_path / "pem")
    authority.cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    (link := tmp_path / "as-typed").symlink_to(tiny)
    env = {"SSL_CERTFILE": pem, "SSL_KEYFILE": pem}
    with Server("api_server", link, *line.split(), *CPU_FLOAT32, env=env) as server:
        server.wait_until(lambda: "ready at https" in server.log)
        warnings = [line.split()[1] for line in server.log.splitlines() if "Warning:" in line]
        assert warnings == ["--backend", "--model-format"]
        assert server.encoder_info().model.name == str(link)

        def ask(*options, **env):
            url = server.url.replace("http", "https")
            command = [sys.executable, "-m", "chiasm", "ask", url, "Hi", "--max-tokens=1", *options]
            return subprocess.run(command, capture_output=True, text=True, env=os.environ | env)

        trust = {"SSL_CERT_FILE": str(tmp_path / "ca")}
        assert "SSL_CERT_FILE" in ask("--api-key=k2").stderr
        assert "--api-key" in ask(**trust).stderr
        assert ask("--api-key=k2", **trust).stdout.strip()
        server.popen.terminate()
        assert server.popen.wait(60) == 0  # it would be 130 had the launcher never seen health


def test_an_unsupported_checkpoint(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["MambaForCausalLM"]}))
    assert "MambaForCausalLM, which Chiasm does not" in failure_of("chiasm", "serve", tmp_path)


def test_a_port_in_use(server, tiny):
    log = failure_of("chiasm", "serve", tiny, f"--port={server.port}")
    assert f"Cannot listen on 127.0.0.1:{server.port}" in log and "--port" in log


def test_a_cache_that_does_not_fit(tiny):
    log = failure_of("chiasm", "ask", tiny, "Hi", *CPU_FLOAT32, f"--kv-cache-tokens={10**13}")
    assert "The KV cache does not fit" in log and "Lower --kv-cache-tokens to" in log


def test_a_file_that_is_no_picture_is_refused_before_loading(tiny):
    log = failure_of("chiasm", "ask", tiny, "Hi", "--image", tiny / "config.json")
    assert "config.json" in log and "JPEG" in log and "loading" not in log


def test_the_gateway_and_the_front_door_work_without_torch():
    modules = "chiasm.cli.main, chiasm_gateway.service, chiasm_llm.service"
    code = f"import sys; sys.modules['torch'] = None; import {modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
