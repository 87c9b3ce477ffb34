"""Commit rewards and refunds with optimistic concurrency control.

A batch reads its accounts and orders, applies the reward rules in memory, and inserts the new rows in one
statement. No lock is held in between, so a frozen worker blocks nobody. Each row takes the next sequence
number of its account or order. A batch that read stale state therefore violates a primary key, writes
nothing, and is evaluated again.
"""

from collections.abc import Collection, Sequence
from typing import Any

from banditd import limits
from banditd.database import tables
from banditd.database.backends.base import Database, KeyQuery, ResultRows, WriteConflictError
from banditd.database.deltas import build_delta_rows
from banditd.database.exchange_rates import get_euro_rates
from banditd.database.linked_rewards import add_conversions_to_deltas, redirect_rewards
from banditd.database.reward_spellings import select_stored_spellings
from banditd.database.unmatched_rewards import UnmatchedRow, build_unmatched_rows
from banditd.domain.currency import Conversion
from banditd.domain.orders import OrderCredit, OrderEvent
from banditd.domain.reward_batch import Account, RewardBatch, RewardEvent
from banditd.domain.reward_rules import RewardBalance, RewardCandidate, RewardOutcome
from banditd.domain.run_selection import spans_several_runs
from banditd.errors import UnavailableError
from banditd.runtime.clock import get_time

MAX_ATTEMPTS = 50

type _AccountRequest = tuple[int, str | None, str, str | None]
"""(experiment key, decision id, goal, event id)"""

_EMPTY_BALANCE = RewardBalance()

# The latest entry is read with subqueries, because a join can be planned as a scan while the table is small.
_FROM_LATEST_ENTRY = """
FROM rewards WHERE experiment = requested.experiment AND decision_id = requested.id AND goal = requested.goal
ORDER BY sequence DESC LIMIT 1
"""
FIND_ACCOUNTS = KeyQuery(
    (("experiment", int), ("id", str), ("goal", str), ("event_id", str)),
    f"""
    SELECT requested.position, decisions.variant, decisions.segment, decisions.decided_at,
           decisions.control_probability,
           (SELECT sequence {_FROM_LATEST_ENTRY}),
           (SELECT total {_FROM_LATEST_ENTRY}),
           (SELECT converted {_FROM_LATEST_ENTRY}),
           (SELECT currency FROM currencies
            WHERE experiment = requested.experiment AND goal = requested.goal),
           -- Any run counts (see domain.runs). The expression also makes the planner use the event_id index.
           (SELECT 1 FROM rewards WHERE event_id = requested.event_id AND goal = requested.goal
                                    AND abs(experiment - requested.experiment) < {limits.MAX_RUNS} LIMIT 1)
    FROM {{requested}}
    LEFT JOIN decisions ON decisions.experiment = requested.experiment AND decisions.id = requested.id
        AND coalesce(decisions.claims <> '', true)
    """,
)
FIND_ORDER_ROWS = KeyQuery(
    (("event_id", str),),
    """
    SELECT orders.sequence, orders.event_id, orders.refund_id, orders.refunded, orders.received_at,
           orders.currency, coalesce(orders.kind, 'refund'), orders.reported_at, orders.created_at
    FROM {requested} LEFT JOIN orders ON orders.event_id = requested.event_id
    """,
)
FIND_ORDER_CREDITS = KeyQuery(
    (("event_id", str),),
    """
    SELECT rewards.event_id, rewards.experiment, rewards.decision_id, rewards.goal,
           coalesce(rewards.original_value, rewards.value),
           coalesce(rewards.original_currency, rewards.currency),
           rewards.currency, rewards.exchange_rate
    FROM {requested} LEFT JOIN rewards ON rewards.event_id = requested.event_id AND rewards.type = 'amount'
    """,
)
FIND_REFUNDED_TOTALS = KeyQuery(
    (("experiment", int), ("id", str)),
    """
    SELECT requested.experiment, requested.id,
           (SELECT sum(coalesce(original_value, value)) FROM rewards
            WHERE experiment = requested.experiment AND decision_id = requested.id AND type = 'refund')
    FROM {requested}
    """,
)


async def commit_reward_events(
    database: Database, events: Sequence[RewardEvent], *, has_links: bool = False
) -> list[list[RewardOutcome]]:
    """Evaluate the events in order, commit them atomically, and return the outcomes of each."""
    events = await select_stored_spellings(database, events)
    for _ in range(MAX_ATTEMPTS):
        redirected, conversions = await redirect_rewards(database, events) if has_links else (events, {})
        batch = await _load_batch(database, redirected)
        outcomes = [batch.apply_event(event) for event in redirected]
        if conversions:
            add_conversions_to_deltas(conversions, (row[:3] for row in batch.reward_rows), batch.deltas)
        try:
            await _insert_batch(database, batch, build_unmatched_rows(events, outcomes) if has_links else [])
        except WriteConflictError:
            continue
        return outcomes
    raise UnavailableError(f"reward commit failed after {MAX_ATTEMPTS} write conflicts; retry the request")


async def _load_batch(database: Database, events: Sequence[RewardEvent]) -> RewardBatch:
    candidates = [candidate for event in events if not isinstance(event, OrderEvent) for candidate in event]
    candidates += [candidate.build_order_candidate() for candidate in candidates if candidate.keeps_order]
    order_events = [event for event in events if isinstance(event, OrderEvent)]
    order_ids = {
        candidate.event_id
        for candidate in candidates
        if candidate.event_id and candidate.reward_type == "amount"
    }
    order_ids.update(
        event[0].event_id
        for event in events
        if not isinstance(event, OrderEvent) and spans_several_runs(event) and event[0].event_id
    )
    for event in order_events:
        order_ids |= (
            {event.event_id, event.reference}
            if event.kind == "link" and event.reference
            else {event.event_id}
        )
    account_requests: list[_AccountRequest] = [
        (candidate.experiment_key, candidate.decision_id, candidate.goal, candidate.event_id)
        for candidate in candidates
    ]
    batch = RewardBatch(get_time())
    # Orders are read first, so that any event of theirs that commits during the later reads causes a
    # conflict.
    if order_ids:
        await _load_orders(database, batch, order_ids)
    credit_rows = await _fetch_credit_rows(database, batch.orders)
    account_requests += [
        (experiment_key, decision_id, goal, None) for _, experiment_key, decision_id, goal, *_ in credit_rows
    ]
    if account_requests:
        await _load_accounts(database, batch, account_requests)
    for event_id, experiment_key, decision_id, goal, sent_value, sent_currency, currency, rate in credit_rows:
        conversion = Conversion(sent_currency, currency, rate if sent_currency != currency else 1.0)
        order_currency = sent_currency or batch.goal_currencies.get((experiment_key, goal))
        credit = OrderCredit(
            event_id, (experiment_key, decision_id, goal), sent_value, conversion, order_currency
        )
        batch.get_order(event_id).credits.append(credit)
    stored_kinds = {event.kind for order in batch.orders.values() for event in order.events}
    if order_events or stored_kinds - {"credit"}:
        decision_keys = {(experiment_key, decision_id) for _, experiment_key, decision_id, *_ in credit_rows}
        decision_keys.update(candidate[:2] for candidate in candidates if candidate.event_id)
        await _load_refunded_totals(database, batch, decision_keys)
    if len(_list_currencies(batch, candidates, order_events)) > 1:
        batch.euro_rates = await database.read(get_euro_rates)
    return batch


def _list_currencies(
    batch: RewardBatch, candidates: Sequence[RewardCandidate], order_events: Sequence[OrderEvent]
) -> set[str | None]:
    currencies: set[str | None] = {candidate.currency for candidate in candidates}
    currencies.update(candidate.declared_currency for candidate in candidates)
    currencies.update(batch.goal_currencies.values(), (event.currency for event in order_events))
    for order in batch.orders.values():
        currencies.update(
            (event.currency for event in order.events), (credit.order_currency for credit in order.credits)
        )
    return currencies - {None}


async def _load_orders(database: Database, batch: RewardBatch, event_ids: set[str]) -> None:
    """Load the stored events of these orders, and of every id that is linked to them."""
    loaded_ids: set[str] = set()
    while event_ids:
        loaded_ids |= event_ids
        rows = await database.fetch_by_keys(FIND_ORDER_ROWS, [(event_id,) for event_id in event_ids])
        for sequence, *fields in rows:
            if not sequence:
                continue
            event = OrderEvent(*fields)
            order = batch.get_order(event.event_id)
            order.events.append(event)
            order.last_sequences[event.event_id] = max(sequence, order.last_sequences[event.event_id])
            if event.kind == "link" and event.reference:
                batch.merge_orders(event.event_id, event.reference)
        event_ids = batch.orders.keys() - loaded_ids


async def _fetch_credit_rows(database: Database, event_ids: Collection[str]) -> ResultRows:
    """Return the entries that counted these orders. A new order has no stored events, and needs no query."""
    if not event_ids:
        return []
    rows = await database.fetch_by_keys(FIND_ORDER_CREDITS, [(event_id,) for event_id in event_ids])
    return [row for row in rows if row[0]]


async def _load_accounts(database: Database, batch: RewardBatch, requests: list[_AccountRequest]) -> None:
    for row in await database.fetch_by_keys(FIND_ACCOUNTS, requests):
        index, variant_index, segment, decided_at, control_probability = row[:5]
        entry_count, total, converted, currency, is_counted = row[5:]
        experiment_key, decision_id, goal, event_id = requests[index]
        balance = RewardBalance(entry_count, total, bool(converted)) if entry_count else _EMPTY_BALANCE
        batch.accounts[experiment_key, decision_id, goal] = Account(
            variant_index, segment, decided_at, balance, control_probability
        )
        if currency:
            batch.goal_currencies[experiment_key, goal] = currency
        if is_counted:
            batch.counted_events.add((experiment_key, goal, event_id))


async def _load_refunded_totals(database: Database, batch: RewardBatch, keys: set[tuple[Any, ...]]) -> None:
    """Load what has been refunded to these decisions, each given as (experiment key, decision id)."""
    if keys:
        for experiment_key, decision_id, total in await database.fetch_by_keys(FIND_REFUNDED_TOTALS, [*keys]):
            batch.refunded_units.totals[experiment_key, decision_id] = total or 0.0


async def _insert_batch(database: Database, batch: RewardBatch, unmatched_rows: list[UnmatchedRow]) -> None:
    if batch.deltas or batch.order_rows:
        await database.insert_rows(
            {
                tables.currencies: [(*row, None) for row in batch.currency_rows],
                tables.orders: batch.order_rows,
                tables.rewards: batch.reward_rows,
                tables.unmatched_rewards: unmatched_rows,
                tables.deltas: build_delta_rows(batch.deltas),
            }
        )
