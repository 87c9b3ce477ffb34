"""The spellings of a unit id that mean the same unit, and the ids that mean no unit."""

import re

_UUID_LENGTH = 36
_UUID_PATTERN = re.compile(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
_PRINTED_NULLS = (
    "",
    "undefined",
    "Undefined",
    "null",
    "(null)",
    "<nil>",
    "None",
    "NaN",
    "[object Object]",
    "00000000-0000-0000-0000-000000000000",
)
# The comparison is not case-insensitive, because "Nan" and "Null" are also people's names.
_PLACEHOLDERS = frozenset(form for text in _PRINTED_NULLS for form in (text, text.lower(), text.upper()))


def is_placeholder_id(unit_id: str | int | None) -> bool:
    """Return whether `unit_id` is what a program prints for a missing value, or whitespace alone."""
    return isinstance(unit_id, str) and unit_id.strip() in _PLACEHOLDERS


def is_uuid(unit_id: str | int) -> bool:
    return isinstance(unit_id, str) and _UUID_PATTERN.fullmatch(unit_id) is not None


def normalize_unit_id(unit_id: str | int) -> str:
    """Return the id as text, in lower case if it is a UUID."""
    text = str(unit_id)
    if len(text) == _UUID_LENGTH and (lowered := text.lower()) != text and is_uuid(text):
        return lowered
    return text


def list_id_spellings(unit_id: str | int) -> list[str]:
    """Return the id as it was sent and then, for a UUID, its lower-case and upper-case forms."""
    text = str(unit_id)
    return list(dict.fromkeys((text, text.lower(), text.upper()))) if is_uuid(text) else [text]
