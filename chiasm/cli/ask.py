"""`chiasm ask`."""

from collections.abc import Sequence
from pathlib import Path

from chiasm.client.gateway import Gateway, Json, encode
from chiasm.client.messages import inline, user_message
from chiasm.client.pictures import read_picture
from chiasm.core import images
from chiasm.core.errors import ChiasmError, FatalError


def question_about(question: str, paths: Sequence[Path]) -> list[Json]:
    """Checks the files' headers, so that a wrong one is reported before a model loads."""
    files = [read_picture(path) for path in paths]
    for path, data in zip(paths, files, strict=True):
        try:
            images.upright_size(data)
        except ChiasmError as error:
            raise FatalError(f"Cannot use {path}: {error}") from None
    return inline([user_message(question, files)])


async def print_answer(gateway: Gateway, body: Json) -> None:
    started = False
    try:
        async with gateway:
            async for chunk in gateway.stream(encode(body | {"stream": True})):
                text = chunk["choices"][0]["delta"].get("content") or ""
                shown = text if started else text.lstrip()
                started = started or bool(shown)
                print(shown, end="", flush=True)
    except ChiasmError as error:
        raise FatalError(f"{error} ({error.code})") from None
    finally:
        if started:
            print()
