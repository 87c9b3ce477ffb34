"""The request for an export, which both clients and the command line send."""

from collections.abc import Callable, Mapping
from datetime import date
from pathlib import Path, PurePath
from typing import cast
from urllib.parse import urlencode

from banditd.client.atomic_file import replace_atomically
from banditd.client.endpoint import CURSOR_HEADER, Endpoint, Request, Response, build_path, is_export
from banditd.client.protocol import Steps

IDLE_TIMEOUT_SECONDS = 30
"""The time without received data after which a download fails. A long download is not cut off."""


def get_file_format(path: PurePath | None) -> str:
    return "parquet" if path and path.suffix.lower() == ".parquet" else "csv"


def build_export_request(
    experiment: str, file_name: str, on_chunk: Callable[[bytes], object], **options: date | str | int | None
) -> Request:
    """Return the request for a file such as `decisions.csv`. `options` are its query parameters."""
    query = urlencode({name: value for name, value in options.items() if value is not None})
    path = build_path("experiments", experiment, "export", file_name) + (f"?{query}" if query else "")
    return Request("GET", path, None, IDLE_TIMEOUT_SECONDS, on_chunk)


def get_next_cursor(endpoint: Endpoint, response: Response) -> str:
    """Return the cursor of a downloaded export. Raise a `ClientError` for any other response."""
    if not is_export(response.status, response.headers):
        raise endpoint.build_response_error(response)
    return response.headers[CURSOR_HEADER]


def save_export(
    endpoint: Endpoint,
    experiment: str,
    table: str,
    path: Path,
    options: Mapping[str, date | str | int | None],
) -> Steps[str]:
    """Download an export to `path`, which is unchanged after a failure, and return the next cursor."""
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        request = build_export_request(experiment, f"{table}.{get_file_format(path)}", file.write, **options)
        return get_next_cursor(endpoint, cast(Response, (yield request)))
