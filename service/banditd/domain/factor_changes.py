"""Translate a change of an experiment's factors into the change of its variants."""

import json

from pydantic import JsonValue

from banditd.domain.settings import Change, build_combination_variants, check_factors
from banditd.errors import InvalidInputError
from banditd.learning.factors import add_levels, list_combinations


def expand_factor_change(change: Change, current: dict[str, list[JsonValue]], is_draft: bool) -> Change:
    """Return `change` with all the resulting factors, and with their combinations among its variants.

    A variant that is not a combination can be added too. It shares no evidence with the others.
    """
    other_variants = change.variants or []
    if change.replace_variants and current and change.factors is None:
        # The factors stay if the new list starts with their combinations.
        combination_ids = list(list_combinations(current))
        if [variant.id for variant in other_variants[: len(combination_ids)]] != combination_ids:
            return change.model_copy(update={"factors": {}})
    try:
        factors = add_levels(current, {} if is_draft else change.factors or {})
        if is_draft and change.factors is not None:
            factors = change.factors
        check_factors(factors)
    except ValueError as error:
        raise InvalidInputError(str(error), field="factors") from None
    if not factors:
        return change
    payloads = {name: _encode_payload(levels) for name, levels in list_combinations(factors).items()}
    for variant in other_variants:
        payload = _encode_payload(variant.payload)
        if "payload" in variant.model_fields_set and payloads.get(variant.id, payload) != payload:
            raise InvalidInputError(
                f"the payload of {variant.id!r} follows from its levels, and cannot be set; add a level",
                field="variants",
            )
    if change.factors is None:
        return change
    variants = [*build_combination_variants(factors), *other_variants]
    return change.model_copy(update={"factors": factors, "variants": variants, "replace_variants": is_draft})


def _encode_payload(payload: JsonValue) -> str:
    return json.dumps(payload, sort_keys=True)
