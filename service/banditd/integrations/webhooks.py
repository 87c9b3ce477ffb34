"""Logic shared by the checkout webhooks: record the purchases and refunds of an event, and count it."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, NoReturn, get_args

import structlog
from fastapi import Query
from prometheus_client import Counter
from pydantic import SecretStr, ValidationError

from banditd.domain.orders import OrderEvent
from banditd.domain.payments import UnattributedPayment, UnitLink, WebhookDelivery
from banditd.domain.requests import UnitReward
from banditd.domain.reward_batch import UNCHANGED_ORDER
from banditd.domain.reward_rules import RewardOutcome, Status, merge_outcomes
from banditd.engine.engine import Engine
from banditd.errors import InvalidInputError, NotFoundError, UnauthenticatedError, UnavailableError
from banditd.integrations.entries import Entry, IgnoredEventError, MissingUnitError, UnusableEventError
from banditd.runtime.clock import get_datetime
from banditd.runtime.faults import record_fault
from banditd.validation import OutputModel, format_validation_errors
from banditd.web.responses import JsonBytesResponse, Problem

ReceiptStatus = Literal[Status, "pending", "ignored", "unusable"]
MIN_SIGNATURE_LOG_INTERVAL_SECONDS = 60
"""Anyone can send a bad signature, so those must not push the real deliveries out of the log."""
IncludeTestOrders = Annotated[
    bool, Query(description="Count the test orders that reach a live endpoint too.")
]
TEST_ORDER_MESSAGE = "this is a test order; to count those, add ?test_orders=true to the URL"

log = structlog.get_logger(__name__)
_event_counter = Counter("banditd_webhook_events_total", "Webhook events, by outcome.", ["source", "outcome"])


@dataclass(slots=True)
class Delivery:
    """What the log records of a delivery, as far as it could be parsed."""

    event_type: str | None = None
    event_id: str | None = None


type ParseDelivery = Callable[[Delivery], Awaitable[list[Entry]]]


class Receipt(OutputModel):
    status: ReceiptStatus
    detail: str | None = None
    """The reason, for every status except `counted`."""


_PROBLEM_CONTENT = {"application/problem+json": {"schema": Problem.model_json_schema()}}
ROUTE_OPTIONS: dict[str, Any] = {
    "response_model": Receipt,
    "responses": {
        202: {"model": Receipt, "description": "The database is unreachable; the event is in the journal."},
        401: {"description": "The signature is missing or wrong.", "content": _PROBLEM_CONTENT},
        404: {"description": "No secret is set.", "content": _PROBLEM_CONTENT},
    },
}


class Webhook:
    """The receiver for one `source`, which is a metric label and part of the secret's variable name."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._next_signature_log_at = 0.0
        self.secret_variable = f"BANDITD_{source.upper()}_SECRET"
        for outcome in (*get_args(ReceiptStatus), "bad_signature"):
            _event_counter.labels(source, outcome)

    def require_secret(self, configured_secret: SecretStr | None) -> bytes:
        """Return the signing secret, or raise `NotFoundError` if none is configured."""
        secret = configured_secret.get_secret_value().strip() if configured_secret else ""
        if not secret:
            raise NotFoundError(f"this webhook is disabled; set {self.secret_variable} to enable it")
        return secret.encode()

    def reject_signature(self, engine: Engine, message: str) -> NoReturn:
        """Refuse a delivery. Anyone can cause this, so `message` must not contain text from the request."""
        _event_counter.labels(self._source, "bad_signature").inc()
        record_fault("webhook_signature", "webhook signature refused", source=self._source, detail=message)
        engine.health_signals.record_installation_signal(
            "webhook_bad_signature", message, engine.config.webhook_goal
        )
        if time.monotonic() >= self._next_signature_log_at:
            self._next_signature_log_at = time.monotonic() + MIN_SIGNATURE_LOG_INTERVAL_SECONDS
            log_delivery(engine, self._source, Delivery(), "bad_signature", message)
        raise UnauthenticatedError(message)

    async def handle_event(self, engine: Engine, parse_delivery: ParseDelivery) -> JsonBytesResponse:
        """Record the entries that `parse_delivery` returns, and respond with a `Receipt`.

        An invalid or irrelevant event gets a 200, because redelivery would not change the result. Any failure
        of the engine is a 5xx, so that the sender redelivers the event.
        """
        delivery = Delivery()
        try:
            receipt = await _record_entries(engine, await _parse_entries(engine, parse_delivery, delivery))
        except UnavailableError:
            log_delivery(
                engine, self._source, delivery, "unavailable", "it could not be stored; the sender retries it"
            )
            raise
        except IgnoredEventError as error:
            receipt = Receipt(status="ignored", detail=str(error))
        except UnusableEventError as error:
            receipt = Receipt(status="unusable", detail=str(error))
        _event_counter.labels(self._source, receipt.status).inc()
        log_delivery(engine, self._source, delivery, receipt.status, receipt.detail)
        if receipt.status not in ("counted", "duplicate", "queued"):
            write_log = log.warning if receipt.status in ("unusable", "rejected") else log.info
            write_log("webhook event not counted", source=self._source, **dict(receipt))
        body = receipt.model_dump_json(exclude_none=True).encode()
        return JsonBytesResponse(body, 202 if receipt.status == "queued" else 200)


def log_delivery(engine: Engine, source: str, delivery: Delivery, status: str, detail: str | None) -> None:
    engine.webhook_log.record_delivery(
        WebhookDelivery(
            received_at=get_datetime(),
            source=source,
            event_type=_make_storable(delivery.event_type, 100),
            event_id=_make_storable(delivery.event_id, 100),
            status=status,
            detail=_make_storable(detail, 500),
        )
    )


def _make_storable(text: str | None, max_length: int) -> str | None:
    """Truncate a sender's text, and remove the NUL characters and lone surrogates that a database refuses."""
    return text and text[:max_length].replace("\x00", "").encode(errors="ignore").decode()


async def _parse_entries(engine: Engine, parse_delivery: ParseDelivery, delivery: Delivery) -> list[Entry]:
    """Return the event's entries, and record a health signal of whether it was usable."""
    record_signal = partial(engine.health_signals.record_installation_signal, goal=engine.config.webhook_goal)
    try:
        entries = await parse_delivery(delivery)
    except MissingUnitError as error:
        record_signal("webhook_missing_unit", error.advice)
        raise
    except (ValidationError, UnusableEventError) as error:
        detail = (
            format_validation_errors(error.errors()) if isinstance(error, ValidationError) else str(error)
        )
        record_signal("webhook_unusable", detail)
        raise UnusableEventError(detail) from None
    record_signal("webhook_accepted")
    return entries


async def _record_entries(engine: Engine, entries: list[Entry]) -> Receipt:
    """Record order events first, so that a purchase is counted with its links and its exchange rate."""
    order_events = [entry for entry in entries if isinstance(entry, OrderEvent)]
    record_purchase = partial(_record_purchase, engine)
    try:
        outcomes = await engine.rewards.record_order_events(order_events) if order_events else []
        outcomes = [outcome for outcome in outcomes if outcome is not UNCHANGED_ORDER]
        for entry in entries:
            match entry:
                case UnitLink():
                    outcomes += await engine.payment_links.link_unit(entry, record_purchase)
                case UnattributedPayment():
                    outcomes += await engine.payment_links.add_payment(entry, record_purchase)
                case UnitReward():
                    outcomes.append(await record_purchase(entry))
    except InvalidInputError as error:
        # A fault of the event would be an `UnusableEventError`, so this one must not become a 422.
        raise RuntimeError("the engine failed to record a validated webhook event") from error
    if outcomes:
        status, detail = merge_outcomes(outcomes)
        return Receipt(status=status, detail=detail)
    if any(isinstance(entry, UnattributedPayment) for entry in entries):
        return Receipt(
            status="pending", detail="the payment names no unit; it counts when another event does"
        )
    if any(isinstance(entry, UnitLink) for entry in entries):
        return Receipt(
            status="ignored", detail="nothing is paid yet; the unit is stored for the later payment"
        )
    return Receipt(status="ignored", detail=UNCHANGED_ORDER.detail)


async def _record_purchase(engine: Engine, purchase: UnitReward) -> RewardOutcome:
    """Validate and record in separate steps, to distinguish an unusable purchase from an engine failure."""
    # The sender is authenticated, so a future time is clock skew, which must not lose the purchase.
    now = get_datetime()
    overrides = {"goal": engine.config.webhook_goal, "occurred_at": min(purchase.occurred_at or now, now)}
    await engine.rewards.refresh_targets([engine.config.webhook_goal])
    listener_count = engine.rewards.count_listeners(engine.config.webhook_goal)
    async with engine.rewards.fan_out_limiter.reserve_slot(listener_count):
        try:
            reward = engine.rewards.validate_unit_reward(purchase.model_copy(update=overrides))
        except InvalidInputError as error:
            raise UnusableEventError(str(error)) from None
        [outcomes] = await engine.rewards.record_batch([reward])
    assert not isinstance(outcomes, InvalidInputError)  # Only an error that was passed in is returned.
    if {outcome.status for outcome in outcomes.values()} == {"rejected"}:
        raise UnusableEventError(merge_outcomes(outcomes.values()).detail)
    return merge_outcomes(outcomes.values())
