"""`chiasm-gateway`."""

import os
from typing import Annotated

import typer

from chiasm.command import run_command
from chiasm.options import CommonOptions, GatewayOptions, Model, Monitor
from chiasm.process import become, run_service


def gateway(
    model: Model,
    common: CommonOptions,
    own: GatewayOptions,
    llm: Annotated[
        str, typer.Option(help="The LLM services: HOST:PORT or unix:PATH, comma-separated.")
    ] = "127.0.0.1:23335",
    monitor: Monitor = None,
) -> None:
    """Run one gateway. It reads the model's config and tokenizer, and no weights."""
    become("chiasm-gateway", common)
    # Requests are tokenized in threads already; a pool inside each call would only spin.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    from chiasm_gateway.service import serve  # --help need not wait for these

    run_service(serve(model, llm, monitor, common, own))


def main() -> None:
    run_command(gateway, "chiasm-gateway")


if __name__ == "__main__":
    main()
