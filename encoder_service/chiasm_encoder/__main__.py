"""`chiasm-encoder`."""

from chiasm.options import CommonOptions, ComputeOptions, EncoderOptions, Listen, Model, Monitor
from chiasm.options.command import run_command
from chiasm.runtime.process import run_service, set_up_process


def encoder(
    model: Model,
    common: CommonOptions,
    compute: ComputeOptions,
    own: EncoderOptions,
    listen: Listen = "127.0.0.1:23336",
    monitor: Monitor = None,
) -> None:
    """Run one vision encoder."""
    set_up_process("chiasm-encoder", common)
    from chiasm_encoder.service import serve  # imports torch, which --help does not need

    run_service(serve(model, listen, monitor, common, compute, own))


def main() -> None:
    run_command(encoder, "chiasm-encoder")


if __name__ == "__main__":
    main()
