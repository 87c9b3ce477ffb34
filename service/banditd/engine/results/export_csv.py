"""Encode an export as CSV. It is formatted by column, so NumPy formats the times and orjson the numbers."""

import csv
import io
import re
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from typing import Any

import numpy as np
import orjson

from banditd.engine.results.export import ColumnType, Export, convert_to_milliseconds

_FORMULA_START = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


async def stream_csv(export: Export) -> AsyncGenerator[bytes]:
    """Yield the file in chunks. The first has the header, and is yielded only after a successful query."""
    header = _encode_rows([export.column_types])
    async for page in export.read_pages():
        columns = [_FORMATTERS[kind](page[name]) for name, kind in export.column_types.items() if page]
        yield header + _encode_rows(zip(*columns, strict=True))
        header = b""


def _encode_rows(rows: Iterable[Iterable[object]]) -> bytes:
    buffer = io.StringIO()
    csv.writer(buffer).writerows(rows)
    return buffer.getvalue().encode()


def _escape_formulas(texts: Sequence[str | None]) -> Sequence[str | None]:
    """Prefix an apostrophe to each text that a spreadsheet would otherwise evaluate as a formula."""
    formulas = {text for text in set(texts) if text and _FORMULA_START.match(text)}
    return [f"'{text}" if text in formulas else text for text in texts] if formulas else texts


def _format_literals(values: Sequence[float | None]) -> list[str]:
    """Format numbers and booleans as JSON does, but without `.0` on an integer, and None as an empty cell."""
    joined = orjson.dumps(values).decode()[1:-1] + ","
    return joined.replace(".0,", ",").replace("null", "").split(",")[:-1]


def _format_times(unix_seconds: Sequence[float]) -> list[str]:
    texts: list[str] = np.datetime_as_string(convert_to_milliseconds(unix_seconds), timezone="UTC").tolist()
    return texts


_FORMATTERS: dict[ColumnType, Callable[[Any], Iterable[object]]] = {
    "identifier": iter,
    "integer": iter,
    "text": _escape_formulas,
    "time": _format_times,
    "number": _format_literals,
    "boolean": _format_literals,
}
