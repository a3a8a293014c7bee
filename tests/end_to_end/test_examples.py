"""The clients in examples/, against a live server that wants a key."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.gateways import gateway_beside, grpc_address
from tests.support.pictures import user
from tests.support.programs import need, program

EXAMPLES = Path(__file__).parents[2] / "examples"
PICTURE, QUESTION = EXAMPLES / "house.png", "What is this?"
DEBIAN_GO = Path("/usr/share/gocode")


@pytest.fixture(scope="module")
def address(server, tiny):
    with gateway_beside(server, tiny, "--api-keys=sesame") as gateway:
        yield grpc_address(gateway)


@pytest.fixture(scope="module")
def expected(server):
    messages = [user(PICTURE.read_bytes(), QUESTION)]
    reply = server.chat(messages, max_tokens=64, extra_body={"ignore_eos": False})
    return reply.choices[0].message.content


def run(*command, cwd=None, **variables):
    env = os.environ | {"no_proxy": "*"} | variables
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, timeout=500)


def answer_of(*command):
    refused = run(*command, CHIASM_API_KEY="wrong")
    assert refused.returncode and b"API key is not one" in refused.stderr
    answered = run(*command, CHIASM_API_KEY="sesame")
    assert answered.returncode == 0, answered.stderr
    return answered.stdout.decode()


def test_go(address, expected, tmp_path):
    for name in ("go", "protoc-gen-go", "protoc-gen-go-grpc"):
        program(name)
    need((DEBIAN_GO / "src/google.golang.org/grpc").is_dir(), "Debian's golang-google-grpc-dev")
    pytest.importorskip("grpc_tools", reason="needs protoc, from the lint group's grpcio-tools")
    folder = shutil.copytree(EXAMPLES / "go", tmp_path / "src/example")
    go = {"GO111MODULE": "off", "GOPATH": f"{tmp_path}:{DEBIAN_GO}", "CGO_ENABLED": "0"}
    protoc = f"{sys.executable} -m grpc_tools.protoc"
    for command in ([EXAMPLES / "go/generate.sh"], ["go", "build", "-o", "ask"]):
        done = run(*command, cwd=folder, PROTOC=protoc, **go)
        assert done.returncode == 0, done.stderr.decode()
    assert answer_of(folder / "ask", address, PICTURE, QUESTION) == expected + "\n"


def test_node(address, expected):
    found = run(program("node"), "-e", "require('@grpc/proto-loader')", cwd=EXAMPLES / "node")
    need(found.returncode == 0, "the packages in examples/node/package.json")
    script = EXAMPLES / "node/ask.js"
    assert answer_of("node", script, address, PICTURE, QUESTION) == expected + "\n"


def test_grpcurl(address, expected):
    program("grpcurl")
    output = answer_of(EXAMPLES / "grpcurl.sh", address, PICTURE)
    responses = map(json.loads, re.split("\n(?={)", output))
    assert "".join(response.get("text", "") for response in responses) == expected
