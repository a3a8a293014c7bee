import pytest

from chiasm_gateway.generation.detokenizer import Detokenizer


@pytest.mark.parametrize("size", [1, 2, 3, 50])
@pytest.mark.parametrize(
    "data, stop, expected",
    [
        ("你好 🙂!".encode(), [], "你好 🙂!"),
        (b"broken \xe4\xbd", [], "broken \ufffd"),
        (b"one END two", ["END"], "one "),
        (b"aaab", ["aab"], "a"),
        (b"almost EN", ["END"], "almost EN"),
        (b"x abcd", ["abcd", "bc"], "x a"),
        ("前面停止后面".encode(), ["停止"], "前面"),
    ],
)
def test_the_text_does_not_depend_on_token_boundaries(data, stop, expected, size):
    detokenizer, text = Detokenizer(stop), ""
    for start in range(0, len(data), size):
        text += detokenizer.push(data[start : start + size], last=start + size >= len(data))
        if detokenizer.stopped:
            break
    assert text == expected
