"""The creation form and the settings form, which both consist of `SECTIONS`."""

from typing import Any

from pydantic_core import to_json

from banditd.console.edits import list_edited_settings
from banditd.console.form import Form
from banditd.console.sections import (
    audience,
    context,
    factors,
    general,
    goals,
    ownership,
    policy,
    reward,
    schedule,
    variants,
)
from banditd.console.sections.section import Section
from banditd.domain.experiment import Experiment
from banditd.domain.settings import Settings

SECTIONS = (
    general.SECTION,
    variants.SECTION,
    factors.SECTION,
    audience.SECTION,
    reward.SECTION,
    goals.SECTION,
    policy.SECTION,
    context.SECTION,
    schedule.SECTION,
    ownership.SECTION,
)
CREATION_SECTIONS = tuple(section for section in SECTIONS if section.is_on_creation_form)

_DEFAULT_SETTINGS = Settings(id="placeholder")


def build_settings_fields(settings: Settings, sections: tuple[Section, ...] = SECTIONS) -> dict[str, str]:
    return {name: text for section in sections for name, text in section.build_fields(settings).items()}


def build_creation_fields() -> dict[str, str]:
    return build_settings_fields(_DEFAULT_SETTINGS, CREATION_SECTIONS) | {"id": ""}


def list_open_sections(form: Form) -> list[Section]:
    """Return the sections of the creation form that have an error, or a value other than the default."""
    names = [*form.errors, *list_edited_settings(form.values, build_creation_fields())]
    prefixes = {name.partition(".")[0] for name in names}
    return [
        section
        for section in CREATION_SECTIONS
        if prefixes
        & {name.partition(".")[0] for name in (section.id, *section.build_fields(_DEFAULT_SETTINGS))}
    ]


def parse_experiment(form: Form) -> dict[str, object]:
    """Return the creation form as input for `NewExperiment`."""
    fields = {"id": form["id"], "variants": variants.parse_variant_rows(form)}
    return fields | _parse_sections(form, _DEFAULT_SETTINGS, CREATION_SECTIONS)


def parse_changes(form: Form, current: Experiment) -> dict[str, object]:
    """Return the settings in which the form differs from `current`, as input for `Change`."""
    old = _parse_sections(Form(build_settings_fields(current)), current, SECTIONS)
    new = _parse_sections(form, current, SECTIONS)
    changes = _select_changed_items(old, new)
    if "reward" in changes:
        changes["reward"] = _select_changed_items(old["reward"], new["reward"])
    if changes.get("variants") and current.state == "draft":
        changes["replace_variants"] = True  # The form lists every variant.
    return changes


def _parse_sections(form: Form, current: Settings, sections: tuple[Section, ...]) -> dict[str, Any]:
    """Return the settings of all `sections`. Several may contribute to `reward`."""
    settings: dict[str, Any] = {}
    for section in sections:
        for name, value in section.parse_fields(form, current).items():
            settings[name] = settings.get(name, {}) | value if name == "reward" else value
    return settings


def _select_changed_items(old: dict[str, Any], new: dict[str, Any]) -> dict[str, object]:
    """Compare as JSON, in which 1 differs from true and the order of keys matters."""
    return {name: value for name, value in new.items() if to_json(value) != to_json(old.get(name))}
