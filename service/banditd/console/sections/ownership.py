"""The owner, the tags and the page for previews."""

from banditd.console.form import Form, format_list_field
from banditd.console.sections.section import Section
from banditd.domain.settings import Settings


def _build_fields(settings: Settings) -> dict[str, str]:
    return {
        "owner": settings.owner or "",
        "tags": format_list_field(settings.tags),
        "preview_url": settings.preview_url or "",
    }


def _parse_fields(form: Form, current: Settings) -> dict[str, object]:
    return {
        "owner": form["owner"] or None,
        "tags": form.parse_list("tags"),
        "preview_url": form["preview_url"] or None,
    }


SECTION = Section(
    "ownership",
    "Owner, tags and preview",
    "The list of experiments can be filtered by owner and tag.",
    _build_fields,
    _parse_fields,
)
