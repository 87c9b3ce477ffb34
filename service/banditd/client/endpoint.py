"""The HTTP conventions that the two clients and the command line share. This module does no I/O.

It validates the URL and the key, builds paths and headers, and converts responses to JSON or to errors.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from banditd.client.errors import Refused, Unreachable

DEFAULT_URL = "http://127.0.0.1:8000"
MAX_CONNECTIONS = 100
CURSOR_HEADER = "x-next-cursor"
_RETRYABLE_CLIENT_ERROR_STATUSES = {408, 425, 429}


class Request(NamedTuple):
    method: str
    path: str
    """Percent-encoded and relative to the endpoint's URL. It may end with a query string."""
    body: bytes | None
    timeout_seconds: float
    on_chunk: Callable[[bytes], object] | None = None
    """Receives the body of an export in pieces. The timeout then applies to each, and `Response.body` is
    empty."""
    if_match: str | None = None

    def build_headers(self) -> dict[str, str]:
        """Return the headers that this request adds to those of its `Endpoint`."""
        return {} if self.if_match is None else {"if-match": self.if_match}


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


def build_path(*segments: str) -> str:
    """Return the URL path that consists of `segments`, each encoded so that it stays one segment."""
    # `quote` leaves dots unencoded, and "." and ".." are valid variant ids.
    return "".join(
        "/" + (segment.replace(".", "%2E") if segment in (".", "..") else quote(segment, safe=""))
        for segment in segments
    )


def is_export(status: int, headers: Mapping[str, str]) -> bool:
    """Return whether a response is an export, and not an error or a page from a proxy."""
    return status == 200 and CURSOR_HEADER in headers


class Endpoint:
    """The base URL of a service and the headers that authenticate to it.

    The constructor raises `ValueError` for an invalid `url` or `key`. The message contains neither,
    because both can contain a secret.
    """

    def __init__(self, url: str, key: str | None) -> None:
        self.url = url.strip().rstrip("/")
        _validate_url(self.url)
        key = (key or "").strip()
        if not key:
            raise ValueError("key is missing: pass an API key or set BANDITD_KEY")
        if not key.isprintable():
            raise ValueError("key must not contain a line break or a control character")
        self.headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}

    def parse_response(self, response: Response) -> dict[str, Any]:
        """Return the JSON object of a successful response, or raise the result of `build_response_error`."""
        if response.status < 300 and (body := _parse_json_object(response.body)) is not None:
            return body
        raise self.build_response_error(response)

    def build_response_error(self, response: Response) -> Refused | Unreachable:
        """Return the error for a response that has an error status or an unexpected body.

        Only a 4xx response with banditd's problem details is `Refused`. Any other response may come from
        a proxy, such as a 404 during a deployment, so a retry may succeed.
        """
        status, headers, body = response
        problem = _parse_json_object(body) or {}
        if "detail" in problem:
            detail = str(problem["detail"])
            if status < 500 and status not in _RETRYABLE_CLIENT_ERROR_STATUSES:
                return Refused(detail, status)
        elif location := headers.get("location"):
            detail = f"{self.url} returned status {status} with a redirect to {location}"
        else:
            detail = f"{self.url} returned status {status} with a body that is not a banditd response"
        retry_after = headers.get("retry-after", "")
        return Unreachable(detail, float(retry_after) if retry_after.isdecimal() else 0, status)

    def build_network_error(self, error: Exception) -> Unreachable:
        """Return the error for a connection failure or a timeout."""
        cause = str(error.__cause__ or "") or str(error) or "timed out"
        return Unreachable(f"cannot reach banditd at {self.url}: {cause}")


def build_download_error(error: Exception) -> Unreachable:
    cause = str(error.__cause__ or error) or "timed out"
    return Unreachable(f"the download was interrupted and is incomplete: {cause}")


def _validate_url(url: str) -> None:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("url must start with http:// or https:// and a host, as in https://banditd.example")
    if parts.query or parts.username:
        raise ValueError("url must not contain a query string, a user name or a password")
    try:
        _ = parts.port
    except ValueError:
        raise ValueError("the port in url must be a number from 0 to 65535") from None


def _parse_json_object(body: bytes) -> dict[str, Any] | None:
    try:
        value = json.loads(body)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
