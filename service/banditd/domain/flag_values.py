"""The values that OpenFeature gives to an experiment's variants.

A provider returns the caller's default for a value of another type than was requested, while the unit is
still counted in its variant. All values of a flag therefore have one type.
"""

from collections.abc import Sequence
from typing import Literal

from pydantic import JsonValue

from banditd.errors import InvalidInputError

type FlagType = Literal["boolean", "integer", "float", "string", "object"]

_FLAG_TYPES: dict[type, FlagType] = {
    bool: "boolean",
    int: "integer",
    float: "float",
    str: "string",
    list: "object",
    dict: "object",
}


def find_flag_type(payloads: Sequence[JsonValue]) -> FlagType | None:
    """Return the type that can represent all `payloads` but null, or None if there is none."""
    types = {_FLAG_TYPES[type(payload)] for payload in payloads if payload is not None}
    if types == {"integer", "float"}:
        return "float"
    return types.pop() if len(types) == 1 else None


def check_added_payloads(existing_payloads: Sequence[JsonValue], added_payloads: Sequence[JsonValue]) -> None:
    """Raise `InvalidInputError` if the added variants would change the type of the flag."""
    flag_type = find_flag_type(existing_payloads)
    for payload in added_payloads:
        if flag_type and (new_type := find_flag_type([*existing_payloads, payload])) != flag_type:
            advice = "; to allow fractions, also send the other payloads as 10.0 and so on" * (
                new_type == "float"
            )
            raise InvalidInputError(
                f"the new payload is of type {_FLAG_TYPES[type(payload)]} and the others are of type"
                f" {flag_type}, so code that reads them with one type would fail{advice}",
                field="variants",
            )


def compute_flag_values(
    variant_ids: Sequence[str], payloads: Sequence[JsonValue], initial_count: int
) -> list[JsonValue]:
    """Return each variant's value, or None where the caller's default applies.

    The first `initial_count` variants are those that the experiment started with. Without a payload among
    them, callers have read variant ids, so a later payload is used only if it is a string too.
    """
    if all(payload is None for payload in payloads[:initial_count]):
        return [
            payload if isinstance(payload, str) else variant_id
            for variant_id, payload in zip(variant_ids, payloads, strict=True)
        ]
    flag_type = find_flag_type(payloads)
    if flag_type is None:
        return list(variant_ids)
    if flag_type == "float":
        return [float(payload) if isinstance(payload, int) else payload for payload in payloads]
    return list(payloads)


def build_substitute_value(values: Sequence[JsonValue]) -> JsonValue:
    """Return the value for a variant without one: `{}` among objects, or the boolean that no variant has.

    Otherwise return None. A page would use 0, "" or [] as a price, a label or a list, whereas a provider that
    gets no value returns the caller's default, even if it also reports an error.
    """
    stated_values = [value for value in values if value is not None]
    if all(isinstance(value, dict) for value in stated_values):
        return {}
    value = stated_values[0]
    return not value if isinstance(value, bool) and (not value) not in stated_values else None
