"""Who takes part: the audience, with one row for each condition, the exclusion group and the holdout."""

from typing import Any

from pydantic import TypeAdapter

from banditd.console.form import Form, format_list_field
from banditd.console.sections.section import Section
from banditd.domain.audience import Audience
from banditd.domain.settings import Settings
from banditd.presentation.conditions import LIST_OPERATORS, format_value, list_conditions

_AUDIENCE: TypeAdapter[dict[str, Any]] = TypeAdapter(Audience)


def _build_fields(settings: Settings) -> dict[str, str]:
    fields = {"exclusion_group": settings.exclusion_group or "", "holdout": settings.holdout or ""}
    for index, (attribute, operator_name, operand) in enumerate(list_conditions(settings.audience)):
        texts = list(map(format_value, operand if isinstance(operand, list) else [operand]))
        fields |= {
            f"audience.{index}.attribute": attribute,
            # The first option has an empty value, so that an untouched row is blank.
            f"audience.{index}.operator": "" if operator_name == "in" else operator_name,
            f"audience.{index}.value": format_list_field(texts)
            if operator_name in LIST_OPERATORS
            else texts[0],
        }
    return fields


def _parse_fields(form: Form, current: Settings) -> dict[str, object]:
    return {
        "audience": _parse_audience(form),
        "exclusion_group": form["exclusion_group"] or None,
        "holdout": form["holdout"] or None,
    }


def _parse_audience(form: Form) -> dict[str, Any]:
    """Return the audience, or an empty one if any row has an error."""
    audience: dict[str, Any] = {}
    for row in form.compact_rows("audience", "attribute", "operator", "value"):
        attribute, operator_name = form[f"{row}.attribute"], form[f"{row}.operator"] or "in"
        value_field = f"{row}.value"
        if not (attribute and form[value_field]):
            form.add_error(value_field if attribute else f"{row}.attribute", "fill this in, or clear the row")
            continue
        operand = form.parse_list(value_field) if operator_name in LIST_OPERATORS else form[value_field]
        condition = operand if operator_name == "in" else {operator_name: operand}
        with form.capture_errors(prefix=value_field):
            _AUDIENCE.validate_python({attribute: condition})
        earlier = audience.setdefault(attribute, condition)
        if earlier is condition:
            continue
        if isinstance(earlier, dict) and isinstance(condition, dict) and operator_name not in earlier:
            earlier |= condition
        else:
            form.add_error(
                f"{row}.attribute", f"{attribute!r} has another row; put all its values in one row"
            )
    return {} if any(field.startswith("audience.") for field in form.errors) else audience


SECTION = Section(
    "audience",
    "Who takes part",
    "Everyone else gets the control. A visitor who is already enrolled keeps their variant when the audience"
    " or a share changes.",
    _build_fields,
    _parse_fields,
)
