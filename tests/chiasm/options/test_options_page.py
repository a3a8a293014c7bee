import re

import pytest

from tests.support import options_page

FLAG = r"--[a-z][\w-]*"


def test_the_page_is_up_to_date():
    stale = options_page.PAGE.read_text() != options_page.render()
    assert not stale, "Run: python -m tests.support.options_page"


@pytest.mark.parametrize("name", options_page.commands())
def test_the_page_has_every_option_of_help(name, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")  # where every name must still be whole
    options_page.commands()[name].main(["--help"], standalone_mode=False)
    shown = capsys.readouterr().out
    in_help = set(re.findall(rf"(?m)^  (?:-\w, )?({FLAG})", shown)) - {"--help"}
    rows = re.findall(rf"(?m)^\| `({FLAG})`.*\| (.*) \|$", options_page.render())
    assert in_help == {flag for flag, commands in rows if name in commands.split(", ")} != set()
