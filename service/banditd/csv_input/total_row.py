"""Drop the row of totals that a spreadsheet adds to a table with one row per event."""

import numpy as np

from banditd.csv_input.column import Column


def drop_total_row(columns: dict[str, Column], label_name: str, value_name: str) -> dict[str, Column]:
    """Return `columns` without a row whose label is unique or empty, and whose value is the others' sum."""
    labels = columns[label_name]
    is_candidate = (np.bincount(labels.codes)[labels.codes] == 1) | ~labels.is_filled
    if len(labels.texts) < 3 or not is_candidate.any():
        return columns
    values = np.nan_to_num(columns[value_name].parse_numbers())
    # With a total of 0 or 1, the only row of a real label could match by chance.
    is_total = is_candidate & np.isclose(2 * values, values.sum()) & ((values > 1) | ~labels.is_filled)
    if np.count_nonzero(is_total) != 1:
        return columns
    return {name: column.select_rows(~is_total) for name, column in columns.items()}
