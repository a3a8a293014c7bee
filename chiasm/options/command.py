"""Turns a function that takes option groups into a Typer command."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import typer
from typer.core import TyperCommand

from chiasm.core.errors import ChiasmError, FatalError


class SectionedHelp(TyperCommand):
    """A command whose plain-text --help has a section for each group of options."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                title = "Arguments" if parameter.param_type_name == "argument" else "Options"
                title = getattr(parameter, "rich_help_panel", None) or title
                sections.setdefault(title, []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


@contextlib.contextmanager
def showing_errors(status: int = 1) -> Iterator[None]:
    try:
        yield
    except (FatalError, ChiasmError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise SystemExit(status) from None


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Spreads each dataclass parameter into its fields, and shows our errors as one message."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, type] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        group = parameter.annotation
        if isinstance(group, type) and dataclasses.is_dataclass(group):
            groups[name] = group
            parameters += inspect.signature(group).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(function)
    def run(**values: Any) -> None:
        built = {
            name: group(**{f.name: values.pop(f.name) for f in dataclasses.fields(group)})
            for name, group in groups.items()
        }
        with showing_errors():
            function(**values, **built)

    keywords = [p.replace(kind=inspect.Parameter.KEYWORD_ONLY) for p in parameters]
    run.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in parameters}
    return run


def new_app(*, no_args_is_help: bool = False) -> typer.Typer:
    """Its help is plain text, because Rich's tables cut long flag names short at 80 columns."""
    return typer.Typer(
        add_completion=False,
        no_args_is_help=no_args_is_help,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def app_of(function: Callable[..., None]) -> typer.Typer:
    app = new_app()
    app.command(cls=SectionedHelp)(command(function))
    return app


def run_command(function: Callable[..., None], name: str) -> None:
    app_of(function)(prog_name=name)
