"""The options of `chiasm serve` that no single service takes."""

import json
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from chiasm.options.declaring import option


def json_object(text: str | None) -> str | None:
    try:
        if text is None or isinstance(json.loads(text), dict):
            return text
    except ValueError as error:
        raise typer.BadParameter(f"is not valid JSON: {error}") from None
    raise typer.BadParameter("must be a JSON object")


@dataclass(frozen=True)
class ServeOptions:
    """How many replicas the launcher starts, and what it changes in the checkpoint's configs."""

    data_parallel_size: Annotated[
        int, option("LLM", "LLM replicas behind the one gateway, each with --tp ranks.", min=1)
    ] = 1
    hf_overrides: Annotated[
        str | None,
        option("General", "JSON to merge into the model's config.json.", callback=json_object),
    ] = None
    override_generation_config: Annotated[
        str | None,
        option("General", "JSON to merge into its generation_config.json.", callback=json_object),
    ] = None

    def overrides(self) -> dict[str, dict[str, Any]]:
        """The changes to each of the checkpoint's files."""
        generation = json.loads(self.override_generation_config or "{}")
        if "temperature" in generation:  # which the checkpoint's do_sample could cancel
            generation.setdefault("do_sample", True)
        files = {
            "config.json": json.loads(self.hf_overrides or "{}"),
            "generation_config.json": generation,
        }
        return {name: changes for name, changes in files.items() if changes}
