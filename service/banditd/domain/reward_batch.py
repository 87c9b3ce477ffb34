"""Apply a batch of rewards and order events to the stored balances, and produce the rows to insert."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from itertools import permutations
from typing import Any

from banditd.domain.currency import Conversion, EuroRates, build_conversion
from banditd.domain.deltas import ResultDelta
from banditd.domain.orders import AccountKey, CreditValue, Order, OrderCredit, OrderEvent
from banditd.domain.refunded_units import RefundedUnits
from banditd.domain.revenue import build_revenue_change
from banditd.domain.reward_rules import (
    COUNTED,
    NO_DECISION,
    RewardBalance,
    RewardCandidate,
    RewardOutcome,
    evaluate_reward,
)
from banditd.domain.run_selection import select_runs, spans_several_runs
from banditd.domain.runs import are_runs_of_one_experiment

type RewardEvent = list[RewardCandidate] | OrderEvent
"""One reward, with a candidate for each experiment that it may count in, or one event about an order."""

DUPLICATE_ORDER_EVENT = RewardOutcome("duplicate", "this event, or a higher total, is already recorded")
UNCHANGED_ORDER = RewardOutcome("duplicate", "the event changes the amount of no counted order")

_NO_CONVERSION = Conversion(None, None)


@dataclass(slots=True)
class Account:
    """A decision with its balance for one goal. `decided_at` is None if the decision does not exist."""

    variant_index: int
    segment: int
    decided_at: float | None
    balance: RewardBalance
    control_probability: float | None = None


class RewardBatch:
    """The stored state that a batch of events depends on, and the rows that the batch adds.

    The caller fills the state, calls `apply_event` for each event in order, and inserts the rows in one
    transaction. Each row has the columns of its table, in order.
    """

    def __init__(self, now: float) -> None:
        self._now = now
        self.accounts: dict[AccountKey, Account] = {}
        self.orders: dict[str, Order] = {}
        """By id. Linked ids share one `Order`."""
        self.counted_events: set[tuple[int, str, str | None]] = set()
        """(experiment key, goal, event id)"""
        self.goal_currencies: dict[tuple[int, str], str] = {}
        """By (experiment key, goal)."""
        self.euro_rates: EuroRates = {}
        self.refunded_units = RefundedUnits()
        """By (experiment key, decision id)."""

        self.reward_rows: list[tuple[Any, ...]] = []
        self.order_rows: list[tuple[Any, ...]] = []
        self.currency_rows: list[tuple[Any, ...]] = []
        self.deltas: dict[int, ResultDelta] = defaultdict(lambda: ResultDelta(rewards={}, outcomes={}))
        """By experiment key."""

    def get_order(self, event_id: str) -> Order:
        return self.orders.get(event_id) or self.orders.setdefault(event_id, Order({event_id: 0}))

    def merge_orders(self, event_id: str, linked_id: str) -> Order:
        order, linked = self.get_order(event_id), self.get_order(linked_id)
        if order is not linked:
            order.last_sequences |= linked.last_sequences
            order.events += linked.events
            order.credits += linked.credits
            self.orders |= dict.fromkeys(linked.last_sequences, order)
        return order

    def apply_event(self, event: RewardEvent) -> list[RewardOutcome]:
        """Return one outcome for an order event, or one for each candidate of a reward."""
        if isinstance(event, OrderEvent):
            return [self._apply_order_event(event)]
        if spans_several_runs(event):
            outcomes = self._apply_to_selected_runs(event)
        else:
            outcomes = [self._apply_candidate(candidate) for candidate in event]
        # A unit is seldom in every experiment that has the goal. The reward is recorded as unmatched only
        # if it matches none of them, and only in an experiment's latest run.
        unmatched_keys: Collection[int] = ()
        if all(outcome.status == "unmatched" for outcome in outcomes):
            unmatched_keys = {item.experiment_key for item in event if not item.is_veto}
            unmatched_keys -= {item.experiment_key - 1 for item in event}
        for candidate, (status, detail) in zip(event, outcomes, strict=True):
            if status != "unmatched" or candidate.experiment_key in unmatched_keys:
                status_counts = self.deltas[candidate.experiment_key]["outcomes"]
                status_counts[status] = status_counts.get(status, 0) + 1
                if status != "counted":
                    self._add_health_signal(candidate, status, detail or "")
        return outcomes

    def _apply_to_selected_runs(self, event: list[RewardCandidate]) -> list[RewardOutcome]:
        selected_keys, entry_count = select_runs(event, self._evaluate_candidate), len(self.reward_rows)
        outcomes = [
            self._apply_candidate(candidate) if candidate.experiment_key in selected_keys else NO_DECISION
            for candidate in event
        ]
        if (event_id := event[0].event_id) and len(self.reward_rows) > entry_count:
            # A concurrent retry may select another run. Only a row of the order makes the two conflict.
            marker = OrderEvent(event_id, None, 0.0, event[0].received_at, None, "recheck")
            self._add_order_row(self.get_order(event_id), marker)
        return outcomes

    def _evaluate_candidate(self, candidate: RewardCandidate) -> RewardOutcome:
        experiment_key, goal, event_id = candidate.experiment_key, candidate.goal, candidate.event_id
        account = self.accounts[experiment_key, candidate.decision_id, goal]
        is_event_counted = event_id is not None and self._is_counted(experiment_key, goal, event_id)
        return evaluate_reward(candidate, account.decided_at, account.balance, is_event_counted, self._now)

    def _add_health_signal(self, candidate: RewardCandidate, status: str, detail: str) -> None:
        """Add an uncounted reward to the delta, unless a correct integration also causes such rewards."""
        delta, at = self.deltas[candidate.experiment_key], candidate.received_at
        account = self.accounts[candidate.experiment_key, candidate.decision_id, candidate.goal]
        if status == "rejected" and candidate.reward_type != "preference":
            delta.setdefault("signals", []).append(("rejected_rewards", detail, 1, at, at))
        elif status == "unmatched" and candidate.decision_id is not None:
            delta.setdefault("signals", []).append(("unmatched", "", 1, at, at))
        elif status == "expired" and candidate.value and not account.balance.entry_count:
            lag = candidate.occurred_at - (account.decided_at or 0)
            if math.isfinite(lag):  # Retention has erased the time of a decision otherwise.
                entry = candidate.goal, at, account.variant_index, lag / candidate.window_seconds
                delta.setdefault("expired", []).append(entry)

    def _apply_candidate(self, candidate: RewardCandidate) -> RewardOutcome:
        experiment_key, decision_id, goal, reward_type, _, value, _, event_id = candidate[:8]
        if candidate.keeps_order:
            self._apply_candidate(candidate.build_order_candidate())
        account_key = experiment_key, decision_id, goal
        account = self.accounts[account_key]
        outcome = self._evaluate_candidate(candidate)
        if outcome is not COUNTED:
            return outcome
        if account.balance.entry_count and not value and event_id is None:
            return outcome  # A repeated 0 changes nothing, so it needs no row.
        if event_id is not None:
            self.counted_events.add((experiment_key, goal, event_id))
        if candidate.client_bucket is not None and value:
            client = goal, account.variant_index, candidate.client_bucket
            self.deltas[experiment_key].setdefault("clients", []).append(client)
        if reward_type == "amount" and candidate.has_value:
            return self._apply_amount(candidate, account_key)
        entry_type = "event" if reward_type == "amount" else reward_type
        self._add_entry(
            account_key, entry_type, value, candidate.occurred_at, candidate.received_at, event_id
        )
        return outcome

    def _is_counted(self, experiment_key: int, goal: str, event_id: str) -> bool:
        """Return whether the goal has counted the event in any run, under this id or a linked one."""
        if (experiment_key, goal, event_id) in self.counted_events:
            return True
        order = self.orders.get(event_id)
        return bool(
            order
            and any(
                credit.account_key[2] == goal
                and are_runs_of_one_experiment(credit.account_key[0], experiment_key)
                for credit in order.credits
            )
        )

    def _apply_amount(self, candidate: RewardCandidate, account_key: AccountKey) -> RewardOutcome:
        """Count an amount in its goal's currency: the declared one, or else that of the first sale."""
        goal_key = candidate.experiment_key, candidate.goal
        sent_currency = candidate.currency or candidate.declared_currency
        currency = self.goal_currencies.get(goal_key)
        if (
            currency is None
            and (currency := candidate.declared_currency or sent_currency)
            and candidate.value
        ):
            self.goal_currencies[goal_key] = currency
            self.currency_rows.append((*goal_key, currency))
        conversion = build_conversion(self.euro_rates, sent_currency, currency)
        event_id, received_at = candidate.event_id, candidate.received_at
        self._add_entry(
            account_key, "amount", candidate.value, candidate.occurred_at, received_at, event_id, conversion
        )
        if event_id is not None:
            is_purchase = candidate.currency is not None or not candidate.is_secondary_goal
            marker = OrderEvent(
                event_id, candidate.goal if is_purchase else None, 0.0, received_at, None, "credit"
            )
            self._credit_order(
                marker,
                OrderCredit(event_id, account_key, candidate.value, conversion, sent_currency or currency),
            )
        return COUNTED if conversion.rate is not None else _build_unconverted_outcome(sent_currency)

    def _credit_order(self, marker: OrderEvent, credit: OrderCredit) -> None:
        """Register a counted order, and apply the events that arrived before it.

        The marker takes the order's next sequence number, so a concurrent refund causes a write conflict.
        """
        order = self.get_order(credit.event_id)
        if all(event.kind == "credit" and event.reference == marker.reference for event in order.events):
            order.credits.append(credit)  # This is the usual case, in which there is nothing to apply.
            self._add_order_row(order, marker)
            return
        previous_values = _compute_credit_values(order) | {credit: CreditValue(credit.sent_value, 0.0)}
        order.credits.append(credit)
        self._update_order(order, marker, previous_values)

    def _apply_order_event(self, event: OrderEvent) -> RewardOutcome:
        order = self.get_order(event.event_id)
        is_auxiliary = event.kind in ("revision", "price", "link")
        if any(map(event.is_implied_by, order.events)):
            return UNCHANGED_ORDER if is_auxiliary else DUPLICATE_ORDER_EVENT
        entry_count, previous_values = len(self.reward_rows), _compute_credit_values(order)
        if event.kind == "link" and event.reference:
            previous_values |= _compute_credit_values(self.get_order(event.reference))
            order = self.merge_orders(event.event_id, event.reference)
            # Every id is linked directly to every other, so that erasing any of them finds the rest.
            links = {
                (item.event_id, item.reference) for item in (*order.events, event) if item.kind == "link"
            }
            for event_id, linked_id in permutations(order.last_sequences, 2):
                if (event_id, linked_id) not in links:
                    self._add_order_row(order, event._replace(event_id=event_id, reference=linked_id))
        unconverted_currencies = self._update_order(order, event, previous_values)
        if event.currency in unconverted_currencies:
            return _build_unconverted_outcome(event.currency)
        return UNCHANGED_ORDER if is_auxiliary and len(self.reward_rows) == entry_count else COUNTED

    def _update_order(
        self, order: Order, event: OrderEvent, previous_values: dict[OrderCredit, CreditValue]
    ) -> set[str | None]:
        """Store an event, and add an entry for each change that it makes to the value of a credit.

        Returns the currencies of the order's events that have no exchange rate.
        """
        self._add_order_row(order, event)
        # A row under every linked id makes concurrent events under different ids conflict.
        for linked_id in order.last_sequences.keys() - {event.event_id, event.reference}:
            self._add_order_row(order, OrderEvent(linked_id, None, 0.0, event.received_at, None, "recheck"))
        unconverted_currencies = set()
        for derived in order.convert_foreign_events(self.euro_rates):
            if derived.kind != "unconverted" or derived.currency not in unconverted_currencies:
                self._add_order_row(order, derived)
            if derived.kind == "unconverted":
                unconverted_currencies.add(derived.currency)
        for credit, previous in previous_values.items():
            current = order.compute_credit_value(credit)
            changes = [
                ("refund", previous.refunded - current.refunded),
                ("void" if current.is_void else "adjustment", current.gross - previous.gross),
            ]
            # Increases come first, so that the running total never passes through a negative value.
            for entry_type, change in sorted(changes, key=lambda item: -item[1]):
                if (change := round(change, 9)) or (entry_type == "void" and not previous.is_void):
                    at = event.received_at
                    self._add_entry(
                        credit.account_key,
                        entry_type,
                        change,
                        at,
                        at,
                        None,
                        credit.conversion,
                        credit.event_id,
                    )
        return unconverted_currencies

    def _add_order_row(self, order: Order, event: OrderEvent) -> None:
        order.events.append(event)
        order.last_sequences[event.event_id] += 1
        self.order_rows.append((event.event_id, order.last_sequences[event.event_id], *event[1:]))

    def _add_entry(
        self,
        account_key: AccountKey,
        entry_type: str,
        sent_value: float,
        occurred_at: float,
        received_at: float,
        event_id: str | None,
        conversion: Conversion = _NO_CONVERSION,
        order_id: str | None = None,
    ) -> None:
        """Add a value to an account, with its `rewards` row and its part of the experiment's delta."""
        account = self.accounts[account_key]
        if account.decided_at is None:
            return  # The unit was erased between reading the order and reading its account.
        is_money = conversion is not _NO_CONVERSION
        value = conversion.convert_amount(sent_value) if is_money else sent_value
        previous = account.balance
        account.balance = sequence, total, converted = previous.add_value(value)
        assert total is not None
        # fmt: off
        self.reward_rows.append((
            *account_key, sequence, event_id, entry_type, value, conversion.currency, total, converted,
            occurred_at, received_at, order_id,
            *(conversion.build_columns(sent_value) if is_money else (None, None, None)),
        ))
        experiment_key, _, goal = account_key
        delta = self.deltas[experiment_key]
        delta["rewards"].setdefault(goal, []).append((
            account.decided_at, received_at, account.variant_index, account.segment, previous.total, total,
            converted and not previous.converted, account.control_probability,
            None if occurred_at == received_at else occurred_at,
        ))
        if entry_type == "refund" and (refund := self.refunded_units.add_entry(
            account_key[:2], sent_value, account.decided_at, received_at, account.variant_index,
            account.segment,
        )):
            delta.setdefault("refunds", []).append(refund)
        # fmt: on
        if is_money and (
            change := build_revenue_change(
                account.variant_index, entry_type, sent_value, event_id is not None, conversion
            )
        ):
            delta.setdefault("revenue", {}).setdefault(goal, []).append(change)


def _compute_credit_values(order: Order) -> dict[OrderCredit, CreditValue]:
    return {credit: order.compute_credit_value(credit) for credit in order.credits}


def _build_unconverted_outcome(currency: str | None) -> RewardOutcome:
    detail = (
        f"there is no exchange rate for an amount in {currency}; it is stored, and counts once one is set"
    )
    return RewardOutcome("unconverted", detail)
