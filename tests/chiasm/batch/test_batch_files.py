"""What `chiasm batch` reads: its input, and its own earlier output."""

import json

import pytest

from chiasm.batch.inputs import Columns, Input
from chiasm.batch.output import Output
from chiasm.batch.sources import open_inputs
from chiasm.core.errors import FatalError

LINES = ['{"image": "猫.png"}', '{"id": "b", "prompt": "one\u2028two"}', '{"prompt": "c"}']
TWO_TAGS = b'{"role": "user", "content": "<image><image>"}'


def read(tmp_path, data, prompt="?", **columns):
    (tmp_path / "in.jsonl").write_bytes(data)
    return list(open_inputs(tmp_path / "in.jsonl", Columns(prompt, **columns)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("gap", ["\n", "\r\n", "\r", "\n\n \t\n", "\n\ufeff"])
def test_the_way_a_file_was_saved_changes_nothing(tmp_path, encoding, gap):
    assert read(tmp_path, gap.join(LINES).encode(encoding)) == [
        Input(1, {"images": ["猫.png"]}),
        Input("b", {"images": [], "prompt": "one\u2028two"}),
        Input(3, {"images": [], "prompt": "c"}),
    ]


@pytest.mark.parametrize(
    ("line", "name", "problem"),
    [
        (b'{"prompt": "cut', "line 3", "not valid JSON"),
        (b'[{"prompt": "?"}]', "line 3", "one object on each line"),
        (b'{"prompt": "?", "temperature": Infinity}', "line 3", "not a finite number"),
        (b'{"a": ' * 100_000, "line 3", "nested too deeply"),
        (b'{"prompt": "caf\xe9"}', "line 3", "not UTF-8"),
        (b'{"id": "a", "prompt": "?"}', "line 3", "line 1 has the id 'a'"),
        (b'{"id": [], "prompt": "?"}', "line 3", "a string or an integer"),
        (b'{"id": "x", "file": "a.png"}', "x", "none of the keys"),
        (b'{"id": "x", "image": ""}', "x", "a path or a URL"),
        (b'{"id": "x", "images": []}', "x", "no picture"),
        (b'{"id": "x", "prompt": 1}', "x", "must be a string"),
        (b'{"id": "x", "messages": [], "images": ["a.png"]}', "x", "no user message"),
        (b'{"id": "x", "messages": [], "prompt": "?"}', "x", "both messages and prompt"),
        (b'{"id": "x", "image": "a", "messages": [%s]}' % TWO_TAGS, "x", "mark 2 picture(s)"),
        (b'{"custom_id": "x", "url": "/v1/embeddings", "body": {}}', "x", "/v1/chat/completions"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, line, name, problem):
    good = b'{"id": "%s", "prompt": "?"}\n'
    first, bad, last = read(tmp_path, good % b"a" + b"\n" + line + b"\n" + good % b"z")
    assert (first.problem, last.problem, bad.id) == (None, None, name)
    assert bad.problem.startswith("Line 3: ") and problem in bad.problem


def test_numbers_as_pandas_writes_them(tmp_path):
    (found,) = read(tmp_path, b'{"id": 7.0, "image": "a", "max_tokens": 12.0, "temperature": NaN}')
    assert json.dumps([found.id, found.fields]) == '[7, {"images": ["a"], "max_tokens": 12}]'


@pytest.mark.parametrize(
    ("keys", "pictures", "warned"),
    [
        ({}, [], False),
        ({"image": None}, [], True),
        ({"images": []}, [], True),
        ({"image_url": None}, [], True),
        ({"image": None, "images": ["a"]}, ["a"], False),
        ({"image_url": "a"}, ["a"], False),
        ({"image_url": {"url": "a"}}, ["a"], False),
        ({"image": None, "image_path": "a", "image_url": "its origin"}, ["a"], False),
        ({"image": "a", "image_url": "its origin"}, ["a"], False),
    ],
)
def test_where_a_line_names_its_picture(tmp_path, keys, pictures, warned):
    (found,) = read(tmp_path, json.dumps(keys | {"prompt": "Hi"}).encode())
    assert (found.fields["images"], bool(found.warning)) == (pictures, warned)


def test_keys_are_chosen_kept_and_filled_into_the_prompt(tmp_path):
    line = b'{"sku": "007", "photo": "a", "size": 3, "note": null}'
    columns = {"image": "photo", "id": "sku", "keep": ("size",)}
    (found,) = read(tmp_path, line, '{sku} {size}{note} {"a": {b}}', **columns)
    assert (found.id, found.kept) == ("007", {"size": 3})
    assert found.fields == {"images": ["a"], "prompt": '007 3 {"a": {b}}'}
    with pytest.raises(FatalError, match="has the key 'colour'"):
        read(tmp_path, line, keep=("colour",))


def test_a_row_torn_at_any_byte_is_forgotten(tmp_path):
    path = tmp_path / "out.jsonl"
    with Output(path, "model", {}) as output:
        output.write("a", "1", {"text": "first"})
        kept = path.stat().st_size
        output.write("b", "2", {"text": "猫"})
    whole = path.read_bytes()
    for torn in [*(whole[:size] for size in range(kept, len(whole))), whole[:kept] + bytes(99)]:
        path.write_bytes(torn)
        with Output(path, "model", {}) as output:
            if not output.has("b", "2"):
                output.write("b", "2", {"text": "猫"})
        assert path.read_bytes() == whole


def test_a_later_format_is_left_alone(tmp_path):
    (path := tmp_path / "out.jsonl").write_text(json.dumps({"id": 1, "version": 2}) + "\n")
    with pytest.raises(FatalError, match="newer Chiasm"), Output(path, "model", {}):
        pass
