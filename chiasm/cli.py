"""The `chiasm` command."""

import contextlib
import signal
import threading
import time
from pathlib import Path
from typing import Annotated

import typer

from chiasm import __version__
from chiasm.ask import stream_answer, user_message
from chiasm.command import command
from chiasm.launcher import Deployment, Settings
from chiasm.options import (
    CommonOptions,
    ComputeOptions,
    EncoderOptions,
    GatewayOptions,
    LauncherOptions,
    LlmOptions,
    Model,
)
from chiasm.ports import free_port
from chiasm.process import set_up_logging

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
) -> None:
    """Start the gateway, the LLM service and the encoders, and keep them running."""
    set_up_logging("serve", common.log_level)
    terminated = threading.Event()
    with Deployment(Settings(model, common, compute, encoder, llm, gateway, launcher)) as services:
        signal.signal(signal.SIGTERM, lambda *_: terminated.set())
        while not terminated.is_set():
            services.check()
            time.sleep(0.1)
        services.drain()


@app.command()
@command
def ask(
    model: Annotated[
        str, typer.Argument(help="A model id, a checkpoint folder, or a running gateway's URL.")
    ],
    question: str,
    common: CommonOptions,
    compute: ComputeOptions,
    llm: LlmOptions,
    launcher: LauncherOptions,
    encoder: EncoderOptions,
    image: Annotated[
        list[Path] | None, typer.Option(help="A picture to ask about. May be repeated.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(help="The longest answer.", min=1)] = 512,
    temperature: Annotated[float, typer.Option(help="0 is greedy.", min=0, max=2)] = 0,
) -> None:
    """Start the services, stream the answer to one question, and stop."""
    set_up_logging("ask", common.log_level)
    message = user_message(question, image or [])
    body = {"messages": [message], "max_tokens": max_tokens, "temperature": temperature}
    with contextlib.ExitStack() as stack:
        url = model
        if not model.startswith(("http://", "https://")):
            gateway = GatewayOptions(port=free_port())
            settings = Settings(model, common, compute, encoder, llm, gateway, launcher)
            url = stack.enter_context(Deployment(settings)).url
        started = False
        try:
            for text in stream_answer(url, body, common.request_timeout):
                shown = text if started else text.lstrip()
                started = started or bool(shown)
                print(shown, end="", flush=True)
        finally:
            if started:
                print()


def main() -> None:
    app(prog_name="chiasm")
