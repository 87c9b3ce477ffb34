"""Compute what an order is worth from everything that was reported about it.

The result depends only on the set of events, never on their order or repetition.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from banditd.domain.currency import Conversion, EuroRates, find_rate
from banditd.domain.goals import ORDERS_GOAL
from banditd.domain.requests import Refund

type AccountKey = tuple[int, str | None, str]
"""(experiment key, decision id, goal)"""

OrderEventKind = Literal[
    "refund",
    "chargeback",
    "reversal",
    "cancellation",
    "revision",
    "price",
    "link",
    "credit",
    "unconverted",
    "recheck",
]
_AMOUNT_KINDS = ("refund", "chargeback", "reversal", "revision")


class OrderEvent(NamedTuple):
    """One fact about an order. Journal entries and `orders` rows depend on the order of these fields.

    kind            meaning
    refund          the refund `reference` returned `amount`; without a reference, all refunds so far did
    chargeback      the lost dispute `reference` took `amount`, in addition to the refunds
    reversal        the refund or dispute `reference`, of `amount`, failed or was won. This is final
    cancellation    the whole order is returned
    revision        the order's total is `amount` as of `reported_at`
    price           the order's total is `amount` in the customer's currency as of `reported_at`
    link            `reference` is another id of the same money, such as an invoice's payment
    credit          the order was counted. `reference` is its goal, if it is certainly a purchase
    unconverted     an amount in `currency` awaits an exchange rate
    recheck         nothing new was reported, but the order was evaluated again
    """

    event_id: str
    """The id of the order."""
    reference: str | None
    amount: float
    received_at: float
    currency: str | None = None
    kind: OrderEventKind = "refund"
    reported_at: float | None = None
    """When the sender observed the fact."""
    created_at: float | None = None
    """For a reversal, when its refund was created."""

    def is_implied_by(self, earlier: OrderEvent) -> bool:
        """Return whether this event adds nothing to an earlier one."""
        is_same_subject = (self.event_id, self.kind, self.reference, self.currency) == (
            earlier.event_id,
            earlier.kind,
            earlier.reference,
            earlier.currency,
        )
        if not is_same_subject or self.kind == "recheck":
            return False
        # A total can fall again, so totals of different times are different facts.
        is_total = self.reference is None and self.kind in ("refund", "revision")
        if (is_total or self.kind == "reversal") and self.reported_at != earlier.reported_at:
            return False
        return self.amount <= earlier.amount


class OrderCredit(NamedTuple):
    """The entry with which an order was counted in one account."""

    event_id: str
    account_key: AccountKey
    sent_value: float
    conversion: Conversion
    order_currency: str | None
    """The currency of `sent_value`: the one that was sent, or else the goal's."""


class CreditValue(NamedTuple):
    """What a credit is worth now, in the currency in which it was sent."""

    gross: float
    refunded: float
    is_void: bool = False
    """True if the same money is counted under another id of the order."""


@dataclass(slots=True, eq=False)
class Order:
    """An order under all of its linked ids."""

    last_sequences: dict[str, int]
    """The sequence number of the latest row, by id."""
    events: list[OrderEvent] = field(default_factory=list)
    credits: list[OrderCredit] = field(default_factory=list)

    def compute_credit_value(self, credit: OrderCredit) -> CreditValue:
        experiment_key, _, goal = credit.account_key
        if any(
            other.event_id < credit.event_id and other.account_key[::2] == (experiment_key, goal)
            for other in self.credits
        ):
            return CreditValue(0.0, 0.0, is_void=True)
        # An event of another goal can have the same id by coincidence, such as sign-up 1001 and order 1001.
        purchase_goals = {event.reference for event in self.events if event.kind == "credit"} - {None}
        if purchase_goals and goal not in (*purchase_goals, ORDERS_GOAL):
            return CreditValue(credit.sent_value, 0.0)

        events = [event for event in self.events if _matches_currency(event, credit.order_currency)]
        revisions = [
            (event.reported_at or 0.0, event.amount)
            for event in events
            if event.kind == "revision" and event.event_id == credit.event_id
        ]
        gross = max(revisions)[1] if revisions else credit.sent_value
        refunded = sum(
            compute_refunded_total(event for event in events if event.event_id == event_id)
            for event_id in self.last_sequences
        )
        return CreditValue(gross, min(gross, refunded))

    def convert_foreign_events(self, euro_rates: EuroRates) -> Iterator[OrderEvent]:
        """Yield a copy, in the order's currency, of each amount that has none yet.

        Storing the copy fixes its rate. An amount that has no rate yields an `unconverted` event.
        """
        for credit in {credit.order_currency: credit for credit in self.credits}.values():
            target = credit.order_currency
            if target is None:
                continue
            converted = {_identify_fact(event) for event in self.events if event.currency == target}
            for event in list(self.events):
                source = event.currency
                if (
                    event.kind not in _AMOUNT_KINDS
                    or source in (None, target)
                    or _identify_fact(event) in converted
                ):
                    continue
                assert source is not None
                rate = self._find_own_rate(credit, source) or find_rate(euro_rates, source, target)
                if rate is None:
                    yield OrderEvent(event.event_id, None, 0.0, event.received_at, source, "unconverted")
                else:
                    converted.add(_identify_fact(event))
                    yield event._replace(amount=round(event.amount * rate, 9), currency=target)

    def _find_own_rate(self, credit: OrderCredit, source: str) -> float | None:
        """Return the rate from `source` to the order's currency that applied to the order itself."""
        prices = [
            event
            for event in self.events
            if event.kind == "price" and event.currency == source and event.amount
        ]
        if price := max(prices, key=lambda event: event.amount, default=None):
            # An edit changes the total in both currencies, so the two must be of the same time.
            totals = [
                event.amount
                for event in self.events
                if (event.kind, event.reported_at) == ("revision", price.reported_at)
                and event.currency == credit.order_currency
            ]
            return max(totals, default=credit.sent_value) / price.amount
        for other in self.credits:
            sent_currency, currency, rate = other.conversion
            if (sent_currency, currency) == (credit.order_currency, source) and rate:
                return 1 / rate
        return None


def build_refund_event(refund: Refund, now: float) -> OrderEvent:
    refund_id = None if refund.refund_id is None else str(refund.refund_id)
    amount = refund.refunded_total or refund.amount or 0.0
    kind: OrderEventKind = "reversal" if refund.reversed else "refund"
    return OrderEvent(str(refund.event_id), refund_id, amount, now, refund.currency, kind)


def compute_refunded_total(events: Iterable[OrderEvent]) -> float:
    """Return the money that was returned under one id of an order. It is infinite after a cancellation.

    Refunds can be reported one by one, as running totals, or both, so the larger figure applies.
    """
    totals: list[OrderEvent] = []
    amounts: dict[str, float] = defaultdict(float)
    chargeback_ids: set[str] = set()
    reversals: dict[str, OrderEvent] = {}
    for event in sorted(events, key=lambda event: event.reported_at or math.inf):
        if event.kind == "cancellation":
            return math.inf
        if event.reference is None:
            if event.kind == "refund":
                totals.append(event)
        elif event.kind == "reversal":
            reversals.setdefault(event.reference, event)  # The earliest report is closest to the reversal.
        elif event.kind in ("refund", "chargeback"):
            amounts[event.reference] = max(event.amount, amounts[event.reference])
            if event.kind == "chargeback":
                chargeback_ids.add(event.reference)
    effective = {reference: amount for reference, amount in amounts.items() if reference not in reversals}
    chargebacks = math.fsum(amount for reference, amount in effective.items() if reference in chargeback_ids)
    refunds = math.fsum(amount for reference, amount in effective.items() if reference not in chargeback_ids)
    corrected_totals = (total.amount - _sum_included_reversals(total, reversals.values()) for total in totals)
    return chargebacks + max([refunds, *corrected_totals])


def _sum_included_reversals(total: OrderEvent, reversals: Iterable[OrderEvent]) -> float:
    """Return the part of a running total that comes from refunds that were reversed after it was reported."""
    if total.reported_at is None:
        return math.fsum(reversal.amount for reversal in reversals)
    return math.fsum(
        reversal.amount
        for reversal in reversals
        if (reversal.created_at or -math.inf) <= total.reported_at <= (reversal.reported_at or math.inf)
    )


def _matches_currency(event: OrderEvent, order_currency: str | None) -> bool:
    return event.currency is None or order_currency is None or event.currency == order_currency


def _identify_fact(event: OrderEvent) -> tuple[object, ...]:
    """Return what an event has in common with its copies in other currencies."""
    return event.event_id, event.kind, event.reference, event.reported_at, event.received_at
