"""Find the header row and the delimiter of a CSV file, and match its cells to the requested columns."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from banditd.csv_input.column_names import Synonyms, simplify_name
from banditd.csv_input.errors import CsvInputError, MissingColumnError
from banditd.csv_input.numbers import parse_number

DELIMITERS = ",;\t|"

type NumberedRows = Iterator[tuple[int, list[str]]]
"""Pairs of a 1-based row number, as a spreadsheet shows it, and the row's cells."""


class Header(NamedTuple):
    delimiter: str
    row_number: int
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [normalize_column_name(cell) for cell in self.cells]

    @property
    def column_count(self) -> int:
        """The number of cells up to the last one with a name."""
        return max(index for index, name in enumerate(self.cells) if name.strip()) + 1

    def find_indexes(self, name: str, synonyms: Synonyms) -> list[int]:
        """Return the indexes of the cells that equal `name`, or else of the most preferred synonyms."""
        if indexes := [index for index, other in enumerate(self.names) if other == name]:
            return indexes
        simple_names = [simplify_name(cell) for cell in self.cells]
        for group in synonyms:
            if indexes := [index for index, other in enumerate(simple_names) if other in group]:
                return indexes
        return []


@lru_cache(maxsize=16_384)
def normalize_column_name(name: str) -> str:
    """Case-fold `name`, and replace each run of spaces, hyphens and underscores with one underscore."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def parse_rows(lines: Iterable[str], delimiter: str) -> NumberedRows:
    return enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), start=1)


def find_header(first_lines: list[str], synonyms_by_name: Mapping[str, Synonyms]) -> Header:
    """Return the first row, and its delimiter, that is most like a header with these columns."""

    def score_candidate(candidate: Header) -> tuple[bool, int, bool, int]:
        match_count = sum(bool(candidate.find_indexes(*item)) for item in synonyms_by_name.items())
        has_numbers = any(parse_number(cell, ".") is not None for cell in candidate.cells)
        is_table_row = sum(map(bool, candidate.cells)) > 1
        # A data cell such as "purchase" can equal a synonym, so one match beside a number counts as none.
        score = match_count if match_count > 1 or not has_numbers else 0
        return is_table_row, score, not has_numbers, candidate.column_count

    candidates = [
        Header(delimiter, row_number, cells)
        for delimiter in DELIMITERS
        for row_number, cells in parse_rows(first_lines, delimiter)
        if "".join(cells).strip()
    ]
    if not candidates:
        raise CsvInputError("the file is empty")
    return max(candidates, key=score_candidate)


def match_columns(
    header: Header, synonyms_by_name: Mapping[str, Synonyms], required_names: Sequence[str]
) -> dict[str, int]:
    """Return the index of each column that the header has. A cell matches at most one name."""
    location = f"the header in row {header.row_number}"
    column_indexes: dict[str, int] = {}
    # An exact name takes its cell before a synonym can.
    for name in sorted(synonyms_by_name, key=lambda name: name not in header.names):
        free_cells = [
            "" if index in column_indexes.values() else cell for index, cell in enumerate(header.cells)
        ]
        indexes = header._replace(cells=free_cells).find_indexes(name, synonyms_by_name[name])
        if len(indexes) > 1 and name in header.names:
            raise CsvInputError(f"{location} has the column {name!r} twice")
        if len(indexes) > 1:
            candidates = " and ".join(repr(header.cells[index]) for index in indexes)
            raise MissingColumnError(f"{location} has several columns that could be {name!r}: {candidates}")
        if indexes:
            column_indexes[name] = indexes[0]
    if missing_names := [name for name in required_names if name not in column_indexes]:
        raise build_missing_column_error(header, missing_names)
    return column_indexes


def build_missing_column_error(header: Header, missing_names: Sequence[str]) -> MissingColumnError:
    missing_text = " or ".join(map(repr, missing_names))
    actual_text = ", ".join(filter(None, header.cells))[:300]
    return MissingColumnError(
        f"the header in row {header.row_number} has no column {missing_text}; its columns are: {actual_text}"
    )
