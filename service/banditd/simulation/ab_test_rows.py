"""Decide which rows of a past A/B test may be added up: no total rows, and one metric of one test."""

import re
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from banditd.csv_input.column import Column, fold_text
from banditd.csv_input.column_names import split_words
from banditd.csv_input.errors import CsvInputError
from banditd.csv_input.numbers import parse_number
from banditd.csv_input.times import parse_time
from banditd.learning.totals import Floats

MAX_VALUES_IN_MESSAGE = 8
MIN_SHARE_OF_NAMED_TOTAL = 0.8
"""A total of unique visitors can be lower than the sum of its rows."""

_CONTROL_PATTERN = re.compile(r"(?:control|ctrl|original|baseline|kontroll\w*)\b.*")
_TOTAL_WORDS = frozenset(
    split_words(
        "all alle any both combined gesamt gesamtergebnis insgesamt overall subtotal sum summe totaal"
        " total totale totals"
    )
)
_MEAN_LABELS = frozenset(("average", "avg", "mean", "durchschnitt", "mittelwert"))
_MEASUREMENT_WORDS = frozenset(
    split_words(
        "action event events experiment experiments goal goals kpi measure metric metrics metrik"
        " objective study test tests ziel"
    )
)
"""A column with one of these words in its name tells metrics or tests apart."""
_PARTITION_WORDS = frozenset(
    split_words(
        "age at audience browser channel city cohort country date datum day device gender geo hour land"
        " language locale market medium month os period plan platform referrer region segment source state"
        " time timestamp visitor week weekday woche year"
    )
)
"""A column with one of these words in its name divides the visitors of one test."""


def is_control_name(variant_id: str) -> bool:
    return _CONTROL_PATTERN.fullmatch(fold_text(variant_id.replace("_", " "))) is not None


def find_total_rows(variants: Column, other_columns: Iterable[Column], counts: Floats) -> NDArray[np.bool_]:
    """Return whether each row repeats other rows as their total. `counts` is [row, (visitors, conversions)].

    A total over the variants has its label in `variants`, and is recognized under any name. A variant's total
    over days or segments must be named as one, since two segments can add up to a third by chance.
    """
    is_total = np.zeros(len(counts), dtype=bool)
    for column in other_columns:
        if "" in column.texts or any(map(_is_total_name, column.texts)):
            for rows in _group_rows(variants.codes, ~is_total):
                is_total[rows] = _match_named_totals(column, rows, counts)
    rows = np.flatnonzero(~is_total)
    is_total[rows] = _match_named_totals(variants, rows, counts)

    sums = _sum_by_code(variants.codes, counts * ~is_total[:, None])
    if np.count_nonzero(sums[:, 0]) >= 3:
        # A table may have its total twice, above and below the variants.
        copy_counts = (sums[:, None] == sums).all(axis=2).sum(axis=1)
        is_sum = ((copy_counts[:, None] + 1) * sums == sums.sum(axis=0)).all(axis=1)
        is_sum &= np.count_nonzero(sums[:, 0]) - copy_counts >= 2
        is_total |= is_sum[variants.codes] & ~variants.match_texts(is_control_name)
    return is_total


def check_single_measurement(
    key_columns: Sequence[Column],
    other_columns: Collection[Column],
    summed_columns: Collection[Column],
    max_repeated_share: float = 0,
) -> None:
    """Raise CsvInputError if one of `other_columns` may tell several metrics or tests apart.

    `key_columns` identify a row of a single measurement: the variant, and the unit if there is one. A column
    is suspect if its name says so. If more than `max_repeated_share` of the rows repeat a key, so is one that
    distinguishes rows of the same key, time and segment. `summed_columns` are known to be harmless.
    """
    partitions, unknown_columns = [*key_columns, *summed_columns], []
    for column in other_columns:
        words = split_words(column.name)
        if len(column.texts) - ("" in column.texts) < 2:
            continue
        if _PARTITION_WORDS.intersection(words[-1:]):
            partitions.append(column)
        elif _MEASUREMENT_WORDS.intersection(words) and _names_category(column, words, key_columns[0]):
            raise _build_measurement_error(column, "tells different metrics or tests apart")
        elif _PARTITION_WORDS.intersection(words):
            partitions.append(column)
        else:
            unknown_columns.append(column)
    row_count = len(key_columns[0].codes)
    if not unknown_columns or 1 - _count_combinations(key_columns) / row_count <= max_repeated_share:
        return
    partitions += [column for column in unknown_columns if all(map(parse_time, filter(None, column.texts)))]
    combination_count = _count_combinations(partitions)
    for column in unknown_columns:
        if (
            _is_shared_by_variants(column, key_columns[0])
            and (not _is_numeric(column) or (not max_repeated_share and _is_crossed(column, key_columns[0])))
            and _count_combinations([*partitions, column]) > combination_count
        ):
            raise _build_measurement_error(column, "may tell different metrics or tests apart")


def _is_total_name(text: str) -> bool:
    return not _TOTAL_WORDS.isdisjoint(split_words(text))


def _sum_by_code(codes: NDArray[np.integer], counts: Floats) -> Floats:
    return np.stack([np.bincount(codes, values) for values in counts.T], axis=1).astype(float)


def _match_named_totals(column: Column, rows: NDArray[np.intp], counts: Floats) -> NDArray[np.bool_]:
    """Return whether each of `rows` has a text in `column`, or none, that labels a total of the others."""
    codes, indexes = np.unique(column.codes[rows], return_inverse=True)
    sums = _sum_by_code(indexes, counts[rows])
    texts = [fold_text(column.texts[code]) for code in codes]
    is_named = np.array([_is_total_name(text) for text in texts], dtype=bool)
    is_mean = np.array([text in _MEAN_LABELS for text in texts], dtype=bool)
    is_empty = np.array([not text for text in texts], dtype=bool)
    parts = sums[~(is_named | is_mean | is_empty)]
    is_total = np.zeros(len(codes), dtype=bool)
    if len(parts) >= 2:
        # Conversions that the parts lack must come from visitors that they lack, unlike those of "show all".
        is_larger = sums > parts.sum(axis=0)
        is_near = (sums >= MIN_SHARE_OF_NAMED_TOTAL * parts.sum(axis=0)).all(axis=1)
        is_total |= is_named & is_near & (is_larger[:, 0] | ~is_larger[:, 1])
        is_total |= is_mean & (abs(sums - parts.mean(axis=0)) < 1).all(axis=1)
        is_total |= is_empty & (sums == parts.sum(axis=0)).all(axis=1)
    # A subtotal, such as "blue Total", equals the rows of one other label.
    sums_by_label = dict(zip(texts, sums.tolist(), strict=True))
    for index in np.flatnonzero(is_named):
        words = [word for word in texts[index].split() if word not in _TOTAL_WORDS]
        subject_sums = [sums_by_label.get(" ".join(words))] if words else parts.tolist()
        is_total[index] |= len(words) < len(texts[index].split()) and sums[index].tolist() in subject_sums
    is_total_row: NDArray[np.bool_] = is_total[indexes]
    return is_total_row


def _group_rows(codes: NDArray[np.integer], is_included: NDArray[np.bool_]) -> list[NDArray[np.intp]]:
    """Return the indexes of the included rows, for each distinct code."""
    rows = np.flatnonzero(is_included)
    rows = rows[np.argsort(codes[rows], kind="stable")]
    return np.split(rows, np.flatnonzero(np.diff(codes[rows])) + 1)


def _count_combinations(columns: Sequence[Column]) -> int:
    """Return the number of distinct rows of `columns`."""
    indexes = np.zeros(len(columns[0].codes), dtype=np.int64)
    for column in columns:
        _, indexes = np.unique(indexes * len(column.texts) + column.codes, return_inverse=True)
    return int(indexes.max()) + 1


def _names_category(column: Column, words: list[str], variants: Column) -> bool:
    """Return whether a column such as `test` labels rows, unlike `test_score` or an id of each row."""
    is_identifier = words[-1] in {"id", "key", "name", "no", "nr", "number", "experiment", "test", "study"}
    if words[-2:] == ["event", "id"] or (_is_numeric(column) and not is_identifier):
        return False
    # A column such as `test_group` may only restate the variant.
    return _count_combinations([column, variants]) > len(column.texts)


def _is_shared_by_variants(column: Column, variants: Column) -> bool:
    """Return whether a text occurs with several variants, as a category does and a remark does not."""
    is_filled = column.is_filled
    pairs = column.codes[is_filled].astype(np.int64) * len(variants.texts) + variants.codes[is_filled]
    return len(np.unique(pairs)) > len(np.unique(column.codes[is_filled]))


def _is_crossed(column: Column, variants: Column) -> bool:
    """Return whether each text occurs with each variant, like a numbered step but unlike a rate."""
    return _count_combinations([column, variants]) == len(column.texts) * len(variants.texts)


def _is_number(text: str) -> bool:
    return parse_number(text, ".") is not None or parse_number(text, ",") is not None


def _is_numeric(column: Column) -> bool:
    return all(map(_is_number, filter(None, column.texts)))


def _build_measurement_error(column: Column, cause: str) -> CsvInputError:
    values = ", ".join(text[:40] for text in column.texts[:MAX_VALUES_IN_MESSAGE])
    return CsvInputError(
        f"the column {column.name!r} ({values}) {cause}, so its rows are not added up. Select one with"
        f" --where {f'{column.name}={column.texts[0]}'!r}, or add them up with --sum-over {column.name!r}"
    )
