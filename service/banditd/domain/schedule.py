"""The times at which an experiment starts and ends by itself."""

import re
from datetime import UTC, datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator

from banditd.errors import InvalidInputError

type TimeField = Literal["starts_at", "ends_at"]

MIN_YEAR, MAX_YEAR = 1970, 2999


def parse_time(text: str) -> datetime:
    """Parse ISO 8601, also with a space before the offset, or with `UTC`. Without either, it is naive."""
    normalized = re.sub(r" (?=[Z+-])", "", text.strip().upper().replace("UTC", "Z"))
    try:
        return datetime.fromisoformat(normalized)
    except ValueError:
        raise ValueError(
            f"{text[:40]!r} is not a time; write the year first, as in 2030-03-01 09:00+01:00"
        ) from None


def _convert_to_utc(time: datetime) -> datetime:
    if time.tzinfo is None:
        raise ValueError(f"{time.isoformat()} has no time zone; append Z for UTC, or an offset like +01:00")
    if not MIN_YEAR <= time.year <= MAX_YEAR:
        raise ValueError(f"the year must be from {MIN_YEAR} to {MAX_YEAR}, got {time.year}")
    return time.astimezone(UTC)


ScheduledTime = Annotated[
    datetime,
    BeforeValidator(lambda value: parse_time(value) if isinstance(value, str) else value),
    AfterValidator(_convert_to_utc),
]


def format_time(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S} UTC"


def check_future_time(field: TimeField, time: datetime | None, now: datetime) -> None:
    if time and time <= now:
        raise InvalidInputError(
            f"{format_time(time)} is in the past; give a time after {format_time(now)}", field=field
        )


def check_time_order(starts_at: datetime | None, ends_at: datetime | None) -> None:
    if starts_at and ends_at and ends_at <= starts_at:
        raise InvalidInputError(
            f"{format_time(ends_at)} must be after starts_at, which is {format_time(starts_at)}",
            field="ends_at",
        )
