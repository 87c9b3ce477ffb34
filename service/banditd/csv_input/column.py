"""A column of a CSV file, and its conversion to numbers, times and categories."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from banditd.csv_input.errors import CsvInputError
from banditd.csv_input.header import Header
from banditd.csv_input.numbers import parse_count, parse_number
from banditd.csv_input.times import has_ambiguous_date, parse_time

type CellParser = Callable[[str], float | None]


def fold_text(text: str) -> str:
    """Return `text` without differences of letter case, spacing or character width."""
    return " ".join(normalize("NFKC", text).casefold().split())


@dataclass(frozen=True)
class Column:
    """A dictionary-encoded column: the cell at index `i` is `texts[codes[i]]`."""

    name: str
    texts: list[str]
    """The distinct cell texts, in order of first occurrence."""
    codes: NDArray[np.integer]
    row_numbers: NDArray[np.int64]
    """The 1-based row number of each cell, as a spreadsheet shows it."""
    header: Header

    @property
    def is_filled(self) -> NDArray[np.bool_]:
        """Whether each cell is non-empty."""
        empty_code = self.texts.index("") if "" in self.texts else -1
        is_filled: NDArray[np.bool_] = self.codes != empty_code
        return is_filled

    def check_cells(self, is_valid: NDArray[np.bool_], message: str) -> None:
        """Raise CsvInputError for the first cell where `is_valid` is false. `message` follows its text."""
        if not is_valid.all():
            index = is_valid.argmin()
            text = self.texts[self.codes[index]]
            cell = repr(text[:60]) if text else "an empty cell"
            raise CsvInputError(f"row {self.row_numbers[index]}, column {self.name!r}: {cell} {message}")

    def parse_cells(self, parser: CellParser, message: str) -> NDArray[np.float64]:
        """Apply `parser` to every cell. Raise CsvInputError with `message` unless all results are finite."""
        values = self._map_cells(parser)
        self.check_cells(np.isfinite(values), message)
        return values

    def parse_counts(self) -> NDArray[np.float64]:
        return self.parse_cells(parse_count, "is not a non-negative integer")

    def parse_numbers(self) -> NDArray[np.float64]:
        """Return each cell's number, or NaN for an empty cell.

        The decimal mark, a point or a comma, is detected once for the whole column. A column that is
        valid with both marks and has different values under them is rejected as ambiguous.
        """
        is_empty = ~self.is_filled
        point_values = self._map_cells(lambda text: parse_number(text, "."))
        is_valid_with_point = np.isfinite(point_values) | is_empty
        if is_valid_with_point.all() and self.header.delimiter == "," and "," not in "".join(self.texts):
            return point_values
        comma_values = self._map_cells(lambda text: parse_number(text, ","))
        is_valid_with_comma = np.isfinite(comma_values) | is_empty
        self.check_cells(is_valid_with_point | is_valid_with_comma, "is not a number")
        if is_valid_with_point.all() and is_valid_with_comma.all():
            self.check_cells(
                (point_values == comma_values) | is_empty,
                "has an ambiguous separator: append a 0 if it is a decimal, or remove a thousands separator",
            )
        if is_valid_with_point.sum() >= is_valid_with_comma.sum():
            values, is_valid = point_values, is_valid_with_point
        else:
            values, is_valid = comma_values, is_valid_with_comma
        self.check_cells(is_valid, "has a different decimal mark from the rest of the column")
        return values

    def parse_times(self) -> NDArray[np.float64]:
        """Return each cell's time in Unix seconds. A time without a zone is UTC.

        The order of day and month is detected once for the whole column. A column that is valid in both
        orders and has different values under them is rejected as ambiguous.
        """
        day_first_times = self._map_cells(partial(parse_time, is_day_first=True))
        if np.isfinite(day_first_times).all() and not any(map(has_ambiguous_date, self.texts)):
            return day_first_times
        month_first_times = self._map_cells(partial(parse_time, is_day_first=False))
        is_valid_day_first = np.isfinite(day_first_times)
        is_valid_month_first = np.isfinite(month_first_times)
        self.check_cells(
            is_valid_day_first | is_valid_month_first, "is not a time such as 2026-03-01T09:30:00Z"
        )
        if is_valid_day_first.all() and is_valid_month_first.all():
            self.check_cells(
                day_first_times == month_first_times,
                "can be read with the day or the month first: write dates as 2026-03-01",
            )
        times = max(day_first_times, month_first_times, key=lambda times: int(np.isfinite(times).sum()))
        self.check_cells(np.isfinite(times), "has another order of day and month than the rest of the column")
        return times

    def merge_letter_case(self) -> Self:
        """Merge the texts that differ only in letter case or spacing, under their first spelling."""
        folded_texts = [fold_text(text) for text in self.texts]
        spellings: dict[str, str] = {}
        for folded_text, text in zip(folded_texts, self.texts, strict=True):
            spellings.setdefault(folded_text, text)
        code_by_text = {folded_text: code for code, folded_text in enumerate(spellings)}
        new_codes = np.array([code_by_text[folded_text] for folded_text in folded_texts])
        return replace(self, texts=list(spellings.values()), codes=new_codes[self.codes])

    def select_rows(self, is_selected: NDArray[np.bool_]) -> Self:
        """Return the selected cells as a column, without the texts that occur only in the others."""
        used_codes, codes = np.unique(self.codes[is_selected], return_inverse=True)
        texts = [self.texts[code] for code in used_codes.tolist()]
        return replace(self, texts=texts, codes=codes, row_numbers=self.row_numbers[is_selected])

    def match_texts(self, predicate: Callable[[str], object]) -> NDArray[np.bool_]:
        """Return whether each cell satisfies `predicate`, which is called once per distinct text."""
        is_match: NDArray[np.bool_] = np.array([bool(predicate(text)) for text in self.texts])[self.codes]
        return is_match

    def _map_cells(self, parser: CellParser) -> NDArray[np.float64]:
        """Call `parser` once per distinct text, and return one value per cell. None becomes NaN."""
        values: NDArray[np.float64] = np.array([parser(text) for text in self.texts], dtype=float)[self.codes]
        return values
