"""The `chiasm` command."""

import asyncio
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Annotated

import typer

from chiasm import __version__
from chiasm.observe.logs import set_up_logging
from chiasm.options import (
    CommonOptions,
    ComputeOptions,
    EncoderOptions,
    GatewayOptions,
    LauncherOptions,
    LlmOptions,
    Model,
    NodeOptions,
    lmdeploy,
)
from chiasm.options.client import ApiKey, BatchOptions, MaxTokens, ModelOrUrl, Temperature
from chiasm.options.command import command, showing_errors
from chiasm.runtime.launcher import Deployment, DeploymentSettings

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(__version__)
        raise typer.Exit


@app.callback()
def chiasm(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Serve vision-language models."""
    # Until a command says otherwise, SIGTERM cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@app.command()
@command
def serve(
    model: Model,
    common: CommonOptions,
    gateway: GatewayOptions,
    compute: ComputeOptions,
    llm: LlmOptions,
    launcher: LauncherOptions,
    encoder: EncoderOptions,
    nodes: NodeOptions,
) -> None:
    """Start the gateway, the LLM service and the encoders, and keep them running.

    `chiasm serve api_server MODEL` takes LMDeploy's options as well.
    """
    set_up_logging("serve", common)
    terminated = threading.Event()
    settings = DeploymentSettings(model, common, compute, encoder, llm, gateway, launcher, nodes)
    with Deployment(settings) as services:
        signal.signal(signal.SIGTERM, lambda *_: terminated.set())
        while not terminated.is_set():
            services.check()
            time.sleep(0.1)
        services.drain()


@app.command()
@command
def ask(
    model: ModelOrUrl,
    question: str,
    common: CommonOptions,
    compute: ComputeOptions,
    llm: LlmOptions,
    launcher: LauncherOptions,
    encoder: EncoderOptions,
    image: Annotated[
        list[Path] | None, typer.Option(help="A picture to ask about. May be repeated.")
    ] = None,
    max_tokens: MaxTokens = 512,
    temperature: Temperature = 0.0,
    api_key: ApiKey = None,
) -> None:
    """Start the services, stream the answer to one question, and stop."""
    from chiasm.cli.ask import print_answer, question_about  # `serve` needs no client
    from chiasm.client.connect import connect

    set_up_logging("ask", common)
    messages = question_about(question, image or [])
    body = {"messages": messages, "max_tokens": max_tokens, "temperature": temperature}
    settings = DeploymentSettings(model, common, compute, encoder, llm, GatewayOptions(), launcher)
    with connect(settings, api_key) as gateway:
        asyncio.run(print_answer(gateway, body))


@app.command()
@command
def batch(
    model: ModelOrUrl,
    source: Annotated[
        Path, typer.Argument(metavar="INPUT", help="A folder of pictures, or a JSONL file.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The JSONL file to write, or to go on with.")
    ],
    own: BatchOptions,
    common: CommonOptions,
    compute: ComputeOptions,
    llm: LlmOptions,
    launcher: LauncherOptions,
    encoder: EncoderOptions,
    api_key: ApiKey = None,
) -> None:
    """Answer a folder of pictures or a file of requests. Run it again to resume."""
    from chiasm.batch.job import BatchJob

    set_up_logging("batch", common)
    settings = DeploymentSettings(model, common, compute, encoder, llm, GatewayOptions(), launcher)
    BatchJob(source, own).run(settings, api_key, output)


@app.command("check_env", hidden=True)
@app.command()
@command
def doctor(
    compute: ComputeOptions,
    llm: LlmOptions,
    encoder: EncoderOptions,
    model: Annotated[str | None, typer.Argument(help="A model whose fit to check.")] = None,
) -> None:
    """Check this machine, and print what a bug report needs."""
    from chiasm.cli.doctor import examine

    if not examine(model, compute, llm, encoder):
        raise typer.Exit(1)


def _warn(message: str) -> None:
    typer.echo(f"Warning: {message}", err=True)


def main() -> None:
    arguments = sys.argv[1:]
    if arguments[:2] == ["serve", "api_server"]:
        with showing_errors():
            arguments = ["serve", *lmdeploy.serve_arguments(arguments[2:], _warn)]
    app(arguments, prog_name="chiasm")
