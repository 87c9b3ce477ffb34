"""Post the outbox's notifications to `BANDITD_NOTIFY_URL`, as Standard Webhooks.

The address is a credential for Slack. The HTTP client's messages and the receiver's responses can contain it,
so neither is stored or logged.
"""

import asyncio
import os
from functools import partial
from typing import NamedTuple

import structlog
from prometheus_client import Counter
lazy import aiohttp
lazy from standardwebhooks import Webhook

from banditd.config import Config
from banditd.database import notifications
from banditd.database.backends.base import Database
from banditd.database.notifications import Attempt
from banditd.domain.notifications import MAX_RETRY_DELAY_SECONDS, compute_retry_delay
from banditd.runtime.clock import get_datetime

ATTEMPT_TIMEOUT_SECONDS = 15
"""It must stay below `notifications.LEASE_SECONDS`."""
MAX_CONCURRENT_ATTEMPTS = 8

log = structlog.get_logger(__name__)
_attempt_counter = Counter(
    "banditd_notification_attempts_total", "Attempts to deliver a notification, by result.", ["result"]
)
for _result in ("delivered", "failed"):
    _attempt_counter.labels(_result)  # Export 0, so that Prometheus sees the first increase.


class _Failure(NamedTuple):
    error: str
    retry_after_seconds: float = 0


class NotificationSender:
    def __init__(self, config: Config, database: Database) -> None:
        self._database = database
        self._url = config.notify_url
        self._signer = Webhook(config.notify_secret.get_secret_value()) if config.notify_secret else None
        # This imports aiohttp at the start. At the first delivery, the import would block the event loop.
        self._timeout = aiohttp.ClientTimeout(ATTEMPT_TIMEOUT_SECONDS) if self._url else None

    async def deliver_due_notifications(self) -> None:
        list_due = partial(notifications.list_due_attempts, limit=MAX_CONCURRENT_ATTEMPTS)
        while due := await self._database.read(list_due):
            leased = await self._database.write(partial(notifications.lease_attempts, attempts=due))
            await asyncio.gather(*map(self._make_attempt, leased))

    async def _make_attempt(self, attempt: Attempt) -> None:
        failure = await self._post_notification(attempt)
        _attempt_counter.labels("failed" if failure else "delivered").inc()
        if not failure:
            await self._database.write(partial(notifications.record_success, attempt=attempt))
            return
        log.warning("a notification failed", id=attempt.id, attempt=attempt.number, cause=failure.error)
        delay = None  # A test belongs to no experiment, and is not retried.
        if attempt.experiment_id:
            delay = max(compute_retry_delay(attempt.number), failure.retry_after_seconds)
        await self._database.write(
            partial(notifications.record_failure, attempt=attempt, error=failure.error, delay_seconds=delay)
        )

    async def _post_notification(self, attempt: Attempt) -> _Failure | None:
        assert self._url is not None
        now = get_datetime()
        headers = {
            "content-type": "application/json",
            "user-agent": "banditd",
            "webhook-id": attempt.id,
            "webhook-timestamp": str(int(now.timestamp())),
        }
        if self._signer:
            headers["webhook-signature"] = self._signer.sign(attempt.id, now, attempt.body_json)
        try:
            async with (
                aiohttp.ClientSession(timeout=self._timeout, headers=headers) as session,
                session.post(
                    self._url.get_secret_value(), data=attempt.body_json.encode(), allow_redirects=False
                ) as response,
            ):
                return _check_response(response.status, response.headers.get("retry-after", ""))
        except (aiohttp.ClientError, TimeoutError, UnicodeError) as error:
            return _Failure(_describe_error(error))


def _check_response(status: int, retry_after: str) -> _Failure | None:
    if 200 <= status < 300:
        return None
    hint = "; redirects are not followed, so set BANDITD_NOTIFY_URL to the final address" * (status < 400)
    seconds = min(float(retry_after), MAX_RETRY_DELAY_SECONDS) if retry_after.isdecimal() else 0
    return _Failure(f"the receiver responded with HTTP {status}{hint}", seconds)


def _describe_error(error: Exception) -> str:
    match error:
        case TimeoutError():
            return f"the receiver did not respond within {ATTEMPT_TIMEOUT_SECONDS} seconds"
        case aiohttp.ClientConnectorDNSError() | UnicodeError():
            return "the host name in BANDITD_NOTIFY_URL cannot be resolved"
        case aiohttp.ClientConnectorCertificateError():
            return "the receiver's TLS certificate is not trusted, or is not valid for its host name"
        case aiohttp.ClientSSLError():
            return "the TLS handshake with the receiver failed"
        case OSError(errno=int(error_number)):
            return f"the connection to the receiver failed: {os.strerror(error_number)}"
    return f"the receiver sent no valid response ({type(error).__name__})"
