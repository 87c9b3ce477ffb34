"""The columns of an import file, under their usual names."""

from collections.abc import Collection

from banditd.csv_input import column_names
from banditd.csv_input.column_names import Synonyms, define_synonyms

_CONVERSION_TIME = define_synonyms(
    "occurredat convertedat conversiontime conversiondate purchasedat purchasetime purchasedate",
    "orderedat ordertime orderdate paidat processedat",
)
_EVENT_ID = define_synonyms("eventid", "orderid transactionid", "order")
_CURRENCY = define_synonyms("currency currencycode")
_CONVERSIONS = column_names.CONVERSIONS[:3]
"""Clicks are omitted, since they are seldom the goal of a file that also has other outcomes."""
_REWARD_COLUMNS = {
    "binary": _CONVERSIONS + column_names.AMOUNTS,
    "amount": _CONVERSIONS[:1] + column_names.AMOUNTS + define_synonyms("total totalprice price"),
    "score": _CONVERSIONS[:1] + column_names.SCORES + define_synonyms("value"),
}


def list_columns(reward_types: Collection[str], *, is_rewards_file: bool) -> dict[str, Synonyms]:
    """Return the synonyms of each field's column, for experiments with these types of reward."""
    reward_groups = (groups for name, groups in _REWARD_COLUMNS.items() if name in reward_types)
    columns = {
        "experiment": column_names.EXPERIMENT,
        "unit_id": column_names.UNIT,
        "reward": sum(reward_groups, ()),
        "occurred_at": _CONVERSION_TIME,
        "event_id": _EVENT_ID[1:],
        "currency": _CURRENCY,
    }
    if is_rewards_file:
        return columns | {
            "occurred_at": _CONVERSION_TIME + column_names.TIME[1:],
            "event_id": _EVENT_ID,
            "goal": (),
        }
    return columns | {
        "variant": column_names.VARIANT,
        "decided_at": column_names.TIME + define_synonyms("firstexposure firstseen firstseenat exposuredate"),
        "probability": column_names.PROBABILITY,
    }
