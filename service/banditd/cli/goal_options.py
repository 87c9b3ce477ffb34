"""Parse the `ID:FIELD=VALUE,…` notation with which options describe a goal."""

import json
import re
from collections.abc import Sequence
from typing import Any

import click

_NOTATION = re.compile(r"(?P<id>.+?):(?P<fields>\w+=.*)")


def parse_goal(text: str) -> str | dict[str, Any]:
    """Return a name as it is, and JSON or `page_error:direction=minimize,guardrail=10%` as an object."""
    if text.startswith("{"):
        try:
            return dict(json.loads(text))
        except ValueError as error:
            raise click.BadParameter(f"{text!r} is not valid JSON: {error}") from None
    if not (match := _NOTATION.fullmatch(text)):
        return text
    pairs = (field.partition("=") for field in re.split(r",\s*(?=\w+=)", match["fields"]))
    return {"id": match["id"]} | {name: parse_number(value) for name, _, value in pairs}


def parse_number(text: str) -> float | str:
    """Return a number or a percentage as a float, and any other text as it is."""
    try:
        return float(text[:-1] + "e-2") if text.endswith("%") else float(text)
    except ValueError:
        return text


def merge_goals(current: Sequence[Any], updated: Sequence[Any], removed_ids: Sequence[str]) -> list[Any]:
    """Return `current` with `updated` goals replaced in their position or appended, less `removed_ids`."""
    goals = {goal if isinstance(goal, str) else str(goal.get("id")): goal for goal in (*current, *updated)}
    for goal_id in dict.fromkeys(removed_ids):
        if goals.pop(goal_id, None) is None:
            raise click.BadParameter(f"there is no secondary goal {goal_id!r}", param_hint="--remove-goal")
    return list(goals.values())


other_goals_option = click.option(
    "--other-goal",
    "other_goals",
    multiple=True,
    metavar="NAME[:FIELD=VALUE,…]",
    callback=lambda _context, _option, texts: tuple(map(parse_goal, texts)),
    help="Secondary goal, such as cart or errors:direction=minimize,window=PT1H,guardrail=10%. The other"
    " fields are type and source. Repeatable.",
)
