"""Format and print output. Ids and payloads are user input, and must never act as markup or escape codes."""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from typing import Any

import click
lazy from rich import box
lazy from rich.console import Console, Group, RenderableType
lazy from rich.progress import Progress
lazy from rich.table import Table
lazy from rich.text import Text

from banditd.presentation.advice import Advice
from banditd.presentation.goals import format_goal_settings
from banditd.presentation.numbers import format_interval

# C0 and C1 controls, line and paragraph separators, bidirectional controls, and surrogates.
_CONTROL_CHARACTER_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNWRAPPED_WIDTH_COLUMNS = 100_000

json_option = click.option("--json", "as_json", is_flag=True, help="Print the API's JSON response.")


def escape_control_characters(text: str) -> str:
    return _CONTROL_CHARACTER_PATTERN.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def print_line(text: str, *, stderr: bool = False) -> None:
    click.echo(escape_control_characters(text), err=stderr)


def print_json(value: object, *, indent: int | None = 2) -> None:
    click.echo(json.dumps(value, indent=indent))


def print_renderables(*renderables: RenderableType) -> None:
    """Print Rich objects one below the other, without trailing spaces."""
    console = create_console()
    with console.capture() as capture:
        console.print(Group(*renderables))
    click.echo(re.sub(r"(?m) +$", "", capture.get()), nl=False, color=console.is_terminal)


def create_console() -> Console:
    """Return a console for standard output. In a pipe it does not wrap, so each table row is one line."""
    console = Console()
    return console if console.is_terminal else Console(width=_UNWRAPPED_WIDTH_COLUMNS)


def create_progress_bar() -> Progress:
    """Return a progress display that is drawn on standard error, and only if that is a terminal."""
    console = Console(stderr=True)
    return Progress(console=console, transient=True, disable=not console.is_terminal)


def build_text(text: str, style: str = "") -> Text:
    """Return `text` as a Rich object in which markup is not interpreted."""
    return Text(escape_control_characters(text), style)


def build_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], *, numeric_columns: Collection[str] = ()
) -> Table:
    """Return a table. Columns whose heading is in `numeric_columns` are right-aligned and never wrapped."""
    table = Table(
        box=box.SIMPLE_HEAD, show_header=any(headings), show_edge=False, pad_edge=False, collapse_padding=True
    )
    for heading in headings:
        is_numeric = heading in numeric_columns
        table.add_column(
            heading, justify="right" if is_numeric else "left", no_wrap=is_numeric, overflow="fold"
        )
    for row in rows:
        table.add_row(*map(build_text, row))
    return table


def format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_challenger_lift(advice: Advice) -> str | None:
    """Return text such as "orange +12% (+3% to +22%)", or None if there is no lift."""
    variant = advice.challenger
    if variant is None or variant["lift"] is None:
        return None
    interval = f" ({format_interval(variant['lift_interval'])})" if variant["lift_interval"] else ""
    label = ", provisional" if variant["lift_provisional"] else ""
    return f"{variant['id']} {advice.lift.headline}{interval}{label}"


def format_literal(value: object) -> str:
    """Return `value` as JSON, with the float 1.0 written as 1."""
    text = json.dumps(value, ensure_ascii=False)
    return text.removesuffix(".0") if isinstance(value, float) else text


def format_settings(settings: dict[str, object]) -> str:
    """Return the `type`, if there is one, and the other non-empty settings, as in `thompson a=1`."""
    assignments = [
        f"{name}={value if isinstance(value, str) else _format_setting(name, value)}"
        for name, value in settings.items()
        if name != "type" and value not in (None, [])
    ]
    return " ".join([str(settings["type"]), *assignments] if "type" in settings else assignments)


def format_change(old: Any, new: Any) -> str:
    """Return `old → new`. For two objects of the same `type`, list only the fields that differ."""
    if not isinstance(old, dict) or old.get("type") != new.get("type"):
        return " → ".join(
            format_settings(value) if isinstance(value, dict) else format_literal(value)
            for value in (old, new)
        )
    return ", ".join(
        f"{name} {_format_setting(name, old.get(name))} → {_format_setting(name, new.get(name))}"
        for name in old | new
        if old.get(name) != new.get(name)
    )


def _format_setting(name: str, value: object) -> str:
    if name == "other_goals" and isinstance(value, list):
        return f"[{', '.join(map(format_goal_settings, value))}]"
    return format_literal(value)


def format_local_time(iso_time: str) -> str:
    return f"{datetime.fromisoformat(iso_time).astimezone():%Y-%m-%d %H:%M}"
