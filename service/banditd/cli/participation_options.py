"""The options of `create` and `update` for factors, the audience, the exclusion group and the holdout."""

import csv
import re
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

import click

from banditd.cli.arguments import attach_options, parse_assignments, parse_json_or_text
from banditd.presentation.conditions import LIST_OPERATORS, format_audience, format_value, parse_levels

_OPERATORS_BY_SYMBOL = {"=": "in", "!=": "not_in", ">": "gt", ">=": "gte", "<": "lt", "<=": "lte"}
_CONDITION_PATTERN = re.compile(
    r"(?P<attribute>[^=!<>]+?) *(:(?P<operator>[a-z_]+) *=|(?P<symbol>!=|[<>]=?|=)) *(?P<operand>[^=].*)"
)
_OPTIONS = (
    click.option(
        "--factor",
        "factors",
        multiple=True,
        metavar="NAME=A,B",
        help="Factor and its levels, in place of variants. With `update`, levels to add. Repeatable.",
    ),
    click.option(
        "--audience",
        multiple=True,
        metavar="CONDITION",
        help="country=de,at, 'plan!=staff', 'total>=50', app:version_gte=2.9, or JSON. Repeatable.",
    ),
    click.option("--exclusion-group", metavar="NAME", help="Share no unit with this group's experiments."),
    click.option("--holdout", metavar="EXPERIMENT", help="Serve the control to that experiment's control."),
)


def _split_list(text: str) -> list[str]:
    """Split at commas. An item that contains one is in double quotes."""
    return [item.strip() for row in csv.reader(text.splitlines(), skipinitialspace=True) for item in row]


def parse_audience(arguments: Iterable[str]) -> dict[str, Any]:
    """Return the API's audience for `--audience` arguments. An empty argument adds no condition."""
    audience: dict[str, Any] = {}
    for argument in filter(None, map(str.strip, arguments)):
        if argument.startswith("{"):
            audience |= parse_json_or_text(argument)
            continue
        if not (match := _CONDITION_PATTERN.fullmatch(argument)):
            raise click.UsageError(f"{argument!r} is not a condition such as country=de,at or 'total>=50'")
        attribute, name = match["attribute"], match["operator"] or _OPERATORS_BY_SYMBOL[match["symbol"]]
        operand = _split_list(match["operand"]) if name in LIST_OPERATORS else match["operand"]
        earlier = audience.get(attribute, {})
        if earlier and (name == "in" or not isinstance(earlier, dict) or name in earlier):
            raise click.UsageError(f"{argument!r} repeats a condition on {attribute!r}; combine them in one")
        audience[attribute] = operand if name == "in" else earlier | {name: operand}
    return audience


def parse_factors(arguments: Iterable[str]) -> dict[str, list[Any]]:
    return {name: parse_levels(_split_list(levels)) for name, levels in parse_assignments(arguments).items()}


def add_participation_options(command: Callable[..., None]) -> Callable[..., None]:
    """Decorator that adds the options, and passes the given ones' API fields as `participation_fields`."""

    @wraps(command)
    def invoke_command(*arguments: Any, **options: Any) -> None:
        fields: dict[str, object] = {}
        if factors := options.pop("factors"):
            fields["factors"] = parse_factors(factors)
        if audience := options.pop("audience"):
            fields["audience"] = parse_audience(audience)
        for name in ("exclusion_group", "holdout"):
            if (value := options.pop(name)) is not None:
                fields[name] = value or None
        command(*arguments, participation_fields=fields, **options)

    return attach_options(invoke_command, _OPTIONS)


def format_participation_settings(experiment: dict[str, Any]) -> dict[str, str | None]:
    """Return rows for `banditd show`, by label. A row without a value is not shown."""
    factors = (
        f"{name}={','.join(map(format_value, levels))}" for name, levels in experiment["factors"].items()
    )
    return {
        "factors": " ".join(factors),
        "audience": format_audience(experiment["audience"]),
        "exclusion group": experiment["exclusion_group"],
        "holdout": experiment["holdout"],
    }
