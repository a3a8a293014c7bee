"""What can be checked of the images without an engine. `.ci/check-install` runs their installs."""

import contextlib
import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import openai
from packaging.requirements import Requirement

from tests.support.containers import Container, Network
from tests.support.pictures import picture, user
from tests.support.programs import program
from tests.support.servers import Chatting, eventually

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_the_build_context_has_every_package():
    let_in = {line[1:] for line in (ROOT / ".dockerignore").read_text().split() if line[0] == "!"}
    packages = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    needed = {package.partition("/")[0] for package in packages}
    assert needed | {"docker", "pyproject.toml", PROJECT["project"]["readme"]} <= let_in


def test_the_compose_files_commands_become_healthy_and_answer(tiny, reference, tmp_path):
    command = [program("docker-compose"), "config", "--format=json"]
    env = os.environ | {"MODEL": str(tiny)}
    services = json.loads(subprocess.check_output(command, cwd=ROOT, env=env))["services"]
    network, containers = Network(tmp_path), {}
    for name, service in services.items():
        assert f" AS {service['build']['target']}\n" in (ROOT / "Dockerfile").read_text()
        on_cpu = [] if name == "gateway" else ["--device=cpu", "--dtype=float32"]
        containers[name] = Container(service["command"] + on_cpu, {}, {}, network)
    network.publish({name: [container.ip] for name, container in containers.items()})
    with contextlib.ExitStack() as stack:
        for container in containers.values():
            stack.callback(container.close)
            container.start()
        gateway, port = containers["gateway"], services["gateway"]["ports"][0]["target"]
        eventually(lambda: (reply := gateway.get(port, "/health")) and reply.is_success, 200)
        for name, container in containers.items():
            _, _, *check = services[name]["healthcheck"]["test"]
            check = [word.replace("127.0.0.1", container.ip) for word in check]
            subprocess.run([sys.executable, *check], check=True)
        served = Chatting()
        served.client = openai.OpenAI(base_url=f"http://{gateway.ip}:{port}/v1", api_key="none")
        reference.check([user(picture(0))], served.chat([user(picture(0))]))


def test_the_images_pin_every_dependency_within_its_range():
    lines = (ROOT / "docker/constraints.txt").read_text().splitlines()
    pinned = dict(line.split("==") for line in lines if line and not line.startswith("#"))
    for needed in map(Requirement, PROJECT["project"]["dependencies"]):
        assert pinned[needed.name] in needed.specifier, needed
