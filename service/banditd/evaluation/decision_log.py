"""Read a log of decisions, each with its variant, probability, reward and context, from a CSV file."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np
from numpy.typing import NDArray

from banditd.csv_input import column_names
from banditd.csv_input.column import Column
from banditd.csv_input.errors import CsvInputError
from banditd.csv_input.header import normalize_column_name
from banditd.csv_input.reader import read_columns
from banditd.csv_input.times import convert_to_unix_seconds
from banditd.csv_input.total_row import drop_total_row
from banditd.learning.totals import Floats

Indexes = NDArray[np.intp]

CONTEXT_PREFIX = "context."
MAX_CELLS = 5_000_000
"""The limit on segments × variants."""
MIN_PROBABILITY = 1e-12
MAX_ABSOLUTE_REWARD = 1e15

_EXPORT_COLUMNS = frozenset(("decision_id", "decided_at", "converted", "closed"))
"""With these columns, a file is the service's own export of decisions."""
_SYNONYMS = {
    "variant": column_names.VARIANT,
    "probability": column_names.PROBABILITY,
    "reward": column_names.CONVERSIONS,
    "decided_at": column_names.TIME,
}


@dataclass(frozen=True)
class Log:
    """Logged decisions. `variant`, `probability`, `reward` and `segment` have one entry per decision."""

    variants: Sequence[str]
    variant: Indexes
    """Indexes into `variants`."""
    probability: Floats
    """The probability with which the logging policy chose the variant."""
    reward: Floats
    """NaN for a missing score."""
    segment: Indexes
    context: dict[str, NDArray[np.str_]]
    """For each attribute, its value by segment index."""
    still_open: int = 0
    """The number of decisions excluded because their reward window is still open."""

    @property
    def observed_rewards(self) -> Floats:
        """The rewards without the missing scores."""
        return self.reward[~np.isnan(self.reward)]

    @property
    def mean_reward(self) -> float | None:
        rewards = self.observed_rewards
        return float(rewards.mean()) if len(rewards) else None

    @property
    def segment_count(self) -> int:
        return int(self.segment.max(initial=0)) + 1


def read_log(
    source: Path | str | BinaryIO,
    *,
    variant: str = "variant",
    probability: str = "probability",
    reward: str = "reward",
    context: Sequence[str] = (),
    time: str = "decided_at",
    since: datetime | None = None,
    empty_reward: Literal["zero", "unknown"] | None = None,
    include_open: bool = False,
) -> Log:
    """Read a CSV log. The defaults match the service's export of decisions.

    `variant`, `probability`, `reward`, `context` and `time` are column names. `context` defaults to every
    `context.*` column. Decisions before `since` are excluded; a time without a zone is UTC.
    `empty_reward` says whether an empty reward cell is 0 or a missing score. In the service's
    export, decisions whose `closed` column is false are excluded unless `include_open` is true.
    """
    required_names = [variant, probability, reward, *context]
    if since:
        required_names.append(time)
    columns = read_columns(
        source,
        required_names,
        is_optional=lambda name: name == "closed" or (not context and name.startswith(CONTEXT_PREFIX)),
        synonyms={name: _SYNONYMS[name] for name in required_names if name in _SYNONYMS},
    )
    variant_name = normalize_column_name(variant)
    is_export = _EXPORT_COLUMNS.issubset(columns[variant_name].header.names)
    if not is_export:  # An experiment's variants may differ only in letter case.
        columns[variant_name] = columns[variant_name].merge_letter_case()
        columns = drop_total_row(columns, variant_name, normalize_column_name(reward))
    variant_column = columns[variant_name]
    variant_column.check_cells(variant_column.is_filled, "is not a variant name")
    probabilities = _parse_probabilities(columns[normalize_column_name(probability)])
    if not empty_reward and is_export:
        empty_reward = "unknown"  # There, an empty reward is a missing score.
    rewards = _parse_rewards(columns[normalize_column_name(reward)], empty_reward)

    is_in_period = np.ones(len(rewards), dtype=bool)
    if since:
        is_in_period = columns[normalize_column_name(time)].parse_times() >= convert_to_unix_seconds(since)
    is_included = is_in_period
    if is_export and not include_open:
        is_included = is_in_period & (columns["closed"].parse_numbers() == 1)

    context_names = [normalize_column_name(name) for name in context]
    if not context_names:
        context_names = [name for name in columns if name.startswith(CONTEXT_PREFIX)]
    context_columns = {name.removeprefix(CONTEXT_PREFIX): columns[name] for name in context_names}
    segment_indexes, segment_values = _encode_segments(context_columns, is_included)
    variant_ids, variant_indexes = _encode_variants(variant_column, is_included)
    log = Log(
        variants=variant_ids,
        variant=variant_indexes,
        probability=probabilities[is_included],
        reward=rewards[is_included],
        segment=segment_indexes,
        context=segment_values,
        still_open=int((is_in_period & ~is_included).sum()),
    )
    if log.segment_count * len(variant_ids) > MAX_CELLS:
        raise CsvInputError(
            f"{log.segment_count:,} segments times {len(variant_ids):,} variants exceeds {MAX_CELLS:,}: "
            "the variant and context columns must contain categories, not ids or measurements"
        )
    return log


def _parse_probabilities(column: Column) -> Floats:
    probabilities = column.parse_numbers()
    is_valid = (probabilities >= MIN_PROBABILITY) & (probabilities <= 1)
    column.check_cells(is_valid, f"is not a probability from {MIN_PROBABILITY:g} to 1")
    return probabilities


def _parse_rewards(column: Column, empty_reward: str | None) -> Floats:
    rewards = column.parse_numbers()
    if empty_reward is None:
        column.check_cells(column.is_filled, "is ambiguous: pass --empty-reward with zero or unknown")
    # The comparison is negated so that NaN, an empty cell, passes.
    is_valid = ~(np.abs(rewards) > MAX_ABSOLUTE_REWARD)
    column.check_cells(is_valid, f"is outside the reward range of ±{MAX_ABSOLUTE_REWARD:g}")
    return np.nan_to_num(rewards) if empty_reward == "zero" else rewards


def _encode_variants(column: Column, is_included: NDArray[np.bool_]) -> tuple[list[str], Indexes]:
    """Return the sorted variant ids that occur in the included rows, and each row's index into them."""
    sorted_ids, sorted_codes = np.unique(np.array(column.texts, dtype=object), return_inverse=True)
    used_codes, variant_indexes = np.unique(sorted_codes[column.codes[is_included]], return_inverse=True)
    return sorted_ids[used_codes].tolist(), variant_indexes


def _encode_segments(
    context_columns: dict[str, Column], is_included: NDArray[np.bool_]
) -> tuple[Indexes, dict[str, NDArray[np.str_]]]:
    """Return each included row's segment index, and each attribute's value by segment index.

    A segment is a combination of attribute values that occurs in the log. Values are case-insensitive,
    and an empty cell is "other".
    """
    segment_indexes = np.zeros(is_included.sum(), dtype=np.intp)
    segment_values: dict[str, NDArray[np.str_]] = {}
    for name, column in context_columns.items():
        folded_texts = np.array([text.casefold() or "other" for text in column.texts], dtype=object)
        values, value_codes = np.unique(folded_texts, return_inverse=True)
        # Pack (segment so far, value) into one integer, and renumber the pairs that occur.
        row_pairs = segment_indexes * len(values) + value_codes[column.codes[is_included]]
        pairs, segment_indexes = np.unique(row_pairs, return_inverse=True)
        parent_segments, value_indexes = np.divmod(pairs, len(values))
        segment_values = {
            attribute: parent_values[parent_segments] for attribute, parent_values in segment_values.items()
        }
        segment_values[name] = values[value_indexes]
    return segment_indexes, segment_values
