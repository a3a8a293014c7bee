"""Gives each input one row."""

import asyncio
import json
import logging
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from chiasm.batch.inputs import Id, Input, open_inputs
from chiasm.batch.output import Output, digest
from chiasm.client.bulk import Bulk, in_flight_for
from chiasm.client.connect import connect
from chiasm.client.gateway import Gateway, Json, UnreachableError
from chiasm.client.messages import inline, user_message, with_system
from chiasm.client.pictures import is_url
from chiasm.core.errors import ChiasmError, Code, FatalError, invalid
from chiasm.options import GatewayOptions
from chiasm.options.client import BatchOptions
from chiasm.runtime.launcher import DeploymentSettings

log = logging.getLogger(__name__)

_SHOWN_ERRORS = 10


class BatchJob:
    def __init__(self, source: Path, options: BatchOptions) -> None:
        self._source = source
        self._options = options
        self._inputs = open_inputs(source, has_prompt=options.prompt is not None)
        self._settings = _settings_of(options)
        self._model = ""
        self._answers = self._errors = self._shown_errors = 0

    def run(self, settings: DeploymentSettings, api_key: str | None, path: Path) -> None:
        """Everything that can refuse the job does so before a model loads."""
        self._in_flight = self._options.concurrency or in_flight_for(settings.llm.max_batch_size)
        if is_url(settings.model):
            with connect(settings, api_key) as gateway:
                self._model = asyncio.run(_served_model(gateway, self._options.wait))
        else:
            folder = Path(settings.model).expanduser()
            self._model = str(folder.resolve()) if folder.is_dir() else settings.model
            settings = replace(settings, gateway=GatewayOptions(model_name=self._model))
        with Output(path, self._model, self._settings) as self._output:
            total = self._survey()
            if self._answers + self._errors < total:
                with connect(settings, api_key) as gateway:
                    try:
                        asyncio.run(self._answer(gateway, total))
                    except FatalError as error:
                        raise FatalError(f"{error} Run the same command again to go on.") from None
        hint = " --retry-errors asks again for those." if self._errors else ""
        summary = f"{path}: {self._answers} answered, {self._errors} failed.{hint}"
        print(summary, file=sys.stderr)

    def _survey(self) -> int:
        """Counts the inputs, and forgets the errors of those that have changed or gone."""
        total, usable, problem = 0, 0, None
        errors: set[Id] = set()
        for found in self._inputs:
            total, usable = total + 1, usable + (not found.problem)
            problem = problem or found.problem
            if not self._output.has(found.id, _digest_of(found)):
                continue
            if not self._output.stored[found.id].failed:
                self._answers += 1
            elif not self._options.retry_errors:
                errors.add(found.id)
        if left_out := self._inputs.left_out():
            log.warning("Ignoring %s.", left_out)
        if not usable:
            expected = "INPUT is a folder of pictures, or a file with a JSON object on each line."
            raise FatalError(f"{self._source} has nothing to ask about. {problem or expected}")
        self._output.drop_errors(keep=errors)
        self._errors = len(errors)
        return total

    async def _answer(self, gateway: Gateway, total: int) -> None:
        waiting = (_Request(self, i) for i in self._inputs if i.id not in self._output.stored)
        self._progress = tqdm(
            total=total,
            initial=self._answers + self._errors,
            unit=" inputs",
            smoothing=0.01,  # answers come in bursts
            miniters=1,
            mininterval=0.2 if sys.stderr.isatty() else 10,
        )
        with self._progress, logging_redirect_tqdm():
            async with gateway:
                await Bulk(gateway, self._in_flight, self._options.wait).run(waiting)

    def body(self, found: Input) -> Json:
        if found.problem:
            raise invalid(found.problem)
        body = self._settings | found.fields
        prompt, system = body.pop("prompt", ""), body.pop("system", None)
        asked = [user_message(prompt, body.pop("images", []))]
        messages = with_system(body.get("messages", asked), system)
        # With the name, a server that comes back with another model refuses the request.
        return body | {"model": self._model, "messages": inline(messages, self._inputs.folder)}

    def record(self, found: Input, result: Json) -> None:
        self._output.write(found.id, _digest_of(found), result)
        if error := result.get("error"):
            self._errors += 1
            self._shown_errors += 1
            if self._shown_errors <= _SHOWN_ERRORS:
                log.warning("%s: %s", found.id, error["message"])
            self._progress.set_postfix(failed=self._errors, refresh=False)
        else:
            self._answers += 1
        self._progress.update()


@dataclass(frozen=True)
class _Request:
    job: BatchJob
    found: Input

    def body(self) -> Json:
        return self.job.body(self.found)

    async def send(self, gateway: Gateway, body: bytes) -> None:
        reply = await gateway.complete(body)
        first, *others = reply["choices"]
        result = {
            "text": first["message"].get("content") or "",
            "finish_reason": first["finish_reason"],
            "prompt_tokens": reply["usage"]["prompt_tokens"],
            "completion_tokens": reply["usage"]["completion_tokens"],
        }
        if others or first.get("logprobs") or first["message"].get("tool_calls"):
            result["choices"] = reply["choices"]
        self.job.record(self.found, result)

    def fail(self, error: ChiasmError) -> None:
        self.job.record(self.found, {"error": {"code": error.code, "message": error.message}})


async def _served_model(gateway: Gateway, wait_s: float) -> str:
    """Waits for a gateway that is loading, but not for an address that may be mistyped."""
    deadline = time.monotonic() + wait_s
    async with gateway:
        while True:
            try:
                return await gateway.model_name()
            except UnreachableError:
                raise
            except ChiasmError as error:
                if error.code != Code.BACKEND_UNAVAILABLE or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(1)


def _settings_of(options: BatchOptions) -> Json:
    """Only what is set, so that a new option leaves the digests of old jobs as they are."""
    settings: Json = {
        "prompt": options.prompt,
        "system": options.system,
        "max_tokens": options.max_tokens,
        "temperature": float(options.temperature),
        "max_dynamic_patch": options.max_dynamic_patch,
    }
    if options.json_schema:
        try:
            schema = json.loads(options.json_schema.read_bytes())
        except (OSError, ValueError) as error:
            raise FatalError(f"Cannot read the schema {options.json_schema}: {error}.") from None
        wrapped = {"name": "answer", "schema": schema}
        settings["response_format"] = {"type": "json_schema", "json_schema": wrapped}
    return {name: value for name, value in settings.items() if value is not None}


def _digest_of(found: Input) -> str:
    return digest(found.problem or found.fields)
