"""Template filters that format numbers, times and change log entries."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any

from markupsafe import Markup
from pydantic_core import to_json

from banditd.domain.settings import RewardSettings
from banditd.domain.stats import LoggedChange, Stats
from banditd.presentation.conditions import format_audience
from banditd.presentation.goals import format_goal_settings, format_logged_variant
from banditd.presentation.numbers import (
    MISSING_VALUE,
    format_gain,
    format_interval,
    format_lift,
    format_number,
    format_probability,
    format_share,
    format_signed,
)

_SECONDS_PER_UNIT = {"day": 86_400, "hour": 3_600, "minute": 60, "second": 1}
_DURATION_SETTINGS = ("reward.window", "policy.half_life")
_PERCENT_SETTINGS = ("traffic", "reward.margin", "policy.control_share")
_RIGHT_TO_LEFT_CLASSES = frozenset({"R", "AL", "RLE", "RLO", "RLI"})
_ACTION_LABELS = {
    "create": "Created",
    "change": "Changed settings",
    "add_variant": "Added a variant",
    "retire_variant": "Retired a variant",
    "suspend_variant": "Suspended a variant",
    "resume_variant": "Resumed a variant",
    "start": "Started",
    "start_failed": "Could not start on schedule",
    "restart": "Began a new run",
    "pause": "Paused",
    "resume": "Resumed",
    "finish": "Shipped a variant",
    "delete": "Deleted",
    "create_key": "Created a key",
    "revoke_key": "Revoked a key",
}


def format_rate(fraction: float | None) -> str:
    """Format as a percentage, with more decimals for smaller rates."""
    if fraction is None:
        return MISSING_VALUE
    decimals = 2 if fraction < 0.1 else 1
    return format_number(100 * fraction, 3 if 0 < fraction < 0.001 else decimals) + "%"


def format_exact_share(fraction: float) -> str:
    """Format a configured share as a percentage, without rounding it to a whole one."""
    return f"{100 * fraction:g}%"


def format_mean(value: float | None, reward: RewardSettings) -> str:
    """Format a mean reward per decision as a rate or a number, depending on the reward type."""
    return format_goal_mean(value, reward.type in ("binary", "preference"))


def format_goal_mean(value: float | None, is_rate: bool) -> str:
    if is_rate:
        return format_rate(value)
    return format_number(value, 2 if value and 1 <= abs(value) < 1000 else None)


def list_rate_goals(stats: Stats, reward: RewardSettings) -> set[str]:
    """Return the secondary goals whose means are rates. A plain name is one while all its values are 1."""
    return {
        goal
        for goal, by_variant in stats.goals.items()
        if (
            settings.type in ("binary", "refund")
            if (settings := reward.find_goal_object(goal))
            else all(row.reward_sum == row.conversions for row in by_variant.values())
        )
    }


def format_duration(seconds: float) -> str:
    """Format in the largest unit that divides `seconds`. Nothing is rounded: forms parse this text back."""
    unit = next((unit for unit, size in _SECONDS_PER_UNIT.items() if seconds % size == 0), "second")
    amount = seconds / _SECONDS_PER_UNIT[unit]
    return f"1 {unit}" if amount == 1 else f"{amount:.15g} {unit}s"


def format_timestamp(timestamp: datetime) -> str:
    return f"{timestamp.day} {timestamp:%b %Y, %H:%M} UTC"


def format_sentence(text: str, experiment_id: str = "") -> str:
    """End the text with a full stop, and capitalize its first word unless that is an id or a field's path."""
    first_word = text.partition(" ")[0].rstrip(":,").removesuffix("'s")
    is_identifier = first_word == experiment_id or re.search(r"[\d_]|\.\w", first_word)
    return (text if is_identifier else text[:1].upper() + text[1:]).removesuffix(".") + "."


def isolate_names(text: str, names: Iterable[str]) -> Markup:
    """Escape `text`, and wrap each right-to-left name in `<bdi>` so that it cannot reorder the sentence."""
    right_to_left_names = [
        name for name in names if _RIGHT_TO_LEFT_CLASSES.intersection(map(unicodedata.bidirectional, name))
    ]
    pattern = "|".join(map(re.escape, sorted(right_to_left_names, key=len, reverse=True)))
    # The capturing group puts the matched names at the odd indexes.
    parts = re.split(f"({pattern})", text) if right_to_left_names else [text]
    return Markup().join(
        Markup("<bdi>%s</bdi>") % part if index % 2 else part for index, part in enumerate(parts)
    )


def format_json(value: object) -> str:
    return to_json(value).decode()


def format_action(change: LoggedChange) -> str:
    return _ACTION_LABELS.get(change.action) or change.action.replace("_", " ").capitalize()


def format_change_details(change: LoggedChange) -> list[str]:
    """Return one line for each setting that `change` set or modified."""
    lines: list[str] = []
    for name, value in change.detail.items():
        if name == "explanation":
            lines.insert(0, value)
        elif name == "variants":
            lines.append("variants: " + ", ".join(map(format_logged_variant, value)))
            if change.action in ("change", "add_variant"):
                lines += [
                    f"payload of {variant['id']}: {format_json(variant['payload'])}"
                    for variant in value
                    if variant["payload"] is not None
                ]
        elif isinstance(value, dict) and value.keys() == {"from", "to"} and change.action != "create":
            lines += _format_diff(name, value["from"], value["to"])
        elif isinstance(value, dict):
            lines += [_format_setting(f"{name}.{field}", item) for field, item in value.items()]
        elif (value or name == "traffic") and not (name == "id" and change.experiment_id):
            lines.append(_format_setting(name, value))
    return lines


def _format_diff(name: str, old: object, new: object) -> list[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        changed_fields = (field for field in old | new if old.get(field) != new.get(field))
        return [
            _format_setting(f"{name}.{field}", old.get(field), new.get(field)) for field in changed_fields
        ]
    return [_format_setting(name, old, new)]


def _format_setting(name: str, *values: object) -> str:
    """Return "name: value", or "name: old → new" for two values."""
    return f"{name}: {' → '.join(_format_setting_value(name, value) for value in values)}"


def _format_setting_value(name: str, value: object) -> str:
    if isinstance(value, int | float) and name in _DURATION_SETTINGS:
        return format_duration(value)
    if isinstance(value, int | float) and name in _PERCENT_SETTINGS:
        return format_exact_share(value)
    if isinstance(value, list) and name == "reward.other_goals":
        value = list(map(_format_goal, value))
    return _format_value(value)


def _format_goal(goal: str | dict[str, Any]) -> str:
    """Format an entry of `other_goals`, with its window and guardrail in the units of their form fields."""
    if isinstance(goal, str):
        return goal
    formatters = {"window": format_duration, "guardrail": format_exact_share}
    texts = {name: formatter(goal[name]) for name, formatter in formatters.items() if goal.get(name)}
    return format_goal_settings(goal | texts)


def _format_value(value: object) -> str:
    if isinstance(value, list):
        value = ", ".join(map(_format_value, value))
    if value in (None, ""):
        return "none"
    return value if isinstance(value, str) else format_json(value).removesuffix(".0")


FILTERS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        format_action,
        format_audience,
        format_change_details,
        format_duration,
        format_exact_share,
        format_gain,
        format_goal_mean,
        format_interval,
        format_json,
        format_lift,
        format_mean,
        format_number,
        format_probability,
        format_rate,
        format_sentence,
        format_share,
        format_signed,
        format_timestamp,
        isolate_names,
        list_rate_goals,
    )
}
