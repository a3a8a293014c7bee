"""`chiasm export`, read back by each format's own library."""

import csv
import json

import openpyxl
import pyarrow.parquet
import pytest
from openai.types.chat import ChatCompletion

from chiasm.batch.export import export
from chiasm.batch.output import Output
from chiasm.core.errors import FatalError
from chiasm.options.client import ExportFormat

FORMULA = '=HYPERLINK("http://localhost")'
FIRST = json.dumps({"id": "A1", "total": -1.5, "to": {"name": FORMULA}, "=tags": ["猫"]})
SECOND = '```json\n{"total": 2, "paid": true}\n```'
TITLES = ["id", "sku", "answer.id", "total", "to.name", "=tags", "paid", "text", "finish_reason"]
TITLES += ["prompt_tokens", "completion_tokens", "error_code", "error"]
CELLS = [
    ["2.png", "007", "A1", -1.5, FORMULA, '["猫"]', None, FIRST, "stop", 5, 1, None, None],
    ["10.png", "-3", None, 2, None, None, True, SECOND, "stop", 5, 1, None, None],
    ["bad.png", *[None] * 10, "invalid_image", "Corrupt."],
]


def answer(text, **more):
    return {
        "text": text,
        "finish_reason": "stop",
        "prompt_tokens": 5,
        "completion_tokens": 1,
    } | more


@pytest.fixture
def job(tmp_path):
    with Output(tmp_path / "out.jsonl", "model", {}) as output:
        output.write("bad.png", "1", {"error": {"code": "invalid_image", "message": "Corrupt."}})
        output.write("10.png", "2", answer(SECOND, kept={"sku": "-3"}))
        output.write("2.png", "3", answer(FIRST, kept={"sku": "007"}))
    with output.path.open("a") as file:
        file.write('{"id": "torn')
    return output.path


@pytest.mark.parametrize(("suffix", "delimiter"), [(".csv", ","), (".tsv", "\t")])
def test_delimited_text(job, suffix, delimiter):
    assert export(job, job.with_suffix(suffix), None) == 3
    with job.with_suffix(suffix).open(encoding="utf-8-sig", newline="") as file:
        found = list(csv.reader(file, delimiter=delimiter))
    written = {None: "", True: "true", FORMULA: "'" + FORMULA, "=tags": "'=tags"}
    assert found == [
        [str(cell) if type(cell) is int else written.get(cell, str(cell)) for cell in row]
        for row in (TITLES, *CELLS)
    ]


def test_a_workbook(job):
    export(job, job.with_suffix(".xlsx"), None)
    sheet = openpyxl.load_workbook(job.with_suffix(".xlsx")).active
    assert [list(row) for row in sheet.values] == [TITLES, *CELLS]
    assert "f" not in {cell.data_type for row in sheet for cell in row}


def test_parquet(job):
    export(job, job.with_suffix(".parquet"), None)
    table = pyarrow.parquet.read_table(job.with_suffix(".parquet"))
    assert table.to_pylist() == [dict(zip(TITLES, row, strict=True)) for row in CELLS]


def test_openais_batch_output(job):
    export(job, target := job.with_name("openai.jsonl"), ExportFormat.OPENAI)
    first, _, bad = map(json.loads, target.read_text().splitlines())
    reply = ChatCompletion.model_validate(first["response"]["body"])
    assert (first["custom_id"], first["response"]["status_code"]) == ("2.png", 200)
    assert (reply.choices[0].message.content, reply.usage.total_tokens) == (FIRST, 6)
    assert (bad["response"], bad["error"]["code"]) == (None, "invalid_image")


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
def test_odd_answers_are_written(tmp_path, suffix):
    with Output(tmp_path / "out.jsonl", "model", {}) as output:
        output.write(
            "caf\udce9", "1", answer('{"a": NaN, "b": 12345678901234567890, "c": "\\u0007"}')
        )
        output.write(2, "1", answer('{"a": 1, "b": true, "\\ud800": {}}'))
        output.write(3, "1", answer("[" * 9999))
    assert export(output.path, tmp_path / f"table{suffix}", None) == 3


def test_mistakes_leave_every_file_as_it_was(job):
    with Output(job, "model", {}) as output:
        output.write("long", "4", answer("a" * 40_000))
    (table := job.with_suffix(".xlsx")).write_text("earlier")
    before = {path: path.read_bytes() for path in job.parent.iterdir()}
    for source, target, kind, message in [
        (job, table, None, "32767 characters in a cell, which the row 'long' exceeds"),
        (job, job, ExportFormat.OPENAI, "other than the job's output"),
        (job, job.with_suffix(".pdf"), None, "or give --format"),
        (job.with_name("absent"), table, None, "No such file"),
        (table, job.with_suffix(".csv"), None, "has no rows"),
    ]:
        with pytest.raises(FatalError, match=message):
            export(source, target, kind)
    assert {path: path.read_bytes() for path in job.parent.iterdir()} == before
