"""An audience: conditions on the `context` of a request, all of which must hold."""

import json
import math
import operator
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Annotated, Any

from pydantic import AfterValidator, Field, JsonValue, StringConstraints

from banditd import limits
from banditd.learning.design import format_attribute_value
from banditd.presentation.conditions import list_conditions

type Context = Mapping[str, Any]
type _Predicate = Callable[[Any], bool]
type _Version = tuple[tuple[int, ...], bool, tuple[tuple[bool, int, str], ...]]
"""(release numbers without trailing zeros, whether it is a final release, pre-release identifiers)"""

NUMBER_OPERATORS = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}
VERSION_OPERATORS = {"version_gte": operator.ge, "version_lt": operator.lt}
OPERATORS = ("not_in", *NUMBER_OPERATORS, *VERSION_OPERATORS, "starts_with")

_NUMBER_PATTERN = re.compile(r"[-+]?([0-9]{1,40}\.?[0-9]{0,40}|\.[0-9]{1,40})([eE][-+]?[0-9]{1,2})?")
_VERSION_PATTERN = re.compile(
    r"v?(?P<release>[0-9]{1,18}(\.[0-9]{1,18})*)"
    r"(-?(?P<prerelease>(?<=-)[0-9a-z.-]+|[a-z][0-9a-z.-]*))?([+ ].*)?"
)


def _parse_number(value: object) -> float | None:
    """Return a number or a numeric string as a number, and None for anything else."""
    if type(value) is float or type(value) is int:
        return value
    return float(value) if isinstance(value, str) and _NUMBER_PATTERN.fullmatch(value.strip()) else None


@lru_cache(maxsize=1024)
def _parse_version(text: str) -> _Version | None:
    """Return a key that sorts by Semantic Versioning's precedence, for any count of release numbers."""
    if not (match := _VERSION_PATTERN.fullmatch(text.strip())):
        return None
    release = [int(number) for number in match["release"].split(".")]
    while release and release[-1] == 0:
        release.pop()
    identifiers = tuple(
        (False, int(part), "") if part.isdigit() else (True, 0, part)
        for part in re.findall(r"[0-9]+|[a-z]+", match["prerelease"] or "")
    )
    return tuple(release), not identifiers, identifiers


def _check_values(operand: JsonValue, label: str) -> list[JsonValue]:
    values: list[JsonValue] = [*operand] if isinstance(operand, list) else [operand]
    if not values:
        raise ValueError(f"{label} must list at least one value")
    for value in values:
        is_valid = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
        if not (is_valid or (isinstance(value, str) and 0 < len(value) <= limits.MAX_ID_LENGTH)):
            raise ValueError(
                f"{label} takes numbers, booleans and text of 1 to {limits.MAX_ID_LENGTH} characters,"
                f" got {_format_operand(value)}"
            )
    return values


def _check_operand(attribute: str, name: str, operand: JsonValue) -> JsonValue:
    label = f"{name} of {attribute!r}"
    if name == "not_in":
        return _check_values(operand, label)
    if name == "starts_with":
        _check_values(operand, label)
    elif name in NUMBER_OPERATORS:
        if (number := _parse_number(operand)) is None or not abs(number) < math.inf:
            raise ValueError(f"{label} must be a number, got {_format_operand(operand)}")
        return int(number) if isinstance(operand, str) and number.is_integer() else number
    elif name in VERSION_OPERATORS:
        # A fractional number is refused, because 2.10 and 2.1 are one number and two versions.
        is_text = isinstance(operand, str | int) and len(str(operand)) <= limits.MAX_NAME_LENGTH
        if not (is_text and _parse_version(str(operand).lower())):
            raise ValueError(
                f'{label} must be a quoted version such as "2.9", got {_format_operand(operand)}'
            )
    else:
        raise ValueError(
            f"{attribute!r} has the unknown operator {name[:80]!r}; give a list of values, or use"
            f" {', '.join(OPERATORS)}"
        )
    return operand


def _format_operand(operand: JsonValue) -> str:
    return json.dumps(operand)[:80]


def _check_audience(audience: dict[str, JsonValue]) -> dict[str, JsonValue]:
    """Return the audience with each single value as a list. Raise `ValueError` for an invalid condition."""
    checked: dict[str, JsonValue] = {}
    for attribute, condition in audience.items():
        if not isinstance(condition, dict):
            checked[attribute] = _check_values(condition, repr(attribute))
        elif not condition:
            raise ValueError(f"{attribute!r} needs a list of values, or one of {', '.join(OPERATORS)}")
        else:
            checked[attribute] = {
                name: _check_operand(attribute, name, condition[name]) for name in condition
            }
    size = len(json.dumps(checked, ensure_ascii=False, separators=(",", ":")).encode())
    if size > limits.MAX_AUDIENCE_BYTES:
        raise ValueError(f"an audience may have {limits.MAX_AUDIENCE_BYTES} bytes at most, got {size}")
    return checked


_AttributeName = Annotated[
    str, StringConstraints(max_length=limits.MAX_NAME_LENGTH, pattern=r"^[^\x00-\x1f\x7f]+$")
]
Audience = Annotated[
    dict[_AttributeName, JsonValue],
    Field(max_length=limits.MAX_AUDIENCE_ATTRIBUTES),
    AfterValidator(_check_audience),
]


def _fold_value(value: object) -> str:
    return value.casefold() if isinstance(value, str) else format_attribute_value(value)


def _build_predicate(name: str, operand: Any) -> _Predicate:
    """Return the test of one value of an attribute. For `not_in`, it tests membership."""
    if name in NUMBER_OPERATORS:
        compare, bound = NUMBER_OPERATORS[name], _parse_number(operand)
        return lambda value: (number := _parse_number(value)) is not None and compare(number, bound)  # type: ignore[arg-type]
    if name in VERSION_OPERATORS:
        compare, version = VERSION_OPERATORS[name], _parse_version(_fold_value(operand))

        def compare_version(value: object) -> bool:
            parsed = _parse_version(_fold_value(value)[: limits.MAX_NAME_LENGTH])
            return parsed is not None and compare(parsed, version)  # type: ignore[arg-type]

        return compare_version
    texts = tuple(map(_fold_value, operand if isinstance(operand, list) else [operand]))
    if name == "starts_with":
        return lambda value: _fold_value(value).startswith(texts)
    members = frozenset(texts)
    return lambda value: (value.casefold() if type(value) is str else _fold_value(value)) in members


class AudienceFilter:
    """An audience that is compiled once, so that a request only runs its predicates."""

    def __init__(self, audience: Mapping[str, JsonValue]) -> None:
        self._conditions = [
            (attribute, _build_predicate(name, operand), name == "not_in")
            for attribute, name, operand in list_conditions(audience)
        ]

    def find_failed_condition(self, context: Context) -> int | None:
        """Return the index in `list_conditions` of the first condition that fails, or None if all hold.

        An attribute whose value is a list passes if any element does, and passes `not_in` if all do.
        """
        for index, (attribute, predicate, is_negated) in enumerate(self._conditions):
            value = context.get(attribute)
            if isinstance(value, list):
                is_match = any(predicate(element) for element in value if element is not None)
            else:
                is_match = value is not None and predicate(value)
            if is_match == is_negated:
                return index
        return None
