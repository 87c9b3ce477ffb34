"""The bodies of choose, reward, refund and ranking requests."""

import re
from typing import Annotated, Any, Self

from pydantic import AwareDatetime, BeforeValidator, ConfigDict, Field, StringConstraints, model_validator

from banditd import limits
from banditd.domain.settings import Currency, Name
from banditd.learning.design import MAX_VARIANTS
from banditd.validation import InputModel

Text = Annotated[str, StringConstraints(max_length=limits.MAX_ID_LENGTH, pattern=r"^[^\x00]+$")]
Id = Text | Annotated[int, Field(strict=True, gt=-(10**38), lt=10**38)]
"""An integer and its decimal string are the same id."""
_DECIMAL = re.compile(r"[-+]?[0-9]{1,20}(\.[0-9]{1,20})?")


def _parse_decimal(value: object) -> object:
    """Accept a number as the APIs of shops print money, such as "59.90"."""
    if not isinstance(value, str):
        return value
    if not _DECIMAL.fullmatch(value):
        raise ValueError('must be a number, or a decimal string such as "59.90"')
    return float(value)


_DecimalText = Annotated[str, StringConstraints(pattern=f"^{_DECIMAL.pattern}$")]
_Number = Annotated[float, Field(strict=True, gt=-limits.MAX_REWARD_VALUE, lt=limits.MAX_REWARD_VALUE)]
_Amount = Annotated[float, Field(strict=True, ge=0, lt=limits.MAX_REWARD_VALUE)]
Value = Annotated[_Number, BeforeValidator(_parse_decimal, json_schema_input_type=_Number | _DecimalText)]
Money = Annotated[_Amount, BeforeValidator(_parse_decimal, json_schema_input_type=_Amount | _DecimalText)]


def _configure_example(**fields: str | float | list[str]) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": [{**fields}]})  # type: ignore[dict-item]


class UnitRequest(InputModel):
    """The unit that a decision is requested for."""

    unit_id: Id | None = None
    """The visitor or account that keeps its variant. Without it, every call makes a new decision."""
    context: Annotated[dict[Text, Any], Field(max_length=100)] | None = None
    """Any attributes of the visit, for `audience` and `context`. Those that neither names are ignored."""
    record: bool = Field(True, strict=True)
    """`false` returns the unit's existing decision, and never enrols it."""
    user_agent: str | None = Field(None, max_length=4096)
    """The visitor's User-Agent header, to keep crawlers out of the results."""


class Choose(UnitRequest):
    model_config = _configure_example(unit_id="visitor-42")

    force: Name | None = None
    """Serve this variant, and record nothing."""


class RewardFields(InputModel):
    """The fields that every reward has."""

    value: Value | None = None
    """Required for an amount or a score. For a binary reward it is 0 or 1, and 1 by default."""
    event_id: Id | None = None
    """Your id for this event, such as the order number. A repeat is counted once."""
    occurred_at: AwareDatetime | None = None
    """By default, the time of receipt."""
    goal: Name | None = None
    currency: Currency | None = None


class Reward(RewardFields):
    """A reward for one decision, which is identified by `decision_id` or `unit_id`."""

    model_config = _configure_example(unit_id="visitor-42", event_id="order-1001")

    decision_id: Text | None = None
    unit_id: Id | None = None


class UnitReward(RewardFields):
    """A reward for each of a unit's experiments that has the goal. The default goal is `conversion`."""

    model_config = _configure_example(unit_id="visitor-42", value=59.9, event_id="order-1001")

    unit_id: Id | None


class Refund(InputModel):
    """Money returned on an order: either the running total, or one refund with its own id."""

    model_config = _configure_example(event_id="order-1001", refunded_total=15)

    event_id: Id
    """The `event_id` of the order."""
    refunded_total: Money | None = None
    """The total that has been refunded on the order so far."""
    refund_id: Id | None = None
    amount: Money | None = None
    """The amount of the single refund `refund_id`."""
    currency: Currency | None = None
    """By default, the currency in which the order was sent. Another currency is converted."""
    reversed: bool = Field(False, strict=True)
    """`true` reports that the refund `refund_id` failed or was cancelled, which is final."""

    @model_validator(mode="after")
    def _check_total_or_single_refund(self) -> Self:
        is_single_refund = self.refunded_total is None
        if (self.refund_id is not None, self.amount is not None) != (is_single_refund, is_single_refund):
            raise ValueError("give refunded_total, or else both refund_id and amount")
        if self.reversed and not is_single_refund:
            raise ValueError("reversed needs the refund_id and amount of the refund that failed")
        return self


class Preference(InputModel):
    model_config = _configure_example(ranking=["orange", "blue"], event_id="rater-7-task-12")

    ranking: list[Name] = Field(min_length=2, max_length=MAX_VARIANTS)
    """Two or more variants, the best first."""
    event_id: Id
    """Your id for this ranking. A repeat is counted once."""
