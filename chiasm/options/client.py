"""The options of the commands that send requests: `ask`, `batch` and `export`."""

import os
import re
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from chiasm.core.limits import MAX_TILES
from chiasm.core.media.limits import DEFAULT_DPI, MAX_DPI, MAX_FPS, MAX_FRAMES
from chiasm.options.declaring import option, positive

WAIT_S = 600.0
# At least 256 tokens in a loop, which is more than a page's dot leaders or a table's empty rows.
_LOOP = {"min_pattern_size": 32, "max_pattern_size": 512, "min_count": 8}


def _with_scheme(model: str) -> str:
    """A hub id has no colon, so HOST:PORT is a gateway."""
    is_address = re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\]):\d+(/.*)?", model)
    return f"http://{model}" if is_address and not os.path.exists(model) else model


ModelOrUrl = Annotated[
    str,
    typer.Argument(
        help="A model id, a checkpoint folder, or a running gateway's URL or HOST:PORT.",
        callback=_with_scheme,
    ),
]
ApiKey = Annotated[
    str | None, option("Client", "The key for a gateway given by URL.", envvar="CHIASM_API_KEY")
]


class ExportFormat(StrEnum):
    CSV = "csv"
    TSV = "tsv"
    XLSX = "xlsx"
    PARQUET = "parquet"
    OPENAI = "openai"


@dataclass(frozen=True)
class Reading:
    """How documents and videos are read. A message part's own settings outrank these."""

    pages: Annotated[
        str | None, option("Client", "The pages of each document, as in 1-3,7. Default: all.")
    ] = None
    dpi: Annotated[
        int | None,
        option("Client", f"A PDF's resolution. Default: {DEFAULT_DPI}.", min=1, max=MAX_DPI),
    ] = None
    fps: Annotated[
        float | None,
        option("Client", "Frames per second of video. Default: the model's.", min=0, max=MAX_FPS),
    ] = None
    max_frames: Annotated[
        int | None,
        option(
            "Client", "The most frames of a video. Default: the model's.", min=1, max=MAX_FRAMES
        ),
    ] = None

    def of_document(self) -> dict[str, Any]:
        return _set_in({"pages": self.pages, "dpi": self.dpi})

    def of_video(self) -> dict[str, Any]:
        return _set_in({"fps": self.fps, "max_frames": self.max_frames})


@dataclass(frozen=True)
class RequestOptions:
    """The request fields that `ask` and `batch` can set."""

    max_tokens: Annotated[
        int, option("Client", "The longest answer, including any reasoning.", min=1)
    ] = 512
    temperature: Annotated[float, option("Client", "0 is greedy.", min=0, max=2)] = 0.0
    thinking: Annotated[
        bool | None,
        option("Client", "Whether the model reasons before it answers. Default: the model's."),
    ] = None
    thinking_token_budget: Annotated[
        int | None, option("Client", "The most tokens of reasoning.", min=0)
    ] = None
    max_dynamic_patch: Annotated[
        int | None,
        option("Client", "The most tiles per picture. Default: the model's.", min=1, max=MAX_TILES),
    ] = None
    min_pixels: Annotated[
        int | None, option("Client", "Qwen models enlarge pictures with fewer pixels.", min=1)
    ] = None
    max_pixels: Annotated[
        int | None, option("Client", "Qwen models shrink pictures with more pixels.", min=1)
    ] = None
    repetition_detection: Annotated[
        bool, option("Client", "End an answer that repeats a passage eight times in a row.")
    ] = False
    adapter: Annotated[
        str | None, option("Client", "The name of the LoRA adapter that answers.")
    ] = None

    def fields(self) -> dict[str, Any]:
        """Only what is set, so that a new option leaves the digests of old jobs as they are."""
        pixels = _set_in({"min_pixels": self.min_pixels, "max_pixels": self.max_pixels})
        return _set_in(
            {
                "max_tokens": self.max_tokens,
                "temperature": float(self.temperature),
                "chat_template_kwargs": _set_in({"enable_thinking": self.thinking}) or None,
                "thinking_token_budget": self.thinking_token_budget,
                "max_dynamic_patch": self.max_dynamic_patch,
                "mm_processor_kwargs": pixels or None,
                "repetition_detection": _LOOP if self.repetition_detection else None,
                "model": self.adapter,
            }
        )


@dataclass(frozen=True)
class BatchOptions:
    """What a batch job reads and asks, and how it treats the server."""

    prompt: Annotated[
        str | None,
        option("Batch", "What to ask, unless an input has its own. {NAME} is a column's value."),
    ] = None
    system: Annotated[str | None, option("Batch", "A system message. Default: the model's.")] = None
    json_schema: Annotated[
        Path | None, option("Batch", "A file with the JSON Schema that answers must follow.")
    ] = None
    per_page: Annotated[
        bool, option("Batch", "Ask about each page of a PDF or TIFF by itself.")
    ] = False
    image_column: Annotated[
        str | None, option("Batch", "The column or key with the pictures. Default: image.")
    ] = None
    id_column: Annotated[
        str | None, option("Batch", "The column or key with the ids. Default: id.")
    ] = None
    keep: Annotated[
        list[str] | None,
        option("Batch", "A column or key to carry into the output. May be repeated."),
    ] = None
    retry_errors: Annotated[
        bool, option("Batch", "Ask again for the inputs whose row is an error.")
    ] = False
    concurrency: Annotated[
        int | None,
        option("Batch", "Requests in flight. Default: 1.5 times --max-batch-size.", min=1),
    ] = None
    priority: Annotated[
        int, option("Batch", "For a gateway given by URL. Lower goes first; other clients have 0.")
    ] = 10
    wait: Annotated[
        float, option("Batch", "Seconds to wait for a server that is down.", callback=positive)
    ] = WAIT_S


def _set_in(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
