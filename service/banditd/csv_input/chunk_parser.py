"""Parse a column chunk by chunk, with the date order and the decimal mark that hold for the whole file."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from banditd.csv_input.column import Column
from banditd.csv_input.numbers import parse_number
from banditd.csv_input.times import has_ambiguous_date, parse_time


class ChunkParser:
    """Pass every chunk of one column to `scan_chunk`, and then each to `parse_chunk`.

    The scan keeps one cell that settles the format, such as 31/01/2026, and every chunk is parsed with it.
    """

    def __init__(self, kind: Literal["time", "number"]) -> None:
        self._settles_format: Callable[[str], bool] = (
            _settles_date_order if kind == "time" else _settles_decimal_mark
        )
        self._parse_column = Column.parse_times if kind == "time" else Column.parse_numbers
        self._example: tuple[str, int] | None = None
        """(text, row number)"""

    def scan_chunk(self, column: Column) -> None:
        if self._example is None and (is_match := column.match_texts(self._settles_format)).any():
            index = is_match.argmax()
            self._example = column.texts[column.codes[index]], column.row_numbers[index]

    def parse_chunk(self, column: Column) -> NDArray[np.float64]:
        """Return each cell's number or Unix time, or NaN for an empty cell."""
        values, is_filled = np.full(len(column.codes), np.nan), column.is_filled
        if not is_filled.any():
            return values
        column = column.select_rows(is_filled)
        cell_count = len(column.codes)
        if self._example:
            text, row_number = self._example
            column = replace(
                column,
                texts=[*column.texts, text],
                codes=np.append(column.codes, len(column.texts)),
                row_numbers=np.append(column.row_numbers, row_number),
            )
        values[is_filled] = self._parse_column(column)[:cell_count]
        return values


def _settles_date_order(text: str) -> bool:
    return has_ambiguous_date(text) and (parse_time(text, True) is None) != (parse_time(text, False) is None)


def _settles_decimal_mark(text: str) -> bool:
    return (parse_number(text, ".") is None) != (parse_number(text, ",") is None)
