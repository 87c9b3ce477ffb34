"""Parse a target policy such as `orange`, `even` or `device=mobile:orange,blue`."""

import numpy as np
from numpy.typing import NDArray

from banditd.csv_input.column import fold_text
from banditd.csv_input.header import normalize_column_name
from banditd.evaluation.decision_log import CONTEXT_PREFIX, Log
from banditd.learning.totals import Floats

EVEN_SPLIT = "even split"
MAX_VALUES_IN_MESSAGE = 30


class UnsupportedTargetError(Exception):
    """The target is well-formed, but the log has too little data to estimate its reward."""


def compute_target_probabilities(target: str, log: Log) -> Floats:
    """Return the probability that `target` chooses each variant, by [segment, variant].

    `target` is a comma-separated list of rules of the form `conditions:variant`, and the first matching
    rule applies. Conditions are joined by `&`. A rule without conditions matches every segment.
    """
    probabilities = np.zeros((log.segment_count, len(log.variants)))
    is_unassigned = np.ones(log.segment_count, dtype=bool)
    # A variant id may itself contain "," or "=", so an exact id takes precedence over the rule syntax.
    rules = [target] if target in log.variants else target.split(",")
    for rule in rules:
        if "=" in rule and rule not in log.variants:
            conditions, _, choice = rule.partition(":")
        else:
            conditions, choice = "", rule
        is_matched = is_unassigned.copy()
        for condition in filter(None, conditions.split("&")):
            is_matched &= _match_segments(condition, log)
        probabilities[is_matched] = _parse_choice(choice.strip(), log)
        is_unassigned &= ~is_matched
    if is_unassigned.any():
        segment_index = is_unassigned.argmax()
        segment_text = "&".join(f"{name}={values[segment_index]}" for name, values in log.context.items())
        raise ValueError(
            f"the target {target!r} has no variant for {segment_text}: append a rule without conditions"
        )
    return probabilities


def _match_segments(condition: str, log: Log) -> NDArray[np.bool_]:
    """Return whether each segment satisfies `condition`, which has the form `attribute=value`."""
    name, _, value = condition.partition("=")
    segment_values = log.context.get(normalize_column_name(name).removeprefix(CONTEXT_PREFIX))
    if segment_values is None:
        attribute_names = ", ".join(log.context) or "none (name their columns with --context)"
        raise ValueError(f"the log has no attribute {name.strip()!r}; its attributes are: {attribute_names}")
    is_matched: NDArray[np.bool_] = segment_values == value.strip().casefold()
    if not is_matched.any():
        logged_values = ", ".join(sorted(set(segment_values))[:MAX_VALUES_IN_MESSAGE])
        raise ValueError(f"no decision has {condition.strip()}; the logged values are: {logged_values}")
    return is_matched


def _parse_choice(choice: str, log: Log) -> Floats:
    """Return the probability of each variant under `choice`, which is a variant id or the even split."""
    variant_count = len(log.variants)
    matches = [variant for variant in log.variants if fold_text(variant) == fold_text(choice)]
    if choice in matches or len(matches) == 1:
        variant_index = log.variants.index(choice if choice in matches else matches[0])
        return np.eye(1, variant_count, variant_index).ravel()
    if choice in (EVEN_SPLIT, "even"):
        return np.full(variant_count, 1 / variant_count)
    if not choice:
        raise ValueError("a rule of the target names no variant; the format is attribute=value:variant")
    logged_variants = ", ".join(log.variants[:MAX_VALUES_IN_MESSAGE])
    raise UnsupportedTargetError(f"The log never shows {choice!r}. Its variants are: {logged_variants}.")
