"""`chiasm ask`: one question, with its answer streamed to the terminal."""

import sys
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import TextIO

import typer

from chiasm.client.gateway import Gateway, Json, encode
from chiasm.client.messages import part_of
from chiasm.client.pictures import read_picture
from chiasm.core import images
from chiasm.core.errors import ChiasmError, FatalError
from chiasm.core.media import kind_of
from chiasm.options.client import Reading
from chiasm.runtime.status import Status

_FILES = {"image_url": "picture", "file": "document", "video_url": "video"}


def question_about(question: str, paths: Sequence[Path], reading: Reading) -> list[Json]:
    """Checks the pictures' headers, so that a wrong file is reported before a model loads."""
    files = [read_picture(path) for path in paths]
    for path, data in zip(paths, files, strict=True):
        try:
            if kind_of(data) == "picture":
                images.upright_size(data)
        except ChiasmError as error:
            raise FatalError(f"Cannot use {path}: {error}") from None
    parts = [part_of(data, path, reading) for path, data in zip(paths, files, strict=True)]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]


async def print_answer(gateway: Gateway, body: Json) -> None:
    """The answer goes to standard output and any reasoning to standard error, so pipes work."""
    reasoning, answer = _Printer(sys.stderr, dim=True), _Printer(sys.stdout)
    finish_reason = None
    try:
        async with gateway:
            async for chunk in _chunks(gateway, body):
                (choice,) = chunk["choices"]
                finish_reason = choice["finish_reason"]
                reasoning.write(choice["delta"].get("reasoning_content") or "")
                if text := choice["delta"].get("content"):
                    reasoning.end_line()
                    answer.write(text)
    except ChiasmError as error:
        raise FatalError(f"{error} ({error.code})") from None
    finally:
        reasoning.end_line()
        answer.end_line()
    if finish_reason == "length" and reasoning.started and not answer.started:
        raise FatalError(
            f"The model was still reasoning after {body['max_tokens']} tokens. Raise --max-tokens, "
            "or give --no-thinking or --thinking-token-budget."
        )


async def _chunks(gateway: Gateway, body: Json) -> AsyncIterator[Json]:
    """The answer's chunks. The terminal shows the wait for its first text."""
    kinds = [_FILES[part["type"]] for part in body["messages"][-1]["content"][:-1]]
    subject = "question" if not kinds else kinds[0] if len(kinds) == 1 else f"{len(kinds)} files"
    with Status(f"Reading the {subject}") as status:
        async for chunk in gateway.stream(encode(body | {"stream": True})):
            if any(value for key, value in chunk["choices"][0]["delta"].items() if key != "role"):
                status.close()
            yield chunk


class _Printer:
    """Prints streamed text as it comes, without its leading white space."""

    def __init__(self, file: TextIO, *, dim: bool = False) -> None:
        self.started = False
        self._file = file
        self._dim = dim and file.isatty()
        self._in_line = False

    def write(self, text: str) -> None:
        if shown := text if self.started else text.lstrip():
            self.started = self._in_line = True
            shown = typer.style(shown, dim=True) if self._dim else shown
            print(shown, end="", file=self._file, flush=True)

    def end_line(self) -> None:
        if self._in_line:
            self._in_line = False
            print(file=self._file, flush=True)
