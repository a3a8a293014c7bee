"""What the commands that send requests take."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from chiasm.core.limits import MAX_TILES
from chiasm.options.declaring import option, positive

WAIT_S = 600.0

ModelOrUrl = Annotated[
    str, typer.Argument(help="A model id, a checkpoint folder, or a running gateway's URL.")
]
ApiKey = Annotated[
    str | None, option("Client", "The key for a gateway given by URL.", envvar="CHIASM_API_KEY")
]
MaxTokens = Annotated[int, option("Client", "The longest answer.", min=1)]
Temperature = Annotated[float, option("Client", "0 is greedy.", min=0, max=2)]


@dataclass(frozen=True)
class BatchOptions:
    prompt: Annotated[str | None, option("Batch", "What to ask, unless a line has its own.")] = None
    system: Annotated[str | None, option("Batch", "A system message. Default: the model's.")] = None
    max_tokens: MaxTokens = 512
    temperature: Temperature = 0.0
    max_dynamic_patch: Annotated[
        int | None,
        option("Batch", "The most tiles per picture. Default: the model's.", min=1, max=MAX_TILES),
    ] = None
    json_schema: Annotated[
        Path | None, option("Batch", "A file with the JSON Schema that answers must follow.")
    ] = None
    retry_errors: Annotated[
        bool, option("Batch", "Ask again for the inputs whose row is an error.")
    ] = False
    concurrency: Annotated[
        int | None,
        option("Batch", "Requests in flight. Default: 1.5 times --max-batch-size.", min=1),
    ] = None
    wait: Annotated[
        float, option("Batch", "Seconds to wait for a server that is down.", callback=positive)
    ] = WAIT_S
