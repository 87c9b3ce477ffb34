"""Translate Segment's messages into links, refunds and rewards. This module does no I/O."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationError,
)

from banditd.domain.orders import OrderEvent
from banditd.domain.requests import Id, UnitReward, Value
from banditd.domain.settings import Currency
from banditd.domain.unit_ids import is_placeholder_id
from banditd.integrations.entries import UnusableEventError, build_order_event

PURCHASE_NAMES = frozenset(("ordercompleted", "completedorder"))
"""As `fold_event_name` returns them. The second is from version 1 of Segment's e-commerce specification."""
REFUND_NAMES = frozenset(("orderrefunded", "refundedorder"))
MAX_EVENT_NAME_LENGTH = 200
MAX_IGNORED_CLOCK_SKEW = timedelta(seconds=20)
"""A smaller difference between `sentAt` and the time of arrival may be the time in transit."""


def _normalize_id(value: Any) -> object:
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)  # The Python library sends a `Decimal`, such as a NUMERIC column's, as a float.
    return None if is_placeholder_id(value) else value


_Time = Annotated[datetime, AfterValidator(lambda time: time if time.tzinfo else time.replace(tzinfo=UTC))]
_OptionalId = Annotated[Id | None, BeforeValidator(_normalize_id)]
_OptionalValue = Annotated[Value | None, BeforeValidator(lambda value: None if value == "" else value)]
_TIME_ADAPTER: TypeAdapter[datetime] = TypeAdapter(_Time)
_VALUE_ADAPTER: TypeAdapter[float] = TypeAdapter(Value)


class _Identities(BaseModel):
    user_id: _OptionalId = Field(None, alias="userId")
    anonymous_id: _OptionalId = Field(None, alias="anonymousId")
    previous_id: _OptionalId = Field(None, alias="previousId")


class _Properties(BaseModel):
    order_id: _OptionalId = Field(None, validation_alias=AliasChoices("order_id", "orderId"))
    total: _OptionalValue = None
    revenue: Any = None
    """Like `value`, it is validated only if it is the amount."""
    value: Any = None
    currency: Annotated[Currency | None, BeforeValidator(lambda value: value or None)] = None


class _Track(_Identities):
    message_id: _OptionalId = Field(None, alias="messageId")
    timestamp: _Time | None = Field(None, validation_alias=AliasChoices("timestamp", "originalTimestamp"))
    properties: Annotated[_Properties, BeforeValidator(lambda value: value or {})] = _Properties()


@dataclass(slots=True)
class Translation:
    """What one message asks for."""

    link: tuple[str | int, str | int] | None = None
    """(unit id, alias)"""
    order_event: OrderEvent | None = None
    reward: UnitReward | None = None
    """Without its goal."""


@lru_cache(maxsize=4_096)
def fold_event_name(name: str) -> str:
    """Return the form that `Order Completed`, `order_completed` and `orderCompleted` have in common."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def get_event_name(message: object) -> str | None:
    """Return the name of a `track` message, or None for any other message."""
    match message:
        case {"type": "track", "event": str(name)} if name.strip():
            return name[:MAX_EVENT_NAME_LENGTH]
    return None


def compute_clock_skew(sent_at: object, now: datetime) -> timedelta:
    """Return how far the sender's clock is behind, from the time `sent_at` that it read when sending."""
    with suppress(ValidationError):
        skew = now - _TIME_ADAPTER.validate_python(sent_at)
        if abs(skew) > MAX_IGNORED_CLOCK_SKEW:
            return skew
    return timedelta()


def translate_message(
    message: object, goals: Sequence[str | None], now: datetime, clock_skew: timedelta
) -> Translation:
    """Translate a message, whose event has `goals`. Raise `ValidationError` or `UnusableEventError`.

    The fields of a message that asks for nothing are not validated.
    """
    if not isinstance(message, Mapping) or not isinstance(message_type := message.get("type"), str):
        raise UnusableEventError("a message must be an object with a type, such as track")
    if message_type in ("identify", "alias"):
        ids = _Identities.model_validate(message)
        alias = ids.anonymous_id if message_type == "identify" else ids.previous_id
        if message_type == "alias" and None in (ids.user_id, alias):
            raise UnusableEventError("an alias needs a userId and a previousId that are not placeholders")
        return Translation(_build_link(ids.user_id, alias))
    if message_type != "track":
        return Translation()
    if (name := get_event_name(message)) is None:
        raise UnusableEventError("event: a track message needs the name of its event")
    is_refund = fold_event_name(name) in REFUND_NAMES
    if not (goals or is_refund):
        return Translation()

    track = _Track.model_validate(message)
    translation = Translation(order_event=_build_refund(track) if is_refund else None)
    unit_id = track.anonymous_id if track.user_id is None else track.user_id
    if goals and unit_id is not None:
        # The decision may be under either id, and Segment too takes them for one person.
        translation.link = _build_link(track.user_id, track.anonymous_id)
        properties = track.properties
        translation.reward = UnitReward(
            unit_id=unit_id,
            value=_get_value(properties, is_purchase=fold_event_name(name) in PURCHASE_NAMES),
            currency=properties.currency,
            event_id=track.message_id if properties.order_id is None else properties.order_id,
            occurred_at=_correct_time(track.timestamp, now, clock_skew),
        )
    elif not is_refund:
        raise UnusableEventError("the event needs a userId or an anonymousId that is not a placeholder")
    return translation


def _build_link(unit_id: str | int | None, alias: str | int | None) -> tuple[str | int, str | int] | None:
    return None if unit_id is None or alias is None or str(unit_id) == str(alias) else (unit_id, alias)


def _get_value(properties: _Properties, *, is_purchase: bool) -> float | None:
    if properties.total is not None:
        return properties.total
    name = "value" if properties.revenue in (None, "") else "revenue"
    amount = getattr(properties, name)
    try:
        return None if amount in (None, "") else _VALUE_ADAPTER.validate_python(amount)
    except ValidationError:
        if is_purchase or name == "revenue":
            raise UnusableEventError(
                f'properties.{name}: must be a number, or a string such as "59.90"'
            ) from None
        return None  # Other events also use this property for text, such as the option that was selected.


def _correct_time(timestamp: datetime | None, now: datetime, clock_skew: timedelta) -> datetime | None:
    """Return the time on the service's clock. One in the future is an error of the sender's clock too."""
    if timestamp is None:
        return None
    try:
        return min(timestamp + clock_skew, now)
    except OverflowError:
        raise UnusableEventError("timestamp: it is out of range once it is corrected by sentAt") from None


def _build_refund(track: _Track) -> OrderEvent:
    """Return one refund, or without a message id the order's refunded total, so that a retry is harmless."""
    properties = track.properties
    if properties.order_id is None:
        raise UnusableEventError("properties.order_id: a refund needs the id of its order")
    if properties.total is None:
        return build_order_event("cancellation", properties.order_id)
    # Some shops send a refund as a negative total.
    amount = abs(properties.total)
    return build_order_event("refund", properties.order_id, track.message_id, amount, properties.currency)
