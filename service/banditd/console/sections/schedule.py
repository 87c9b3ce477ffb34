"""The scheduled start and end, and the automatic finish."""

from datetime import UTC, datetime

from banditd.console.form import Form
from banditd.console.sections.section import Section
from banditd.domain.schedule import parse_time
from banditd.domain.settings import Settings


def _format_time_field(time: datetime | None) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S}".removesuffix(":00") if time else ""


def _parse_time(form: Form, name: str) -> datetime | None:
    """A time without an offset is in UTC, like every time that the console shows."""
    if not form[name]:
        return None
    try:
        time = parse_time(form[name])
    except ValueError as error:
        form.add_error(name, str(error))
        return None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def _build_fields(settings: Settings) -> dict[str, str]:
    return {
        "starts_at": _format_time_field(settings.starts_at),
        "ends_at": _format_time_field(settings.ends_at),
        "auto_finish": "on" if settings.auto_finish else "",
    }


def _parse_fields(form: Form, current: Settings) -> dict[str, object]:
    return {
        "starts_at": _parse_time(form, "starts_at"),
        "ends_at": _parse_time(form, "ends_at"),
        "auto_finish": bool(form["auto_finish"]),
    }


SECTION = Section(
    "schedule",
    "Schedule",
    "Times are in UTC, unless you add an offset such as +01:00.",
    _build_fields,
    _parse_fields,
)
