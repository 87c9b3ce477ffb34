"""The variants: the rows of the creation form, and the payloads and the new variant of the settings page."""

from banditd.console.form import WHOLE_FORM, Form
from banditd.console.formatting import format_json
from banditd.console.sections.section import Section
from banditd.domain.experiment import Experiment
from banditd.domain.settings import NewVariant, Settings

MAX_EDITABLE_PAYLOAD_BYTES = 512 * 1024
"""The total above which the payloads, once percent-encoded, might not fit in a request body."""


def parse_variant_rows(form: Form) -> list[dict[str, object]]:
    """Return the variants of the creation form. If only one name is filled in, it is read as a list."""
    rows = form.compact_rows("variants", "id", "payload")
    if len(rows) == 1 and not form["variants.0.payload"]:
        names = form.parse_list("variants.0.id")
        form.values |= {f"variants.{index}.id": name for index, name in enumerate(names)}
        rows = form.list_rows("variants")
    if len(rows) == 1:
        form.add_error("variants", "enter at least two variants: the control, and one to compare with it")
    return [_parse_variant(form, row) for row in rows]


def _has_editable_rows(experiment: Experiment) -> bool:
    """Return whether the settings page shows the variants as the creation form does."""
    return experiment.state == "draft" and len(experiment.variants) > 1 and _has_editable_payloads(experiment)


def _has_editable_payloads(experiment: Experiment) -> bool:
    return sum(len(variant.encode_payload()) for variant in experiment.variants) <= MAX_EDITABLE_PAYLOAD_BYTES


def _parse_variant(form: Form, row: str) -> dict[str, object]:
    return {"id": form[f"{row}.id"], "payload": form.parse_json(f"{row}.payload")}


def _refuse_variant_rows(form: Form, current: Experiment) -> None:
    """Record an error that quotes the edited rows, because the page no longer has fields for them."""
    form.errors.pop("variants", None)  # `rebase_edits` takes the absent rows for a colleague's edit.
    rows = (f"{form[f'{row}.id']} {form[f'{row}.payload']}".strip() for row in form.list_rows("variants"))
    cause = "its variants were changed" if current.state == "draft" else "the experiment started"
    form.add_error(
        WHOLE_FORM,
        f"nothing was saved: {cause} after you opened the page, so the variants cannot be replaced by"
        f" “{', '.join(filter(None, rows))}”. Save again to keep only your other edits",
        409,
    )


def _build_fields(settings: Settings) -> dict[str, str]:
    assert isinstance(settings, Experiment)
    has_rows = _has_editable_rows(settings)
    fields = {} if has_rows else {"variant.id": "", "variant.payload": ""}
    if _has_editable_payloads(settings):
        for index, variant in enumerate(settings.variants):
            payload = "" if variant.payload is None else format_json(variant.payload)
            if has_rows:
                fields |= {f"variants.{index}.id": variant.id, f"variants.{index}.payload": payload}
            else:
                fields[f"payloads.{index}"] = payload
    return fields


def _parse_fields(form: Form, current: Settings) -> dict[str, object]:
    """List every variant, because a draft's list is replaced. One with no `payload` keeps its own."""
    assert isinstance(current, Experiment)
    if _has_editable_rows(current):
        return {"variants": parse_variant_rows(form)}
    if "variants" in form.edited_settings:
        _refuse_variant_rows(form, current)
    variants: list[dict[str, object]] = [{"id": variant.id} for variant in current.variants]
    for index, variant in enumerate(variants):
        if (field := f"payloads.{index}") in form.edited_settings:
            variant["payload"] = form.parse_json(field)
            with form.capture_errors(prefix=field):
                NewVariant.model_validate(variant)
    if form["variant.id"] or form["variant.payload"]:
        variants.append(new_variant := _parse_variant(form, "variant"))
        with form.capture_errors(prefix="variant"):
            NewVariant.model_validate(new_variant)
        if any(variant.id == new_variant["id"] for variant in current.variants):
            message = f"this experiment already has or had a variant {new_variant['id']!r}"
            form.add_error("variant.id", message, 409)
    is_valid = not any(field.startswith(("variant.", "payloads.")) for field in form.errors)
    return {"variants": variants} if is_valid else {}


SECTION = Section(
    "variants",
    "Variants",
    "A payload can be corrected until the first decision. A retired variant keeps its history.",
    _build_fields,
    _parse_fields,
    is_on_creation_form=False,
)
