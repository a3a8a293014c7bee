"""Writes docs/options.md from the commands themselves: python -m tests.support.options_page"""

import importlib
from collections import defaultdict
from enum import EnumType
from pathlib import Path
from typing import get_args, get_type_hints

import typer

from chiasm.cli import main as cli
from chiasm.options.command import app_of

PAGE = Path(__file__).parents[2] / "docs/options.md"

_HEAD = """# Options

What `--help` says, for every command. `gateway`, `llm` and `encoder` stand for `chiasm-gateway`,
`chiasm-llm` and `chiasm-encoder`, and the others for subcommands of `chiasm`.
[Moving to Chiasm](moving.md) has LMDeploy's and vLLM's names for them.

<!-- Generated: python -m tests.support.options_page -->
"""


def commands():
    found = {n: c for n, c in typer.main.get_command(cli.app).commands.items() if not c.hidden}
    for name in ("gateway", "llm", "encoder"):
        function = getattr(importlib.import_module(f"chiasm_{name}.__main__"), name)
        found[name] = typer.main.get_command(app_of(function))
    return found


def render():
    panels = defaultdict(lambda: defaultdict(list))
    for name, command in commands().items():
        for option in command.params:
            if option.param_type_name == "option" and not option.hidden:
                cells = _cells(option, get_type_hints(command.callback)[option.name])
                panels[option.rich_help_panel or "Other"][cells].append(name)
    lines = [_HEAD]
    for panel in sorted(panels, key=lambda panel: panel == "Other"):
        lines += [f"## {panel}\n", "| Option | Default | Meaning | Commands |", "|---|---|---|---|"]
        lines += [f"| {' | '.join(row)} | {', '.join(by)} |" for row, by in panels[panel].items()]
        lines.append("")
    return "\n".join(lines)


def _cells(option, kind):
    meaning, default = option.help or "", option.default
    for choices in (kind, *get_args(kind)):
        if isinstance(choices, EnumType):
            meaning += f" One of {', '.join(choices)}."
    if option.envvar:
        meaning += f" Also read from `{option.envvar}`."
    if isinstance(default, bool):
        default = "on" if default else "off"
    shown = (
        "" if default is None else f"{default:g}" if isinstance(default, float) else str(default)
    )
    names = ", ".join(f"`{name}`" for name in (*option.opts, *option.secondary_opts))
    return names, "required" if option.required else shown, meaning.replace("|", "\\|")


if __name__ == "__main__":
    PAGE.write_text(render())
