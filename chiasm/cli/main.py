"""The `chiasm` command."""

import asyncio
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from chiasm import __version__
from chiasm.cli.serve_line import ServeLine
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
from chiasm.options.client import (
    ApiKey,
    BatchOptions,
    ExportFormat,
    ModelOrUrl,
    Reading,
    RequestOptions,
)
from chiasm.options.command import SectionedHelp, command, new_app, showing_errors
from chiasm.options.common import LoraModules
from chiasm.options.declaring import option
from chiasm.options.serve import ServeOptions
from chiasm.runtime.launcher import Deployment, DeploymentSettings
from chiasm.runtime.status import hide_downloads_in_a_pipe

app = new_app(no_args_is_help=True)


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
    hide_downloads_in_a_pipe()


@app.command(cls=SectionedHelp)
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
    own: ServeOptions,
    # `ServeLine` has already put the file's options on the command line.
    config: Annotated[
        Path | None, option("General", "A YAML file of options. The command line outranks it.")
    ] = None,
) -> None:
    """Start the gateway, the LLM service and the encoders, and keep them running.

    It also takes the options of `vllm serve`, and as `chiasm serve api_server`, LMDeploy's.
    """
    set_up_logging("serve", common)
    terminated = threading.Event()
    settings = DeploymentSettings(
        model, common, compute, encoder, llm, gateway, launcher, nodes, own
    )
    with Deployment(settings) as services:
        signal.signal(signal.SIGTERM, lambda *_: terminated.set())
        while not terminated.is_set():
            services.check()
            time.sleep(0.1)
        services.drain()


@app.command(cls=SectionedHelp)
@command
def ask(
    model: ModelOrUrl,
    question: str,
    request: RequestOptions,
    reading: Reading,
    common: CommonOptions,
    compute: ComputeOptions,
    llm: LlmOptions,
    launcher: LauncherOptions,
    encoder: EncoderOptions,
    image: Annotated[
        list[Path] | None,
        typer.Option("--image", "--file", help="A picture, PDF or video. May be repeated."),
    ] = None,
    api_key: ApiKey = None,
) -> None:
    """Start the services, stream the answer to one question, and stop."""
    from chiasm.cli.ask import print_answer, question_about  # `serve` needs no client
    from chiasm.client.connect import connect

    set_up_logging("ask", common)
    body = {"messages": question_about(question, image or [], reading)} | request.fields()
    settings = DeploymentSettings(model, common, compute, encoder, llm, GatewayOptions(), launcher)
    with connect(settings, api_key) as gateway:
        asyncio.run(print_answer(gateway, body))


@app.command(cls=SectionedHelp)
@command
def batch(
    model: ModelOrUrl,
    source: Annotated[
        Path, typer.Argument(metavar="INPUT", help="A folder, a table or a JSONL file.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The JSONL file to write, or to go on with.")
    ],
    own: BatchOptions,
    request: RequestOptions,
    reading: Reading,
    common: CommonOptions,
    compute: ComputeOptions,
    llm: LlmOptions,
    launcher: LauncherOptions,
    encoder: EncoderOptions,
    api_key: ApiKey = None,
) -> None:
    """Answer a folder of pictures, PDFs and videos, a table or a JSONL file. Rerun to resume."""
    from chiasm.batch.job import BatchJob

    set_up_logging("batch", common)
    settings = DeploymentSettings(model, common, compute, encoder, llm, GatewayOptions(), launcher)
    BatchJob(source, own, request, reading).run(settings, api_key, output)


@app.command(cls=SectionedHelp)
@command
def export(
    source: Annotated[Path, typer.Argument(metavar="OUTPUT", help="What `chiasm batch` wrote.")],
    target: Annotated[Path, typer.Argument(metavar="TABLE", help="The file to write.")],
    kind: Annotated[
        ExportFormat | None,
        typer.Option(
            "--format", help="openai is OpenAI's batch output. Default: from the name of TABLE."
        ),
    ] = None,
) -> None:
    """Write a batch job's answers as a table, with a JSON answer's fields as columns."""
    from chiasm.batch import export

    typer.echo(f"{target}: {export.export(source, target, kind)} rows.", err=True)


@app.command("check_env", hidden=True, cls=SectionedHelp)
@app.command(cls=SectionedHelp)
@command
def doctor(
    compute: ComputeOptions,
    llm: LlmOptions,
    encoder: EncoderOptions,
    model: Annotated[str | None, typer.Argument(help="A model whose fit to check.")] = None,
    lora_modules: LoraModules = None,
) -> None:
    """Check this machine, and print what a bug report needs."""
    from chiasm.cli.doctor import examine

    if not examine(model, compute, llm, encoder, lora_modules):
        raise typer.Exit(1)


def _warn(message: str) -> None:
    typer.echo(f"Warning: {message}", err=True)


def main() -> None:
    commands: Any = typer.main.get_command(app)
    words = sys.argv[1:]
    if words[:1] == ["serve"]:
        with showing_errors(status=2):  # as for any other mistake on a command line
            given = words[1:]
            if given[:1] == ["api_server"]:
                given = lmdeploy.serve_arguments(given[1:], _warn)
            words = ["serve", *ServeLine(commands.commands["serve"], _warn).arguments(given)]
    commands(words, prog_name="chiasm")
