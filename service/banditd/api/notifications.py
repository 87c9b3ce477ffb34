"""Routes that list, test and retry notifications."""

from banditd.api.results import PageSize
from banditd.domain.notifications import Delivery
from banditd.validation import OutputModel
from banditd.web.routing import ADMINS, READERS, ContextDependency, Router

router = Router("notifications")


class Notifications(OutputModel):
    enabled: bool
    """Whether `BANDITD_NOTIFY_URL` is set."""
    notifications: list[Delivery]
    """Newest first."""


@router.route("GET", "/notifications", READERS)
async def list_notifications(context: ContextDependency, limit: PageSize = 100) -> Notifications:
    """List the notifications of the last 30 days, each with the state of its delivery."""
    outbox = context.engine.outbox
    return Notifications(enabled=outbox.is_enabled, notifications=await outbox.list_deliveries(limit))


@router.route("POST", "/notifications/test", ADMINS)
async def send_test_notification(context: ContextDependency) -> Delivery:
    """Send a `notification.test` once, and wait up to two seconds for the outcome."""
    return await context.engine.outbox.send_test(context.key.actor)


@router.route("POST", "/notifications/{notification_id}/retry", ADMINS)
async def retry_notification(context: ContextDependency, notification_id: str) -> Delivery:
    """Attempt an undelivered notification now, and wait up to two seconds for the outcome."""
    return await context.engine.outbox.retry_delivery(notification_id)
