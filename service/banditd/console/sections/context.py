"""The context attributes, with one row for each."""

from pydantic import TypeAdapter

from banditd.console.form import Form, format_list_field
from banditd.console.sections.section import Section
from banditd.domain.experiment import Experiment
from banditd.domain.settings import Name, Settings, Slug
from banditd.learning.design import check_design_size

_ATTRIBUTE_NAME: TypeAdapter[str] = TypeAdapter(Slug)
_ATTRIBUTE_VALUES: TypeAdapter[list[str]] = TypeAdapter(list[Name])


def _build_fields(settings: Settings) -> dict[str, str]:
    fields: dict[str, str] = {}
    for index, (name, values) in enumerate(settings.context.items()):
        fields |= {f"context.{index}.name": name, f"context.{index}.values": format_list_field(values)}
    return fields


def _parse_fields(form: Form, current: Settings) -> dict[str, object]:
    """Return the values of each context attribute, or no attributes if any row has an error."""
    context: dict[str, list[str]] = {}
    for row in form.compact_rows("context", "name", "values"):
        name, values = form[f"{row}.name"], form.parse_list(f"{row}.values")
        if name in context:
            form.add_error(f"{row}.name", f"the attribute {name!r} is listed twice")
        with form.capture_errors(prefix=f"{row}.name"):
            _ATTRIBUTE_NAME.validate_python(name)
        with form.capture_errors(prefix=f"{row}.values"):
            _ATTRIBUTE_VALUES.validate_python(values)
        _validate_context_size(form, f"{row}.values", 1, {name: values})
        context[name] = values
    if any(field.startswith("context.") for field in form.errors):
        return {"context": {}}
    variant_count = len(current.variants if isinstance(current, Experiment) else form.list_rows("variants"))
    _validate_context_size(form, "context", variant_count if context else 1, context)
    return {"context": context}


def _validate_context_size(form: Form, field: str, variant_count: int, context: dict[str, list[str]]) -> None:
    try:
        check_design_size(variant_count, context)
    except ValueError as error:
        form.add_error(field, str(error))


SECTION = Section(
    "context",
    "Context",
    "If the best variant may differ by device or country, each segment can get its own. The attributes are"
    " locked after the first decision.",
    _build_fields,
    _parse_fields,
)
