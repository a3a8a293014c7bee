"""Runs a batch job: gives each input one row in the output."""

import asyncio
import json
import logging
import sys
import time
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from chiasm.batch.inputs import Columns, Id, Input
from chiasm.batch.output import Output, Stored, digest
from chiasm.batch.pages import Pages
from chiasm.batch.sources import open_inputs
from chiasm.batch.table_writers import WRITERS
from chiasm.client.bulk import Bulk, in_flight_for
from chiasm.client.connect import connect
from chiasm.client.gateway import Gateway, Json, UnreachableError
from chiasm.client.messages import inline, user_message, with_system
from chiasm.client.pictures import is_url
from chiasm.core.errors import ChiasmError, Code, FatalError, invalid
from chiasm.core.media import Workers
from chiasm.options import GatewayOptions
from chiasm.options.client import BatchOptions, Reading, RequestOptions
from chiasm.runtime.launcher import DeploymentSettings
from chiasm.runtime.status import Status

log = logging.getLogger(__name__)

_SHOWN_ERRORS = 10


class BatchJob:
    """One run of `chiasm batch`, which goes on from whatever its output file already holds."""

    def __init__(
        self, source: Path, options: BatchOptions, request: RequestOptions, reading: Reading
    ) -> None:
        self._source = source
        self._options = options
        keep = tuple(dict.fromkeys(options.keep or ()))
        self._columns = Columns(options.prompt, options.image_column, options.id_column, keep)
        self._inputs = open_inputs(source, self._columns)
        self._reading = reading
        self._workers = Workers()
        self._pages = Pages(self._inputs, self._workers, reading)
        if options.per_page:
            self._inputs = self._pages
        self._settings = _settings_of(options, request)
        # Sent with each request, but no part of the job's identity.
        self._routing: Json = {}
        self._counts: Counter[str] = Counter()
        self._shown_errors = 0

    def run(self, settings: DeploymentSettings, api_key: str | None, path: Path) -> None:
        """Everything that can refuse the job does so before a model loads."""
        if path.suffix.lower()[1:] in WRITERS:
            log.warning(
                "%s will hold JSON lines, whatever its name. For a table, write to out.jsonl and "
                "then run: chiasm export out.jsonl %s",
                *(path, path),
            )
        self._in_flight = self._options.concurrency or in_flight_for(settings.batch_size)
        if is_url(settings.model):
            with connect(settings, api_key) as gateway:
                model = asyncio.run(_served_model(gateway, self._options.wait))
            self._routing["priority"] = self._options.priority
        else:
            folder = Path(settings.model).expanduser()
            model = str(folder.resolve()) if folder.is_dir() else settings.model
            settings = replace(settings, gateway=GatewayOptions(model_name=model))
        # With the name, a server that comes back with another model refuses the request.
        self._routing["model"] = model
        with self._workers, Output(path, model, self._identity()) as self._output:
            with Status("Listing the inputs"):
                total = self._survey()
            if self._done() < total:
                with connect(settings, api_key) as gateway:
                    try:
                        asyncio.run(self._answer(gateway, total))
                    except FatalError as error:
                        raise FatalError(f"{error} Run the same command again to go on.") from None
        print(f"{path}: {self._summary()}", file=sys.stderr)

    def _identity(self) -> Json:
        """What shapes the rows. As in `_settings_of`, only what is set."""
        others = {"keep": sorted(self._columns.keep), "per_page": self._options.per_page}
        reading = self._reading.of_document() | self._reading.of_video()
        return self._settings | reading | {name: value for name, value in others.items() if value}

    def _done(self) -> int:
        return self._counts["answered"] + self._counts["failed"]

    def _count(self, row: Stored) -> None:
        self._counts.update(answered=not row.failed, failed=row.failed, warned=row.warned)
        self._counts[row.finish_reason] += 1

    def _summary(self) -> str:
        notes = {
            "failed": "--retry-errors asks again for those.",
            "length": "{:d} answer(s) were cut short by --max-tokens or the context's length.",
            "repetition": "{:d} answer(s) were cut short because they repeated themselves.",
            "warned": '{:d} row(s) have a "warning".',
        }
        counts = self._counts
        sentences = [note.format(counts[name]) for name, note in notes.items() if counts[name]]
        return " ".join(
            [f"{counts['answered']:d} answered, {counts['failed']:d} failed.", *sentences]
        )

    def _survey(self) -> int:
        """Counts the inputs, and forgets the errors of those that have changed or gone."""
        total, usable, problem = 0, 0, None
        errors: set[Id] = set()
        outdated: list[Id] = []
        for found in self._inputs:
            total, usable = total + 1, usable + (not found.problem)
            problem = problem or found.problem
            if self._answered_by_first_release(found):
                outdated.append(found.id)
            elif not self._output.has(found.id, _digest_of(found)):
                continue
            if (row := self._output.stored[found.id]).failed:
                if self._options.retry_errors:
                    continue
                errors.add(found.id)
            self._count(row)
        for warning in self._inputs.warnings():
            log.warning("%s", warning)
        if outdated:
            log.warning(
                "%d row(s), such as %r, were answered without their image_url, image_path or the "
                "{keys} of --prompt, as release 0.1.0 did. Delete those rows to ask again.",
                *(len(outdated), outdated[0]),
            )
        if not usable:
            expected = "INPUT is a folder of pictures, PDFs or videos, a table, or a JSONL file."
            raise FatalError(f"{self._source} has nothing to ask about. {problem or expected}")
        self._output.drop_errors(keep=errors)
        return total

    def _answered_by_first_release(self, found: Input) -> bool:
        row = self._output.stored.get(found.id)
        if row is None or row.failed or found.earlier_fields is None:
            return False
        return row.input_digest == digest(found.earlier_fields)

    async def _answer(self, gateway: Gateway, total: int) -> None:
        waiting = (_JobRequest(self, i) for i in self._inputs if i.id not in self._output.stored)
        self._progress = tqdm(
            total=total,
            initial=self._done(),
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
        body = self._routing | self._settings | found.fields
        prompt, system = body.pop("prompt", ""), body.pop("system", None)
        asked = [user_message(prompt, body.pop("images", []))]
        messages = body.get("messages", asked)
        if found.page:
            messages[0]["content"][0] = self._pages.part(found)
        else:
            messages = inline(messages, self._inputs.folder, self._reading)
        return body | {"messages": with_system(messages, system)}

    def record(self, found: Input, result: Json) -> None:
        if found.warning and "error" not in result:
            result["warning"] = found.warning
        if found.kept:
            result["kept"] = found.kept
        self._count(self._output.write(found.id, _digest_of(found), result))
        if error := result.get("error"):
            self._shown_errors += 1
            if self._shown_errors <= _SHOWN_ERRORS:
                log.warning("%s: %s", found.id, error["message"])
            self._progress.set_postfix(failed=self._counts["failed"], refresh=False)
        self._progress.update()


@dataclass(frozen=True)
class _JobRequest:
    """The `BulkRequest` for one input."""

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
        if reasoning := first["message"].get("reasoning_content"):
            result["reasoning"] = reasoning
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


def _settings_of(options: BatchOptions, request: RequestOptions) -> Json:
    """Only what is set, so that a new option leaves the digests of old jobs as they are."""
    settings: Json = {"prompt": options.prompt, "system": options.system} | request.fields()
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
