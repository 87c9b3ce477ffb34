"""The description, traffic and visibility, and whether unit ids are stored."""

from banditd.console.form import Form, format_percent_field
from banditd.console.sections.section import Section
from banditd.domain.experiment import Experiment
from banditd.domain.settings import Settings


def _build_fields(settings: Settings) -> dict[str, str]:
    has_default_visibility = isinstance(settings, Experiment) and not settings.visibility_stated
    return {
        "description": settings.description,
        "traffic": format_percent_field(settings.traffic),
        "visibility": "" if has_default_visibility else settings.visibility or "",
        "store_unit_ids": "on" if settings.store_unit_ids else "",
    }


def _parse_fields(form: Form, current: Settings) -> dict[str, object]:
    return {
        "description": form["description"],
        "traffic": form.parse_percent("traffic"),
        "visibility": form["visibility"] or None,
        "store_unit_ids": bool(form["store_unit_ids"]),
    }


SECTION = Section(
    "general",
    "Description, traffic and visibility",
    "Lowering traffic does not remove the visitors who are already enrolled.",
    _build_fields,
    _parse_fields,
)
