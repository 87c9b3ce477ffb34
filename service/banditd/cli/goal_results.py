"""Render the results of the secondary goals."""

from collections.abc import Callable, Iterator
from typing import Any

lazy from rich.console import RenderableType

from banditd.cli.output import build_table
from banditd.presentation.numbers import format_interval, format_lift


def render_goals(
    goals: dict[str, dict[str, dict[str, Any]]], format_estimate: Callable[[dict[str, Any]], str]
) -> Iterator[RenderableType]:
    """Yield a table for each goal, whose first heading is its name."""
    for goal, by_variant in goals.items():
        rows = [
            (
                variant_id,
                f"{stats['conversions']:,}",
                format_estimate(stats),
                _format_lift(stats),
                *((stats["guardrail"] if index else "-",) if stats["guardrail"] else ()),
            )
            for index, (variant_id, stats) in enumerate(by_variant.items())
        ]
        headings = (goal, "conv.", "estimate (95%)", "lift (95%)", "guardrail")[: len(rows[0])]
        yield ""
        yield build_table(headings, rows, numeric_columns={"conv."})


def _format_lift(stats: dict[str, Any]) -> str:
    if stats["lift"] is None:
        return "-"
    interval = f" ({format_interval(stats['lift_interval'])})" if stats["lift_interval"] else ""
    return format_lift(stats["lift"]) + interval + (", provisional" if stats["lift_provisional"] else "")
