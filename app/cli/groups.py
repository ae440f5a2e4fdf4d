"""A group of commands that starts fast: it spares Typer its two slow imports, Rich and Pydantic."""

from functools import partial
from typing import Any, get_args

import typer
from typer.core import TyperGroup


class Group(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """Under headings, which Typer itself shows only through Rich."""
        sections: dict[str, list[tuple[str, str]]] = {"Commands": []}
        width = max(map(len, self.commands))
        for name, command in self.commands.items():
            heading = getattr(command, "rich_help_panel", None) or "Commands"
            row = name.ljust(width), command.get_short_help_str(limit=200)
            sections.setdefault(heading, []).append(row)
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _convert_sparingly(self.get_params(ctx))
        return super().parse_args(ctx, args)

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        _convert_sparingly(command.get_params(ctx) if command else [])
        return name, command, rest


def group(help: str) -> typer.Typer:
    return typer.Typer(cls=Group, help=help, no_args_is_help=True)


def _convert_sparingly(parameters: list[Any]) -> None:
    for parameter in parameters:
        parameter.process_value = partial(_process, parameter)


def _process(parameter: Any, ctx: Any, value: Any) -> Any:
    """Text, and an option that was left out, need no converting. The rest is Typer's to check."""
    kind = parameter.type_descriptor
    if parameter.value_is_missing(value):
        if not parameter.required:
            return None
    elif kind.item_type is str or value in get_args(kind.item_type):
        value = [*value] if kind.is_variadic else value
        return parameter.callback(ctx, parameter, value) if parameter.callback else value
    return type(parameter).process_value(parameter, ctx, value)
