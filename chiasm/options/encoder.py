"""The options of an encoder, and of the command that starts encoders."""

from dataclasses import dataclass
from typing import Annotated

from chiasm.options.compute import DType
from chiasm.options.declaring import option
from chiasm.options.llm import Quantization


@dataclass(frozen=True)
class EncoderOptions:
    encoder_device: Annotated[
        str | None,
        option("Encoder", "cpu, or cuda:N for each. Default: GPUs no rank uses, else rank 0's."),
    ] = None
    encoder_dtype: Annotated[DType | None, option("Encoder", "Default: as --dtype.")] = None
    encoder_quantization: Annotated[
        Quantization | None, option("Encoder", "Round the tower's linear layers while loading.")
    ] = None
    feature_cache_mib: Annotated[
        int, option("Encoder", "Host memory for each encoder's feature cache.", min=0)
    ] = 512


@dataclass(frozen=True)
class LauncherOptions:
    encoders: Annotated[int, option("Encoder", "Encoder processes to start.", min=1)] = 1
