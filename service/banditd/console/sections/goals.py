"""The secondary goals, with one row for each."""

from typing import Any

from pydantic import TypeAdapter

from banditd import limits
from banditd.console.form import Form, format_percent_field
from banditd.console.formatting import format_duration
from banditd.console.sections.section import Section
from banditd.domain.goals import Goal, GoalEntry, check_goal_ids
from banditd.domain.settings import Settings

_COLUMNS = ("id", "type", "direction", "window", "source", "guardrail")
_NAME_ONLY_TYPE = "name"
_DEFAULT_OPTIONS = ("binary", "maximize", "server")
"""Each is submitted as "", so that a row that is left alone is blank."""
_ENTRY_ADAPTER: TypeAdapter[str | Goal] = TypeAdapter(GoalEntry)


def _build_fields(settings: Settings) -> dict[str, str]:
    return {
        f"goals.{index}.{column}": text
        for index, entry in enumerate(settings.reward.other_goals)
        for column, text in zip(_COLUMNS, _format_row(entry), strict=True)
    }


def _format_row(entry: str | Goal) -> tuple[str, ...]:
    if isinstance(entry, str):
        return entry, _NAME_ONLY_TYPE, "", "", "", ""
    goal_type, direction, source = (
        "" if option in _DEFAULT_OPTIONS else option for option in (entry.type, entry.direction, entry.source)
    )
    window = format_duration(entry.window) if entry.window else ""
    guardrail = "" if entry.guardrail is None else format_percent_field(entry.guardrail)
    return entry.id, goal_type, direction, window, source, guardrail


def _parse_fields(form: Form, _current: Settings) -> dict[str, object]:
    """Return the goals of the rows that have no error."""
    entries: list[str | Goal] = []
    rows = form.compact_rows("goals", *_COLUMNS)
    if len(rows) > limits.MAX_GOALS:
        form.add_error("goals", f"enter at most {limits.MAX_GOALS} goals, not {len(rows)}")
    for row in rows[: limits.MAX_GOALS]:
        with form.capture_errors(prefix=f"{row}.id"):
            entry = _ENTRY_ADAPTER.validate_python(_parse_row(form, row))
            try:
                check_goal_ids(form["reward.goal"], [*entries, entry])
                entries.append(entry)
            except ValueError as error:
                form.add_error(f"{row}.id", str(error))
    return {"reward": {"other_goals": entries}}


def _parse_row(form: Form, row: str) -> str | dict[str, Any]:
    fields: dict[str, Any] = {column: text for column in _COLUMNS if (text := form[f"{row}.{column}"])}
    if fields.get("type") == _NAME_ONLY_TYPE:
        if fields.keys() - {"id", "type"}:
            form.add_error(f"{row}.type", "choose another type to give this goal settings of its own")
        return form[f"{row}.id"]
    if "window" in fields:
        duration = form.parse_duration(f"{row}.window")
        fields["window"] = 1 if f"{row}.window" in form.errors else duration
    if "guardrail" in fields:
        tolerance = form.parse_percent(f"{row}.guardrail", maximum=99_999)
        fields["guardrail"] = None if f"{row}.guardrail" in form.errors else tolerance
    return {"id": ""} | fields


SECTION = Section(
    "goals",
    "Other goals",
    "Each is analysed like the primary goal, and is shown in this order. With a guardrail, a variant that is"
    " proven to do more harm than you tolerate is suspended.",
    _build_fields,
    _parse_fields,
)
