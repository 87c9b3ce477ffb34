"""Read named columns from a CSV file, detecting the delimiter and skipping title rows and empty rows."""

import csv
import io
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, count, islice
from pathlib import Path
from typing import BinaryIO
from unicodedata import normalize

import numpy as np

from banditd.csv_input.column import Column
from banditd.csv_input.column_names import Synonyms
from banditd.csv_input.errors import CsvInputError
from banditd.csv_input.header import (
    Header,
    NumberedRows,
    find_header,
    match_columns,
    normalize_column_name,
    parse_rows,
)

MAX_HEADER_SEARCH_LINES = 50
ROWS_PER_CHUNK = 256

# Exports prefix a cell with an apostrophe when a spreadsheet would otherwise run it as a formula.
_ESCAPED_FORMULA_PREFIXES = tuple(f"'{character}" for character in "=+-@\t\r")


def read_columns(
    source: Path | str | BinaryIO,
    required_names: Sequence[str],
    is_optional: Callable[[str], bool] = lambda _: False,
    *,
    synonyms: Mapping[str, Synonyms] | None = None,
) -> dict[str, Column]:
    """Return the required columns, those in `synonyms`, and those whose name satisfies `is_optional`.

    The keys are normalized names. A name in `synonyms` also matches a header cell that is one of its
    synonyms. `source` is a path or a binary file in UTF-8, which is closed afterwards.
    """
    with _open_rows(source, required_names, synonyms) as (header, column_indexes, rows):
        for index, name in enumerate(header.names):
            if name and index not in column_indexes.values() and is_optional(name):
                column_indexes[f"{name}_{index + 1}" if name in column_indexes else name] = index
        return _encode_columns(rows, header, column_indexes)


def stream_columns(
    source: Path | str | BinaryIO,
    required_names: Sequence[str],
    selected_names: Collection[str],
    *,
    synonyms: Mapping[str, Synonyms],
    row_count: int,
) -> Iterator[dict[str, Column]]:
    """Like `read_columns`, but yield only the columns in `selected_names`, `row_count` rows at a time."""
    with _open_rows(source, required_names, synonyms) as (header, column_indexes, rows):
        selected_indexes = {name: index for name, index in column_indexes.items() if name in selected_names}
        for first_row in rows:
            yield _encode_columns(chain([first_row], islice(rows, row_count - 1)), header, selected_indexes)


@contextmanager
def _open_rows(
    source: Path | str | BinaryIO, required_names: Sequence[str], synonyms: Mapping[str, Synonyms] | None
) -> Iterator[tuple[Header, dict[str, int], NumberedRows]]:
    """Yield the header, the index of each matched column, and one or more data rows."""
    required_names = [normalize_column_name(name) for name in required_names]
    synonyms_by_name: dict[str, Synonyms] = {**dict.fromkeys(required_names, ()), **(synonyms or {})}
    binary_file = Path(source).open("rb") if isinstance(source, Path | str) else source  # noqa: SIM115
    with io.TextIOWrapper(binary_file, encoding="utf-8-sig", newline="") as text_file:
        try:
            # NFC makes the composed and decomposed forms of an accented letter compare equal.
            lines = map(partial(normalize, "NFC"), text_file)
            first_lines = list(islice(lines, MAX_HEADER_SEARCH_LINES))
            header = find_header(first_lines, synonyms_by_name)
            column_indexes = match_columns(header, synonyms_by_name, required_names)
            all_rows = parse_rows(chain(first_lines, lines), header.delimiter)
            rows = _filter_data_rows(islice(all_rows, header.row_number, None), header)
            if not (first_row := next(rows, None)):
                raise CsvInputError(f"there are no rows below the header in row {header.row_number}")
            yield header, column_indexes, chain([first_row], rows)
        except UnicodeDecodeError:
            raise CsvInputError('the file is not UTF-8 text: save it as "CSV UTF-8"') from None
        except csv.Error as error:
            raise CsvInputError(f"the file is not valid CSV ({error}); check for an unclosed quote") from None


def _filter_data_rows(rows: NumberedRows, header: Header) -> NumberedRows:
    """Skip empty rows and repeated headers, and pad each short row to at least the header's width."""
    header_cells, column_count = header.cells, header.column_count
    for row_number, cells in rows:
        if cells == header_cells or not "".join(cells).strip():
            continue
        if len(cells) != column_count:
            if "".join(cells[column_count:]).strip():
                raise CsvInputError(
                    f"row {row_number} has more cells than the header's {column_count}: "
                    f"quote values that contain {header.delimiter!r}"
                )
            cells += [""] * column_count
        yield row_number, cells


def _encode_columns(
    data_rows: NumberedRows, header: Header, column_indexes: Mapping[str, int]
) -> dict[str, Column]:
    row_numbers = array("q")
    # Each defaultdict assigns the next integer code to a text that is new to its column.
    encoders = {
        name: (index, defaultdict[str, int](count().__next__), array("i"))
        for name, index in column_indexes.items()
    }
    while chunk := dict(islice(data_rows, ROWS_PER_CHUNK)):
        row_numbers.extend(chunk.keys())
        for index, code_by_text, codes in encoders.values():
            codes.extend([code_by_text[cells[index].strip()] for cells in chunk.values()])
    return {
        name: Column(
            name=header.cells[index].strip(),
            texts=[text[1:] if text.startswith(_ESCAPED_FORMULA_PREFIXES) else text for text in code_by_text],
            codes=np.asarray(codes),
            row_numbers=np.asarray(row_numbers),
            header=header,
        )
        for name, (index, code_by_text, codes) in encoders.items()
    }
