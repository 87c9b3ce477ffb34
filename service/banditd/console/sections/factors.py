"""The factors, with one row for each."""

from typing import Any

from banditd.console.form import Form, format_list_field
from banditd.console.sections.section import Section
from banditd.domain.experiment import Experiment
from banditd.domain.settings import Settings, check_factors
from banditd.presentation.conditions import format_value, parse_levels


def _build_fields(settings: Settings) -> dict[str, str]:
    fields: dict[str, str] = {}
    for index, (name, levels) in enumerate(settings.factors.items()):
        fields[f"factors.{index}.name"] = name
        fields[f"factors.{index}.levels"] = format_list_field(map(format_value, levels))
    return fields


def _parse_fields(form: Form, current: Settings) -> dict[str, object]:
    factors: dict[str, list[Any]] = {}
    for row in form.compact_rows("factors", "name", "levels"):
        name, texts = form[f"{row}.name"], form.parse_list(f"{row}.levels")
        if not name or name in factors:
            form.add_error(f"{row}.name", "give each factor a name of its own")
        if len(texts) < 2:
            form.add_error(f"{row}.levels", "enter at least two levels, separated by commas")
        # A stored level keeps its JSON type and its whitespace, which the field does not show.
        stored = {format_value(level).strip(): level for level in current.factors.get(name, ())}
        factors[name] = [
            stored.get(text, level) for text, level in zip(texts, parse_levels(texts), strict=True)
        ]
    if isinstance(current, Experiment) and current.state != "draft":
        _check_nothing_is_removed(form, current, factors)
    if not any(field.startswith("factors") for field in form.errors):
        try:
            return {"factors": check_factors(factors)}
        except ValueError as error:
            form.add_error("factors", str(error))
    return {"factors": current.factors}


def _check_nothing_is_removed(form: Form, current: Experiment, factors: dict[str, list[Any]]) -> None:
    for name, levels in current.factors.items():
        if missing_levels := [level for level in levels if level not in factors.get(name, ())]:
            message = f"{name} cannot lose the level {missing_levels[0]!r}; retire its variants instead"
            form.add_error("factors", message, 409)


SECTION = Section(
    "factors",
    "Factors",
    "Test several changes at once, in place of listing variants. Every combination of levels becomes a"
    " variant, and the first levels are the control.",
    _build_fields,
    _parse_fields,
    is_on_settings_page=lambda experiment: experiment.state == "draft" or bool(experiment.factors),
)
