"""`chiasm-llm`."""

from typing import Annotated

import typer

from chiasm.options import (
    CommonOptions,
    ComputeOptions,
    EncoderOptions,
    Listen,
    LlmOptions,
    Model,
    Monitor,
    NodeOptions,
)
from chiasm.options.command import run_command
from chiasm.options.declaring import option
from chiasm.runtime.process import run_service, set_up_process


def llm(
    model: Model,
    common: CommonOptions,
    compute: ComputeOptions,
    options: LlmOptions,
    nodes: NodeOptions,
    encoder_options: EncoderOptions,
    listen: Listen = "127.0.0.1:23335",
    monitor: Monitor = None,
    encoder: Annotated[
        str | None, typer.Option(help="The encoders: HOST:PORT or unix:PATH, comma-separated.")
    ] = None,
    wait_for_encoder: Annotated[
        bool, typer.Option(help="Size the KV cache once the encoders, on the same GPU, are ready.")
    ] = False,
    encoders: Annotated[
        int,
        option("Encoder", "Encoder processes of its own to start, in place of --encoder.", min=0),
    ] = 0,
) -> None:
    """Run one replica of the language model with its ranks, or one node of it."""
    set_up_process("chiasm-llm", common)
    from chiasm_llm.service import Encoders, LlmSettings, serve  # --help need not wait for these

    sources = Encoders(encoder, wait_for_encoder, encoders, encoder_options)
    run_service(
        serve(LlmSettings(model, listen, monitor, sources, common, compute, options, nodes))
    )


def main() -> None:
    run_command(llm, "chiasm-llm")


if __name__ == "__main__":
    main()
