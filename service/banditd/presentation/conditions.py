"""The text forms of an audience's conditions and of a factor's levels."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

OPERATOR_PHRASES = {
    "in": "is one of",
    "not_in": "is none of",
    "gt": "is more than",
    "gte": "is at least",
    "lt": "is less than",
    "lte": "is at most",
    "version_gte": "is at least version",
    "version_lt": "is below version",
    "starts_with": "starts with",
}
LIST_OPERATORS = ("in", "not_in", "starts_with")
"""The operators that take several values."""
MAX_LISTED_VALUES = 10

_JSON_SCALAR_PATTERN = re.compile(r"true|false|-?(0|[1-9][0-9]{0,14})(\.[0-9]{0,5}[1-9])?")


def format_value(value: object) -> str:
    """Return text unchanged, and a number or a boolean as JSON."""
    return value if isinstance(value, str) else json.dumps(value)


def list_conditions(audience: Mapping[str, Any]) -> list[tuple[str, str, Any]]:
    """Return (attribute, operator, operand) for each condition. A list of values has the operator `in`."""
    return [
        (attribute, name, operand)
        for attribute, condition in audience.items()
        for name, operand in (condition.items() if isinstance(condition, dict) else [("in", condition)])
    ]


def format_condition(attribute: str, operator_name: str, operand: object) -> str:
    values = operand if isinstance(operand, list) else [operand]
    texts = list(map(format_value, values[:MAX_LISTED_VALUES]))
    remainder = f" and {len(values) - len(texts):,} more" if len(values) > len(texts) else ""
    return f"{attribute} {OPERATOR_PHRASES[operator_name]} {', '.join(texts)}{remainder}"


def format_audience(audience: Mapping[str, Any]) -> str:
    return "; ".join(format_condition(*condition) for condition in list_conditions(audience))


def parse_levels(texts: Sequence[str]) -> list[Any]:
    """Return the levels as numbers and booleans if all of them spell one, and otherwise as text."""
    if all(map(_JSON_SCALAR_PATTERN.fullmatch, texts)):
        return [json.loads(text) for text in texts]
    return list(texts)


def parse_context_value(text: str) -> Any:
    """Return the value of a context attribute: a JSON array as a list, and anything else as text.

    Conditions compare text like the number or boolean that it spells, and text keeps "2.10" a version.
    """
    with suppress(ValueError, RecursionError):
        if text.startswith("["):
            return json.loads(text)
    return text
