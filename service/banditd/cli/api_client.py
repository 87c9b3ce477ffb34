"""HTTP access to a running service. It converts the errors of `banditd.client` to exit codes."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any, Self
from urllib.parse import urlencode, urlsplit
lazy from urllib.request import getproxies, proxy_bypass

import click
lazy from urllib3.exceptions import LocationValueError

from banditd.cli.output import escape_control_characters
from banditd.client.endpoint import DEFAULT_URL, Endpoint, Request, build_path
from banditd.client.errors import ClientError, Unreachable
from banditd.client.exports import build_export_request, get_next_cursor
lazy from banditd.client.sync_transport import SyncTransport

REQUEST_TIMEOUT_SECONDS = 30
_BUSY_STATUSES = (429, 502, 503, 504)


class ServiceUnavailableError(click.ClickException):
    """The service is unreachable or busy, so the same command may succeed later."""

    exit_code = 3


class ApiClient:
    """A client for any route of the API. Every failure raises a `click.ClickException` with its cause."""

    def __init__(self, url: str, key: str | None) -> None:
        try:
            self._endpoint = Endpoint(url, key)
            self._transport = SyncTransport(self._endpoint, _get_proxy_url(self._endpoint.url))
        except ValueError as error:
            raise click.UsageError(escape_control_characters(str(error))) from None

    def send_request(
        self, method: str, *path: str, body: object = None, **query: str | int | Sequence[str]
    ) -> Any:
        """Return the JSON of the response, or None for status 204. `path` has one argument per segment."""
        with self._translate_errors():
            target = build_path(*path) + (f"?{urlencode(query, doseq=True)}" if query else "")
            content = None if body is None else json.dumps(body, ensure_ascii=False).encode()
            response = self._transport.send_request(Request(method, target, content, REQUEST_TIMEOUT_SECONDS))
            return None if response.status == 204 else self._endpoint.parse_response(response)

    def send_conditional_request(self, method: str, *path: str, body: object, etag: str | None) -> str | None:
        """Change an experiment unless its ETag differs from `etag`, and return its new ETag."""
        with self._translate_errors():
            content = None if body is None else json.dumps(body, ensure_ascii=False).encode()
            request = Request(method, build_path(*path), content, REQUEST_TIMEOUT_SECONDS, if_match=etag)
            response = self._transport.send_request(request)
            self._endpoint.parse_response(response)
            return response.headers.get("etag")

    def download_export(
        self,
        experiment: str,
        file_name: str,
        on_chunk: Callable[[bytes], object],
        **options: str | int | None,
    ) -> str:
        """Pass an export such as `decisions.csv` to `on_chunk`, and return the cursor for the next one."""
        with self._translate_errors():
            request = build_export_request(experiment, file_name, on_chunk, **options)
            return get_next_cursor(self._endpoint, self._transport.send_request(request))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._transport.close()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (LocationValueError, UnicodeError) as error:
            message = f"cannot send the request to {self._endpoint.url}: {error}"
            raise click.UsageError(escape_control_characters(message)) from None
        except ClientError as error:
            message = escape_control_characters(str(error))
            if isinstance(error.__cause__, LocationValueError):  # An invalid host name.
                raise click.UsageError(message) from None
            if isinstance(error, Unreachable) and error.status in (None, *_BUSY_STATUSES):
                raise ServiceUnavailableError(message) from None
            raise click.ClickException(message) from None


def _get_proxy_url(url: str) -> str | None:
    """Return the configured proxy for `url`. Plain HTTP is never proxied: the proxy could read the key."""
    parts = urlsplit(url)
    if parts.scheme != "https" or proxy_bypass(parts.netloc):
        return None
    return getproxies().get("https")


def add_connection_options[Command: Callable[..., Any]](command: Command) -> Command:
    """Decorator that adds --url and --key, which the command receives as `url` and `key`."""
    url_option = click.option(
        "--url", envvar="BANDITD_URL", default=DEFAULT_URL, show_envvar=True, help="Base URL of the service."
    )
    key_option = click.option(
        "--key", envvar=["BANDITD_KEY", "BANDITD_ADMIN_KEY"], show_envvar=True, help="API key."
    )
    return url_option(key_option(command))


def pass_api_client(command: Callable[..., None]) -> Callable[..., None]:
    """Decorator that adds --url and --key, and passes an `ApiClient` as the command's first argument."""

    @add_connection_options
    @wraps(command)
    def invoke_command(url: str, key: str | None, **arguments: Any) -> None:
        with ApiClient(url, key) as api:
            command(api, **arguments)

    return invoke_command
