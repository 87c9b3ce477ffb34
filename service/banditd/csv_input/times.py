"""Parse times as databases, spreadsheets and people write them."""

import re
from calendar import Month
from contextlib import suppress
from datetime import UTC, datetime

_MONTH_NUMBERS = {month.name.lower()[:length]: month.value for month in Month for length in (3, 4, None)}
_DATE_PART = r"(\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?"
_TIME_PATTERN = re.compile(
    rf"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"{_DATE_PART}[-/., ]{{1,2}}{_DATE_PART}[-/., ]{{1,2}}(\d{{1,4}})"
    r"(?:(?:t|,? | at )(\d{1,2})(:\d\d(?::\d\d(?:[.,]\d+)?)?) ?([ap]m)?)?"
    r" ?(?:z|utc|gmt)?([-+]\d\d(?::?\d\d)?)?"
)
_AMBIGUOUS_DATE_PATTERN = re.compile(r"\d\d?[-/ ]\d\d?[-/ ]")
"""A date with points, such as 01.02.2026, always has the day first."""
_UNIX_TIME_PATTERN = re.compile(r"(\d{10})(?:\.(\d+)|((?:\d{3}){1,3}))?")
"""Seconds, milliseconds, microseconds or nanoseconds, from 2001 on."""


def has_ambiguous_date(text: str) -> bool:
    """Return whether the result of `parse_time` can depend on `is_day_first`."""
    return _AMBIGUOUS_DATE_PATTERN.match(text) is not None


def parse_time(text: str, is_day_first: bool = True) -> float | None:
    """Return `text` in Unix seconds, or None if it is not a time. A time without a zone is UTC.

    `is_day_first` says whether 01/02/2026 is in February.
    """
    if match := _UNIX_TIME_PATTERN.fullmatch(text):
        return float(f"{match[1]}.{match[2] or match[3] or 0}")
    with suppress(ValueError):
        return convert_to_unix_seconds(datetime.fromisoformat(text))
    with suppress(ValueError):
        iso_text = _convert_to_iso(text, is_day_first or not has_ambiguous_date(text))
        return convert_to_unix_seconds(datetime.fromisoformat(iso_text))
    return None


def convert_to_unix_seconds(time: datetime) -> float:
    """Return `time` in Unix seconds. A naive datetime is UTC."""
    return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()


def _convert_to_iso(text: str, is_day_first: bool) -> str:
    if not (match := _TIME_PATTERN.fullmatch(" ".join(text.casefold().split()))):
        raise ValueError(f"{text!r} is not a time")
    first, second, third, hour, minutes, meridiem, offset = match.groups()
    if len(first) == 4 and first.isdecimal():
        year, month, day = first, second, third
    elif first.isalpha() or not (second.isalpha() or is_day_first):
        month, day, year = first, second, third
    else:
        day, month, year = first, second, third
    hour_number = int(hour) % 12 + 12 * (meridiem == "pm") if meridiem else int(hour or 0)
    date = f"{'20' * (len(year) == 2)}{year}-{_MONTH_NUMBERS.get(month) or int(month):02}-{int(day):02}"
    return f"{date}T{hour_number:02}{minutes or ':00'}{offset or ''}"
