"""Queue notifications, and report on their delivery."""

import asyncio
import time
from collections.abc import Iterable
from functools import partial

from sqlalchemy import Connection

from banditd.config import Config
from banditd.database import notifications
from banditd.database.backends.base import Database
from banditd.domain.notifications import Delivery, Notification, build_test_notification
from banditd.errors import ConflictError
from banditd.runtime.clock import get_time

RETENTION_SECONDS = 30 * 86_400
OUTCOME_TIMEOUT_SECONDS = 2.0
"""How long a request for a test or a retry waits for the outcome, before it reports `pending`."""
OUTCOME_POLL_SECONDS = 0.1


class Outbox:
    def __init__(self, config: Config, database: Database) -> None:
        self._database = database
        self.is_enabled = config.notify_url is not None

    def add_notifications(self, connection: Connection, items: Iterable[Notification]) -> None:
        """Queue notifications in the transaction of the change that causes them."""
        if self.is_enabled:
            for notification in items:
                notifications.insert_notification(connection, notification)

    async def send_test(self, actor: str) -> Delivery:
        self._raise_if_disabled()
        notification_id = await self._database.write(
            partial(notifications.insert_notification, notification=build_test_notification(actor))
        )
        return await self._wait_for_outcome(notification_id)

    async def retry_delivery(self, notification_id: str) -> Delivery:
        """Make the next attempt now. A delivered notification is not sent again."""
        self._raise_if_disabled()
        await self._database.write(partial(notifications.schedule_retry, notification_id=notification_id))
        return await self._wait_for_outcome(notification_id)

    async def list_deliveries(self, limit: int) -> list[Delivery]:
        return await self._database.read(partial(notifications.list_deliveries, limit=limit))

    async def measure_backlog(self) -> tuple[int, float]:
        """Return the number of pending notifications, and the age in seconds of the oldest."""
        return await self._database.read(notifications.measure_backlog)

    async def delete_expired_notifications(self) -> None:
        await self._database.write(
            partial(notifications.delete_settled_notifications, created_before=get_time() - RETENTION_SECONDS)
        )

    async def _wait_for_outcome(self, notification_id: str) -> Delivery:
        """Poll the database, since any worker may make the attempt."""
        requested_at, deadline = get_time(), time.monotonic() + OUTCOME_TIMEOUT_SECONDS
        read_delivery = partial(notifications.get_delivery, notification_id=notification_id)
        while True:
            delivery = await self._database.read(read_delivery)
            due_at = delivery.next_attempt_at
            if due_at is None or due_at.timestamp() > requested_at or time.monotonic() > deadline:
                return delivery
            await asyncio.sleep(OUTCOME_POLL_SECONDS)

    def _raise_if_disabled(self) -> None:
        if not self.is_enabled:
            raise ConflictError("notifications are off; set BANDITD_NOTIFY_URL to turn them on")
