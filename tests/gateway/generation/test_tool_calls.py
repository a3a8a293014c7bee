"""Reading tool calls, wherever the tokens' boundaries fall."""

import random

import pytest

from chiasm_gateway.generation.tool_calls import JsonCallParser


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


TRICKY = '{"a": {"b": "}\\n</tool_call><tool_call>"}}'
CASES = [
    ("Plain <tool text\n", True, "Plain <tool text\n", [], False),
    ("Ends in <tool_", True, "Ends in <tool_", [], False),
    ("Sure.\n" + call("f", "{}"), True, "Sure.", [("f", "{}")], True),
    (call("f", TRICKY) + "\n" + call("g", "{}"), True, "", [("f", TRICKY), ("g", "{}")], True),
    (call("f", '{"a": 1}').partition("1")[0], True, "", [("f", '{"a": ')], False),
    (call("f", "{}")[:-5], True, "", [("f", "{}")], False),
    (call("f", "{}"), False, "", [("f", "{}")], True),
    ('{"tag": "<tool_call>"}', False, '{"tag": "<tool_call>"}', [], False),
]


@pytest.mark.parametrize("answer, after_text, text, calls, complete", CASES)
def test_any_split_reads_the_same(answer, after_text, text, calls, complete):
    rng = random.Random(0)
    for count in range(len(answer)):
        cuts = sorted(rng.sample(range(1, len(answer)), count))
        reader, read, found = JsonCallParser(after_text=after_text), "", []
        for start, stop in zip([0, *cuts], [*cuts, None], strict=True):
            content, deltas = reader.push(answer[start:stop], last=stop is None)
            read += content
            for delta in deltas:
                found += [[delta.name, ""]] if delta.id else []
                found[delta.index][1] += delta.arguments
        assert (read, list(map(tuple, found)), reader.complete) == (text, calls, complete)
