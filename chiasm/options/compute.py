"""What the services that run a model take."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

from chiasm.options.declaring import option, positive


class DType(StrEnum):
    AUTO = "auto"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"


@dataclass(frozen=True)
class ComputeOptions:
    """The options that the LLM service and the encoder share."""

    device: Annotated[
        str,
        option("Compute", "auto, cpu, cuda, cuda:N (the first rank's), or one cuda:N per rank."),
    ] = "auto"
    dtype: Annotated[
        DType, option("Compute", "auto is bfloat16 where the hardware computes in it.")
    ] = DType.AUTO
    eager_mode: Annotated[
        bool, option("Compute", "Run without CUDA graphs and without overlapping steps.")
    ] = False
    stall_timeout: Annotated[
        float,
        option("Compute", "Seconds without progress that count as a hang.", callback=positive),
    ] = 30.0
    require_kernels: Annotated[
        bool, option("Compute", "Exit if a GPU kernel fails its check, instead of serving slowly.")
    ] = False
    canary_interval: Annotated[
        float,
        option(
            "Compute", "Seconds between checks that results have not drifted.", callback=positive
        ),
    ] = 60.0
    batch_invariant: Annotated[
        bool,
        option("Compute", "Give a request the same answer bit for bit, whatever else runs."),
    ] = False
