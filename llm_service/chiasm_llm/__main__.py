"""`chiasm-llm`."""

from typing import Annotated

import typer

from chiasm.command import run_command
from chiasm.options import CommonOptions, ComputeOptions, Listen, LlmOptions, Model
from chiasm.process import become, run_service


def llm(
    model: Model,
    common: CommonOptions,
    compute: ComputeOptions,
    own: LlmOptions,
    listen: Listen = "127.0.0.1:23335",
    encoder: Annotated[
        str | None, typer.Option(help="The encoders: HOST:PORT or unix:PATH, comma-separated.")
    ] = None,
    wait_for_encoder: Annotated[
        bool, typer.Option(help="Size the KV cache once the encoders, on the same card, are ready.")
    ] = False,
) -> None:
    """Run one replica of the language model, with its ranks."""
    become("chiasm-llm", common.log_level)
    from chiasm_llm.front.service import Settings, serve  # --help need not wait for these

    run_service(serve(Settings(model, listen, encoder, wait_for_encoder, common, compute, own)))


def main() -> None:
    run_command(llm, "chiasm-llm")


if __name__ == "__main__":
    main()
