"""The options of `create` and `update` for an experiment's schedule, owner and tags."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from banditd.cli.arguments import attach_options
from banditd.cli.output import format_local_time
lazy from banditd.domain import schedule

_FIELD_NAMES = ("starts_at", "ends_at", "auto_finish", "owner", "tags", "preview_url")


def parse_time(text: str) -> str:
    """Return an ISO 8601 time with an offset, which defaults to the local one. "" and "none" give ""."""
    if text.strip().lower() in ("", "none"):
        return ""
    time = schedule.parse_time(text)
    return (time if time.tzinfo else time.astimezone()).isoformat()


_OPTIONS = (
    click.option(
        "--starts-at",
        metavar="TIME",
        type=parse_time,
        help="When the draft starts, such as '2030-03-01 09:00'. Local time, unless it has an offset.",
    ),
    click.option("--ends-at", metavar="TIME", type=parse_time, help="When it finishes. '' clears a setting."),
    click.option(
        "--auto-finish/--no-auto-finish", default=None, help="Finish as soon as there is a verdict."
    ),
    click.option("--owner", metavar="NAME", help="Responsible person or team."),
    click.option("--tag", "tags", multiple=True, metavar="TAG", help="Repeatable. Replaces all tags."),
    click.option("--preview-url", metavar="URL", help="Page to which the console links previews."),
)


def add_lifecycle_options(command: Callable[..., None]) -> Callable[..., None]:
    """Decorator that adds the options, and passes the API fields of the given ones as `lifecycle_fields`."""

    @wraps(command)
    def invoke_command(*arguments: Any, **options: Any) -> None:
        given = {name: value for name in _FIELD_NAMES if (value := options.pop(name)) not in (None, ())}
        fields = {name: None if value == "" else value for name, value in given.items()}
        if "tags" in given:
            fields["tags"] = [tag for tag in given["tags"] if tag]
        command(*arguments, lifecycle_fields=fields, **options)

    return attach_options(invoke_command, _OPTIONS)


def format_lifecycle_settings(experiment: dict[str, Any]) -> dict[str, str | None]:
    """Return rows for `banditd show`, by label. A row without a value is not shown."""
    return {
        "owner": experiment["owner"],
        "tags": ", ".join(experiment["tags"]),
        "run": str(experiment["run"]) if experiment["run"] > 1 else None,
        "starts": experiment["starts_at"] and format_local_time(experiment["starts_at"]),
        "start failed": experiment["start_error"],
        "ends": experiment["ends_at"] and format_local_time(experiment["ends_at"]),
        "auto finish": "yes" if experiment["auto_finish"] else None,
        "preview": experiment["preview_url"],
    }
