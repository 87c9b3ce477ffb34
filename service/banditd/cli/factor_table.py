"""The factors' part of `banditd stats`."""

from collections.abc import Iterator
from typing import Any

lazy from rich.console import RenderableType

from banditd.cli.output import build_table, build_text
from banditd.presentation.numbers import format_interval, format_lift, format_probability, format_share


def render_factors(factors: dict[str, Any]) -> Iterator[RenderableType]:
    leaders = [f"{name} ({factor['leader']} leads)" for name, factor in factors.items() if factor["matters"]]
    label = ", provisionally" if any(factor["lift_provisional"] for factor in factors.values()) else ""
    yield build_text(f"Factors that matter{label}: {', '.join(leaders) or 'none so far'}.")
    rows = (
        (
            "" if index else name,
            "" if index else format_probability(factor["probability"]),
            level_name,
            format_share(level["weight"]),
            f"{level['count']:,}",
            format_lift(level["lift"]),
            format_interval(level["lift_interval"]) if level["lift_interval"] else "",
            format_probability(level["probability_best"]),
        )
        for name, factor in factors.items()
        for index, (level_name, level) in enumerate(factor["levels"].items())
    )
    headings = ("factor", "P(matters)", "level", "share", "decisions", "lift", "95% interval", "P(best)")
    yield build_table(headings, rows, numeric_columns=headings[3:])
