"""The notifications that a change to an experiment causes, and the state of their delivery."""

import html
from collections.abc import Iterator
from datetime import datetime
from typing import Any, Literal, NamedTuple

from pydantic_core import to_json

from banditd.domain.experiment import Experiment
from banditd.domain.lifecycle import Cause
from banditd.validation import OutputModel

NotificationType = Literal[
    "experiment.started",
    "experiment.finished",
    "verdict.reached",
    "guardrail.breached",
    "health.warning",
    "notification.test",
]

RETRY_DELAY_GROWTH = 1.5
MAX_RETRY_DELAY_SECONDS = 300


class Notification(NamedTuple):
    type: NotificationType
    text: str
    """Plain text, not yet escaped."""
    data: dict[str, Any]

    def serialize(self, timestamp: datetime) -> str:
        """Return the request body. Slack reads only `text` and `mrkdwn`.

        In `text`, Slack treats &, < and > as the markup of links and mentions, and decodes exactly those
        three entities. `mrkdwn` turns off the other markup, which has no escape sequence.
        """
        text = html.escape(self.text, quote=False)
        body = {"type": self.type, "timestamp": timestamp, "text": text, "mrkdwn": False, "data": self.data}
        return to_json(body).decode()


class Delivery(OutputModel):
    """A notification, and the state of its delivery."""

    id: str
    """The `webhook-id` header of every attempt."""
    type: str
    experiment: str | None
    text: str
    created_at: datetime
    status: Literal["pending", "delivered", "failed"]
    """Only a test can have `failed`. Any other notification is retried until it is delivered."""
    attempt_count: int
    next_attempt_at: datetime | None
    delivered_at: datetime | None
    error: str | None
    """Why the latest attempt failed."""


def compute_retry_delay(attempt_count: int) -> float:
    """Return the seconds to wait after `attempt_count` failed attempts. There is no last attempt."""
    return min(RETRY_DELAY_GROWTH ** min(attempt_count - 1, 100), MAX_RETRY_DELAY_SECONDS)


def build_notification(
    notification_type: NotificationType, experiment: Experiment, text: str, **data: object
) -> Notification:
    common = {"experiment": experiment.id, "run": experiment.run, "owner": experiment.owner}
    suffix = f" Owner: {experiment.owner}." if experiment.owner else ""
    return Notification(notification_type, text + suffix, common | {"tags": experiment.tags} | data)


def build_test_notification(actor: str) -> Notification:
    text = f"This is a test notification from banditd, sent by {actor}."
    return Notification("notification.test", text, {"experiment": None, "actor": actor})


def list_change_notifications(
    previous: Experiment | None, updated: Experiment, actor: str, cause: Cause | None = None
) -> Iterator[Notification]:
    """Yield the notifications of a change. `previous` is None for a new experiment."""
    origin = {"cause": cause.setting if cause else "request", "actor": actor}
    explanation = cause.explanation if cause else f"Requested by {actor}."
    previous_state = previous.state if previous and previous.run == updated.run else None
    if updated.state == "running" and previous_state not in ("running", "paused"):
        subject = updated.id if updated.run == 1 else f"Run {updated.run} of {updated.id}"
        text = f"{subject} has started{' again' if previous_state == 'finished' else ''}. {explanation}"
        yield build_notification("experiment.started", updated, text, **origin)
    if updated.state == "finished" and updated.winner != (previous and previous.winner):
        role = "the control, " if updated.winner == updated.variants[0].id else ""
        text = f"{updated.id} has finished, and everyone now gets {role}{updated.winner}. {explanation}"
        yield build_notification("experiment.finished", updated, text, winner=updated.winner, **origin)
    suspended_ids = {variant.id for variant in previous.variants if variant.suspended} if previous else set()
    for variant in updated.variants:
        if variant.suspended and variant.id not in suspended_ids:
            goals = variant.breached_goals
            text = (
                f"In {updated.id}, {variant.id} has breached the guardrail on {' and '.join(goals)}. It is"
                " suspended, and its units get the control."
            )
            yield build_notification(
                "guardrail.breached", updated, text, variant=variant.id, goal=goals[-1], goals=goals
            )
    if updated.start_error and not (previous and previous.start_error):
        text = f"{updated.id} could not start on schedule, and is still a draft: {updated.start_error}."
        warning = {"code": "start_failed", "message": updated.start_error, "affects_result": False}
        yield build_notification("health.warning", updated, text, **warning)
