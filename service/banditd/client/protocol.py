"""Retries, the circuit breaker and reward timestamps, without I/O.

An operation is a generator. It yields a `Request` to send, or a number of seconds to sleep. The client
performs the I/O, and then sends the `Response` or throws `Unreachable` into the generator. The blocking
client and the asyncio client therefore run the same logic.
"""

import json
import os
import random
import time
from collections.abc import Generator, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple, cast
from uuid import UUID

from banditd.client.endpoint import DEFAULT_URL, Endpoint, Request, Response
from banditd.client.errors import Undelivered, Unreachable

CIRCUIT_FAILURE_THRESHOLD = 3
CIRCUIT_COOLDOWN_SECONDS = 2.0
INITIAL_BACKOFF_SECONDS = 0.05
MAX_BACKOFF_SECONDS = 2.0
ATTEMPT_TIMEOUT_SECONDS = 4.0
"""Longer than the service needs to time out on its database and write the reward to the journal."""
MAX_IGNORED_CLOCK_SKEW_SECONDS = 5.0
_REWARD_PATH_SUFFIXES = ("/reward", "/rewards", "/rewards/batch")

type Steps[T] = Generator[Request | float, Response | None, T]


class PendingRequest(NamedTuple):
    """A POST request that is retried until it is acknowledged.

    `Undelivered.pending` is a JSON list of these tuples. Users store it, so the field order is fixed.
    """

    path: str
    body: dict[str, Any]


def _convert_to_json_type(value: object) -> object:
    match value:
        case Decimal():
            return float(value)
        case UUID():
            return str(value)
        case datetime():
            return value.isoformat()
        case Mapping():
            return dict(value)
    if get_item := getattr(value, "item", None):  # A NumPy scalar.
        return get_item()
    raise TypeError(f"cannot encode a value of type {type(value).__name__} as JSON")


# orjson is unsuitable: it encodes NaN as null, and the service counts a null value as a conversion.
_encode_json = json.JSONEncoder(default=_convert_to_json_type, separators=(",", ":")).encode


class ClientProtocol:
    """The settings of a client, its circuit breaker state, and its estimate of the service's clock."""

    def __init__(
        self, url: str | None, key: str | None, choose_timeout_seconds: float, retry_timeout_seconds: float
    ) -> None:
        self.endpoint = Endpoint(
            url or os.environ.get("BANDITD_URL") or DEFAULT_URL, key or os.environ.get("BANDITD_KEY")
        )
        if not self.endpoint.headers["authorization"].isascii():
            raise ValueError("key must contain only printable ASCII characters")
        if not (choose_timeout_seconds > 0 and retry_timeout_seconds > 0):
            raise ValueError(
                "timeout and patience must be greater than 0 seconds, "
                f"got timeout={choose_timeout_seconds} and patience={retry_timeout_seconds}"
            )
        self.choose_timeout_seconds = choose_timeout_seconds
        self.retry_timeout_seconds = retry_timeout_seconds
        self._consecutive_failures = 0
        self._cooldown_started_at = 0.0
        self._clock_sample: tuple[str, float] | None = None
        """The latest Date header, and the local time at which it was received."""

    def is_circuit_open(self) -> bool:
        """Return whether to serve a fallback without a request.

        During an outage it returns False once per cooldown, so that one call probes the service and only
        that call waits for the timeout.
        """
        if self._consecutive_failures < CIRCUIT_FAILURE_THRESHOLD:
            return False
        if time.monotonic() < self._cooldown_started_at + CIRCUIT_COOLDOWN_SECONDS:
            return True
        self._cooldown_started_at = time.monotonic()
        return False

    def send_request(
        self, path: str, body: Mapping[str, Any] | None, timeout_seconds: float
    ) -> Steps[dict[str, Any]]:
        """Send one POST request, or a GET request if `body` is None, and return the response's JSON."""
        method, content = ("GET", None) if body is None else ("POST", _encode_json(body).encode())
        response = cast(Response, (yield Request(method, path, content, timeout_seconds)))
        response_body = self.endpoint.parse_response(response)
        if date_header := response.headers.get("date"):
            self._clock_sample = date_header, time.time()
        return response_body

    def request_experiment(
        self, method: str, path: str, body: Mapping[str, Any] | None = None, if_match: str | None = None
    ) -> Steps[dict[str, Any]]:
        """Send one request that returns an experiment, and return its settings with their `etag`."""
        content = None if body is None else _encode_json(body).encode()
        response = cast(
            Response, (yield Request(method, path, content, self.retry_timeout_seconds, if_match=if_match))
        )
        return self.endpoint.parse_response(response) | {"etag": response.headers.get("etag")}

    def request_decisions(self, path: str, body: Mapping[str, Any]) -> Steps[dict[str, Any]]:
        """Send a choose request and update the circuit breaker. It is not retried: a page is waiting."""
        try:
            response_body = yield from self.send_request(path, body, self.choose_timeout_seconds)
        except Unreachable:
            self._consecutive_failures += 1
            self._cooldown_started_at = time.monotonic()
            raise
        self._consecutive_failures = 0
        return response_body

    def deliver_requests(self, requests: list[PendingRequest]) -> Steps[list[dict[str, Any]]]:
        """Send the requests in order with retries, and return the JSON of their responses.

        Retries are safe, because the service deduplicates events with or without an `event_id`. If the
        retry timeout of a request expires, `Undelivered` is raised with it and all later requests.
        """
        called_at = time.time()
        response_bodies = []
        for index, request in enumerate(requests):
            try:
                response_bodies.append((yield from self._send_with_retries(request, called_at)))
            except Unreachable as error:
                unsent_requests = [self._add_occurred_at(unsent, called_at) for unsent in requests[index:]]
                message = f"{error}; store this error's `pending` and pass it to `resend` later"
                raise Undelivered(message, _encode_json(unsent_requests)) from error
        return response_bodies

    def _send_with_retries(self, request: PendingRequest, called_at: float) -> Steps[dict[str, Any]]:
        deadline = time.monotonic() + self.retry_timeout_seconds
        backoff_seconds = INITIAL_BACKOFF_SECONDS
        path, body = request
        while True:
            remaining_seconds = max(deadline - time.monotonic(), INITIAL_BACKOFF_SECONDS)
            timeout_seconds = min(remaining_seconds, ATTEMPT_TIMEOUT_SECONDS)
            try:
                return (yield from self.send_request(path, body, timeout_seconds))
            except Unreachable as error:
                delay_seconds = max(error.retry_after, backoff_seconds * random.uniform(0.5, 1))
                if time.monotonic() + delay_seconds >= deadline:
                    raise
            yield delay_seconds
            backoff_seconds = min(2 * backoff_seconds, MAX_BACKOFF_SECONDS)
            body = self._add_occurred_at(request, called_at).body

    def _add_occurred_at(self, request: PendingRequest, called_at: float) -> PendingRequest:
        """Return the request with the Unix time `called_at` as the default `occurred_at` of its rewards.

        A retry needs it, or the delay could move a reward out of its window. The first attempt omits it,
        and the service uses the time of arrival.
        """
        if not request.path.endswith(_REWARD_PATH_SUFFIXES):
            return request
        occurred_at = datetime.fromtimestamp(called_at + self._estimate_clock_skew(), UTC)

        def add_timestamp(event: dict[str, Any]) -> dict[str, Any]:
            return {**event, "occurred_at": event.get("occurred_at") or occurred_at}

        if events := request.body.get("events"):
            return PendingRequest(request.path, {"events": [add_timestamp(event) for event in events]})
        return PendingRequest(request.path, add_timestamp(request.body))

    def _estimate_clock_skew(self) -> float:
        """Return the seconds by which the service's clock, which decides reward windows, is ahead."""
        if not self._clock_sample:
            return 0
        date_header, received_at = self._clock_sample
        try:
            skew_seconds = parsedate_to_datetime(date_header).timestamp() - received_at
        except ValueError:  # A malformed Date header from a proxy must not prevent the delivery.
            return 0
        return skew_seconds if abs(skew_seconds) > MAX_IGNORED_CLOCK_SKEW_SECONDS else 0
