"""Lists everything public, one item on a line, so that a release can be compared with later code.

To record a release: python -m tests.support.surface TINY_CHECKPOINT > surface.txt
"""

import dataclasses
import importlib
import inspect
import json
import pkgutil
import re
import sys
from enum import EnumType
from pathlib import Path
from typing import get_args, get_type_hints

import typer
import yaml

import chiasm
import chiasm.vl
import chiasm_gateway
from chiasm.options import lmdeploy
from tests.support import options_page
from tests.support.metrics import Scrape
from tests.support.pictures import picture, user
from tests.support.servers import CPU_FLOAT32, serving

ROOT = Path(chiasm.__file__).parents[1]


def command_line():
    commands = options_page.commands() | typer.main.get_command(options_page.cli.app).commands
    for name, command in commands.items():
        yield f"command {name}"
        for option in command.params:
            if option.param_type_name != "option":
                continue
            kind = get_type_hints(command.callback)[option.name]
            enums = [each for each in (kind, *get_args(kind)) if isinstance(each, EnumType)]
            choices = [f"{option.opts[0]}={choice}" for enum in enums for choice in enum]
            variables = [f"${option.envvar}"] if option.envvar else []
            for word in (*option.opts, *option.secondary_opts, *choices, *variables):
                yield f"option {name} {word}"
    own = {option.name for option in commands["serve"].params}
    yield from (f"option api_server {name}" for name in lmdeploy.NAMES | own)
    modules = pkgutil.walk_packages(chiasm_gateway.__path__, "chiasm_gateway.")
    (module,) = (found.name for found in modules if found.name.endswith(".named_templates"))
    yield from (f"template {name}" for name in importlib.import_module(module).NAMED_TEMPLATES)


def python_api():
    for module in (chiasm, chiasm.vl):
        for name in module.__all__:
            path, item = f"python {module.__name__}.{name}", getattr(module, name)
            yield path
            members = {"": item}
            if inspect.isclass(item):
                public = [n for n in dir(item) if not n.startswith("_") or n == "__call__"]
                members |= {f".{n}": getattr(item, n) for n in public}
            if dataclasses.is_dataclass(item):
                yield from (f"{path}.{field.name}" for field in dataclasses.fields(item))
            for suffix, member in members.items():
                yield path + suffix
                if callable(member):
                    for parameter in inspect.signature(member).parameters.values():
                        if parameter.kind != parameter.VAR_KEYWORD:
                            yield f"{path}{suffix}({parameter.name})"


def deployment():
    chart = ROOT / "helm/chiasm"
    yield from _keys(yaml.safe_load((chart / "values.yaml").read_text()), "value ")
    schema = json.loads((chart / "values.schema.json").read_text())
    yield from _fields(schema, schema, "value ")
    for word in re.findall(r"(?m)(?:^FROM .* AS|^ARG) (\w+)", (ROOT / "Dockerfile").read_text()):
        if word not in ("wheel", "base"):
            yield f"image {word}"
    for word in re.findall(r"\$\{(\w+)", (ROOT / "compose.yaml").read_text()):
        yield f"compose {word}"


def http_api(server):
    document = server.http.get("/openapi.json").json()
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield f"route {method.upper()} {path}"
            if body := operation.get("requestBody"):
                schema = body["content"]["application/json"]["schema"]
                yield from _fields(schema, document, f"request {path} ")
    yield from _fields(document["components"]["schemas"]["Error"], document, "error ")
    for path in ("/", "/docs", "/openapi.json"):
        if server.http.get(path).is_success:
            yield f"route GET {path}"

    common = {"max_tokens": 2, "ignore_eos": True, "return_token_ids": True}
    chat = {"messages": [user(picture(0), "Hi")], "logprobs": True, "top_logprobs": 1}
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    for path, body in [
        ("/v1/chat/completions", chat),
        ("/v1/completions", {"prompt": "Hi", "logprobs": 0}),
    ]:
        reply = server.http.post(path, json=common | body)
        yield from (f"header {path} {name}" for name in reply.headers if name != "date")
        # A text completion's alternatives are keyed by token, which is no field name.
        keys = _keys(reply.json(), f"reply {path} ")
        yield from (key for key in keys if "logprobs.top_logprobs." not in key)
        events = server.http.post(path, json=common | body | stream).text
        for event in re.findall(r"data: (\{.*)\n", events):
            keys = _keys(json.loads(event), f"chunk {path} ")
            yield from (key for key in keys if "logprobs.top_logprobs." not in key)
    for path in ("/v1/models", "/health", "/v1/models/absent"):
        yield from _keys(server.http.get(path).json(), f"reply {path} ")

    for sample in Scrape(server.http.get("/metrics").text).samples:
        yield f"metric {sample.name}"
        for label, value in sample.labels.items():
            closed = label in ("code", "kind", "stage", "process")
            yield f"metric {sample.name} {label}" + (f"={value}" if closed else "")


def _keys(value, prefix):
    """The dotted path of each key in a JSON value."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield prefix + key
            yield from _keys(inner, f"{prefix}{key}.")
    elif isinstance(value, list):
        for item in value:
            yield from _keys(item, prefix)


def _fields(schema, document, prefix):
    """The dotted path of each property in a JSON Schema, and each of its fixed choices."""
    if not isinstance(schema, dict):
        return
    parts = [*schema.get("anyOf", []), *schema.get("oneOf", []), *schema.get("allOf", [])]
    if reference := schema.get("$ref"):
        target = document
        for step in reference.split("/")[1:]:
            target = target[step]
        parts.append(target)
    for part in (*parts, schema.get("items")):
        yield from _fields(part, document, prefix)
    for choice in schema.get("enum", [schema["const"]] if "const" in schema else []):
        yield f"{prefix.rstrip('.')}={choice}"
    for name, inner in schema.get("properties", {}).items():
        yield prefix + name
        yield from _fields(inner, document, f"{prefix}{name}.")


def surface(server):
    return {*command_line(), *python_api(), *deployment(), *http_api(server)}


if __name__ == "__main__":
    output, sys.stdout = sys.stdout, sys.stderr  # the server's log is printed when it stops
    with serving(sys.argv[1], *CPU_FLOAT32) as running:
        print(*sorted(surface(running)), sep="\n", file=output)
