"""Build a world from the results of a past A/B test, to estimate what a bandit would have earned."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from banditd.csv_input import column_names
from banditd.csv_input.column import Column, fold_text
from banditd.csv_input.column_names import Synonyms, simplify_name
from banditd.csv_input.errors import CsvInputError
from banditd.csv_input.header import build_missing_column_error, normalize_column_name
from banditd.csv_input.reader import read_columns
from banditd.csv_input.total_row import drop_total_row
from banditd.learning.design import MAX_VARIANTS
from banditd.learning.totals import Floats
from banditd.simulation.ab_test_rows import (
    MAX_VALUES_IN_MESSAGE,
    check_single_measurement,
    find_total_rows,
    is_control_name,
)
from banditd.simulation.world import World

type _NoteCallback = Callable[[str], object]

MAX_REPEATED_UNIT_SHARE = 0.4
"""Most files have a few repeated users. With a row per user and metric, at least half of the rows are."""

_REWARD_NAMES = (*column_names.CONVERSIONS, *column_names.AMOUNTS, *column_names.SCORES)


def past_test(
    path: Path | str | BinaryIO,
    *,
    variant: str | None = None,
    reward: str | None = None,
    visitors: str | None = None,
    where: Mapping[str, str] | None = None,
    sum_over: Sequence[str] = (),
    on_note: _NoteCallback = lambda _: None,
) -> World:
    """Read a CSV file with a row per variant or per user, and return a world with its observed means.

    `variant`, `reward` and `visitors` name columns that have none of the usual names. `where` selects the
    rows that have a value in a column. Rows of the same variant, such as one per day, are summed, unless
    they may be of different metrics or tests and that column is not in `sum_over`. `on_note` receives a
    sentence for each choice that the file left open.
    """
    synonyms: dict[str, Synonyms] = {}
    variant_name = _request_column(synonyms, variant, "variant", column_names.VARIANT)
    reward_name = _request_column(synonyms, reward, "conversions", _REWARD_NAMES)
    visitors_name = _request_column(synonyms, visitors, "visitors", column_names.VISITORS)
    synonyms |= {"unit_id": column_names.UNIT}
    required_names = [variant_name, reward_name, *filter(None, [visitors]), *(where or ()), *sum_over]
    columns = read_columns(path, required_names, lambda _: True, synonyms=synonyms)
    if variant_name == reward_name or visitors_name in (variant_name, reward_name):
        raise CsvInputError("the variant, the reward and the visitors must be in different columns")
    for name, value in (where or {}).items():
        is_selected = _match_value(columns[normalize_column_name(name)], value)
        columns = {key: column.select_rows(is_selected) for key, column in columns.items()}

    spelling_count = len(columns[variant_name].texts)
    columns[variant_name] = columns[variant_name].merge_letter_case()
    if len(columns[variant_name].texts) < spelling_count:
        on_note("Variant names that differ only in letter case or spacing count as one variant.")
    visitor_counts = columns.pop(visitors_name, None)
    is_ambiguous = visitor_counts and not visitors and _has_name(visitor_counts, column_names.VISITORS[-1:])
    if is_ambiguous and ("unit_id" in columns or _has_unit_conversions(columns[reward_name])):
        visitor_counts = None
    if not (visitor_counts or "unit_id" in columns):
        visitor_counts = _pop_views(columns, columns[reward_name])
    if not visitor_counts:
        columns = drop_total_row(columns, variant_name, reward_name)
    variants, rewards, units = (
        columns.pop(variant_name),
        columns.pop(reward_name),
        columns.pop("unit_id", None),
    )
    if len(variants.texts) > 2 * MAX_VARIANTS + 1:  # Each variant may have a subtotal.
        raise CsvInputError(
            f"the column {variants.name!r} has {len(variants.texts):,} different values,"
            f" and a test may have {MAX_VARIANTS} variants"
        )
    summed_columns = [
        column for name in sum_over if (column := columns.pop(normalize_column_name(name), None))
    ]
    if visitor_counts:
        return _read_summary(variants, visitor_counts, rewards, [*columns.values()], summed_columns, on_note)
    variants.check_cells(variants.is_filled, "is not a variant name")
    if units:
        check_single_measurement([variants, units], columns.values(), summed_columns, MAX_REPEATED_UNIT_SHARE)
    else:  # Without an id, each row is another visitor.
        check_single_measurement([variants], columns.values(), summed_columns, max_repeated_share=1)
    values = _parse_unit_rewards(rewards)
    is_count = _has_name(rewards, column_names.CONVERSIONS[1:]) and values.max() > 1
    if len(values) == len(variants.texts) or (is_count and not (units or reward)):
        raise build_missing_column_error(variants.header, ["visitors"])
    on_note(
        f"Read one row per visitor, with the variant in {variants.name!r} and the reward in {rewards.name!r}."
    )
    codes = variants.codes
    if units:
        codes, values = _merge_repeated_units(variants, units, values, on_note)
    return _build_unit_world(variants.texts, codes, values, _has_name(rewards, column_names.AMOUNTS))


def _request_column(
    synonyms: dict[str, Synonyms], given_name: str | None, default_name: str, usual_names: Synonyms
) -> str:
    """Return the key of a column in the result of `read_columns`, and add its synonyms if it has any."""
    if given_name:
        return normalize_column_name(given_name)
    synonyms[default_name] = usual_names
    return default_name


def _has_name(column: Column, synonyms: Synonyms) -> bool:
    return any(simplify_name(column.name) in group for group in synonyms)


def _match_value(column: Column, value: str) -> NDArray[np.bool_]:
    is_match = column.match_texts(lambda text: fold_text(text) == fold_text(value))
    if not is_match.any():
        values = ", ".join(column.texts[:MAX_VALUES_IN_MESSAGE])
        raise CsvInputError(f"no row has {value!r} in the column {column.name!r}; its values are: {values}")
    return is_match


def _has_unit_conversions(rewards: Column) -> bool:
    return len(rewards.texts) <= 2 and len(rewards.codes) > 2 and bool(rewards.parse_numbers().max() <= 1)


def _pop_views(columns: dict[str, Column], rewards: Column) -> Column | None:
    """Remove and return the column of sessions or impressions, unless the rows are of single visitors."""
    if _has_unit_conversions(rewards):
        return None
    for group in column_names.VIEWS:
        for key, column in columns.items():
            if _has_name(column, (group,)):
                return columns.pop(key)
    return None


def _read_summary(
    variants: Column,
    visitors: Column,
    conversions: Column,
    other_columns: list[Column],
    summed_columns: list[Column],
    on_note: _NoteCallback,
) -> World:
    counts = np.stack([visitors.parse_counts(), conversions.parse_counts()], axis=1)
    is_total = find_total_rows(variants, [*other_columns, *summed_columns], counts)
    variants.check_cells(variants.is_filled | is_total, "is not a variant name")
    total_row_numbers = variants.row_numbers[is_total]
    variants = variants.select_rows(~is_total)
    check_single_measurement(
        [variants],
        [column.select_rows(~is_total) for column in other_columns],
        [column.select_rows(~is_total) for column in summed_columns],
    )
    conversions.check_cells((counts[:, 1] <= counts[:, 0]) | is_total, "is more than that row's visitors")
    if (visitors.name.casefold(), conversions.name.casefold()) != ("visitors", "conversions"):
        on_note(f"Read the visitors from {visitors.name!r}, and the conversions from {conversions.name!r}.")
    if len(total_row_numbers):
        row_text = ", ".join(map(str, total_row_numbers[:MAX_VALUES_IN_MESSAGE]))
        suffix = ", …" * (len(total_row_numbers) > MAX_VALUES_IN_MESSAGE)
        on_note(f"Left out as a total of other rows: row {row_text}{suffix}.")
    if len(variants.codes) > len(variants.texts):
        on_note(f"Added up {len(variants.codes):,} rows of {len(variants.texts)} variants as one test.")

    visitor_counts, conversion_counts = (np.bincount(variants.codes, row) for row in counts[~is_total].T)
    if not visitor_counts.all():
        variant_id = variants.texts[visitor_counts.argmin()]
        raise CsvInputError(f"variant {variant_id!r} had no visitors, so its conversion rate is undefined")
    return _build_world(variants.texts, visitor_counts, conversion_counts / visitor_counts)


def _parse_unit_rewards(column: Column) -> Floats:
    """Return each row's reward. An empty cell is 0 in a column of conversions or amounts that has no 0."""
    values = column.parse_numbers()
    filled_values = values[column.is_filled]
    if not (filled_values.all() and (_has_name(column, column_names.AMOUNTS) or (filled_values == 1).all())):
        column.check_cells(column.is_filled, "could be 0 or unknown: write 0, or delete the row")
    return np.nan_to_num(values)


def _merge_repeated_units(
    variants: Column, units: Column, values: Floats, on_note: _NoteCallback
) -> tuple[NDArray[np.integer], Floats]:
    """Return the variant code and the reward of each unit: its total, or for conversions its maximum."""
    if len(units.texts) == len(values):
        return variants.codes, values
    # A row without an id is a unit of its own.
    unit_codes = np.where(units.is_filled, units.codes, len(units.texts) + np.arange(len(values)))
    pairs, indexes = np.unique(unit_codes * len(variants.texts) + variants.codes, return_inverse=True)
    if merged_count := len(values) - len(pairs):
        on_note(
            f"Rows that repeat a {units.name!r} in its variant, and count as one visitor: {merged_count:,}."
        )
    totals = np.bincount(indexes, values).astype(float)
    return pairs % len(variants.texts), totals.clip(max=1) if _is_binary(values) else totals


def _is_binary(values: Floats) -> bool:
    return bool(np.isin(values, (0, 1)).all())


def _build_unit_world(names: list[str], codes: NDArray[np.integer], values: Floats, is_money: bool) -> World:
    """Return a world of conversions, of amounts if the lowest reward is 0, or else of scores."""
    # The order of such rows is arbitrary, so it must not decide which variant is the control.
    sorted_names = sorted(names, key=fold_text)
    codes = np.array([sorted_names.index(name) for name in names])[codes]
    counts = np.bincount(codes)
    means = np.bincount(codes, values) / counts
    if _is_binary(values):
        return _build_world(sorted_names, counts, means)
    if values.min() < 0 or (values.all() and not is_money):
        variance = ((values - means[codes]) ** 2).sum() / max(1, len(values) - len(names))
        return _build_world(sorted_names, counts, means, noise=float(np.sqrt(variance)))
    is_order = values > 0
    rates = np.bincount(codes, is_order) / counts
    mean_order = values[is_order].mean()
    sizes = np.divide(means, rates * mean_order, out=np.ones(len(names)), where=rates > 0)
    orders = np.sort(values[is_order] / sizes[codes[is_order]])
    return _build_world(sorted_names, counts, rates, order_sizes=sizes, orders=orders)


def _build_world(
    names: list[str],
    visitor_counts: NDArray[Any],
    rates: NDArray[Any],
    order_sizes: Floats | None = None,
    **options: Any,
) -> World:
    """Return the world, with a variant that is named as the control first."""
    if len(names) < 2:
        raise CsvInputError(f"a test needs at least 2 variants, and the file has only {names[0]!r}")
    order = sorted(range(len(names)), key=lambda index: not is_control_name(names[index]))
    total_visitors = int(visitor_counts.sum())
    return World(
        rates=rates[order].tolist(),
        names=[names[index] for index in order],
        order_sizes=None if order_sizes is None else order_sizes[order].tolist(),
        visitors=total_visitors,
        steps=min(total_visitors, World.steps),
        **options,
    )
