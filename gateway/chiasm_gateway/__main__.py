"""`chiasm-gateway`."""

import os
from typing import Annotated

import typer

from chiasm.options import CommonOptions, GatewayOptions, Model, Monitor
from chiasm.options.command import run_command
from chiasm.runtime.process import run_service, set_up_process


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
    # With a heap for each thread, each would keep its largest request's memory after freeing it.
    set_up_process("chiasm-gateway", common, one_heap=True)
    # Requests are tokenized in threads already; a pool inside each call would only spin.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    from chiasm_gateway.service import serve  # --help need not wait for these

    run_service(serve(model, llm, monitor, common, own))


def main() -> None:
    run_command(gateway, "chiasm-gateway")


if __name__ == "__main__":
    main()
