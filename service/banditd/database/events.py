"""Read an experiment's stored events: as deltas for a recount, and as pages for retention."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import orjson
from sqlalchemy import ColumnElement, Connection, Select, func, select

from banditd.database.tables import decisions, rankings, rewards
from banditd.domain.currency import Conversion
from banditd.domain.deltas import ResultDelta, RevenueChange
from banditd.domain.refunded_units import RefundedUnits
from banditd.domain.revenue import build_revenue_change
from banditd.domain.reward_rules import RewardBalance

ROWS_PER_CHUNK = 10_000

IS_COUNTED = decisions.c.decided_at > 0
"""False for a decision of which retention kept only the assignment. The baseline counts it instead."""
JOIN_DECISION = (decisions.c.experiment == rewards.c.experiment) & (decisions.c.id == rewards.c.decision_id)
ENTRY_ORDER = rewards.c.decision_id, rewards.c.goal, rewards.c.sequence


def stream_rows(connection: Connection, query: Select[*tuple[Any, ...]]) -> Iterator[Sequence[Any]]:
    """Yield a query's rows in chunks from a server-side cursor. The connection must be in a transaction."""
    with connection.execute(query.execution_options(yield_per=ROWS_PER_CHUNK)) as result:
        yield from result.partitions(ROWS_PER_CHUNK)


def stream_events_as_deltas(
    connection: Connection, experiment_key: int, decision_ids: Collection[str] | None = None
) -> Iterator[ResultDelta]:
    """Yield deltas of bounded size for these decisions and their rewards, or by default for all events."""
    conditions = [decisions.c.experiment == experiment_key, IS_COUNTED]
    if decision_ids is not None:
        conditions.append(decisions.c.id.in_(decision_ids))
    query = select(*decisions.c["decided_at", "variant", "segment", "probability", "control_probability"])
    for rows in stream_rows(connection, query.where(*conditions)):
        yield ResultDelta(
            decisions=[
                (at, variant, segment, probability, 1, control_probability)
                for at, variant, segment, probability, control_probability in rows
            ]
        )
    if decision_ids is not None:
        conditions.append(rewards.c.decision_id.in_(decision_ids))
    yield from _stream_reward_deltas(connection, conditions)
    yield from _stream_refund_deltas(connection, conditions)
    if decision_ids is None:
        query = select(*rankings.c["received_at", "ranking"]).where(rankings.c.experiment == experiment_key)
        for rows in stream_rows(connection, query):
            yield ResultDelta(
                rankings=[(received_at, orjson.loads(ranking)) for received_at, ranking in rows]
            )


def list_decisions(connection: Connection, experiment_key: int, after_id: str, limit: int) -> Sequence[Any]:
    """Return the next decisions in id order, including those of which only the assignment is kept."""
    query = select(*decisions.c["id", "decided_at", "variant", "segment", "probability"])
    query = query.where(decisions.c.experiment == experiment_key, decisions.c.id > after_id)
    return connection.execute(query.order_by(decisions.c.id).limit(limit)).all()


def _stream_reward_deltas(
    connection: Connection, conditions: list[ColumnElement[bool]]
) -> Iterator[ResultDelta]:
    """Recompute each account's balance from its entries' values, without trusting the stored totals."""
    query = select(
        *rewards.c["decision_id", "goal", "value", "occurred_at", "received_at"],
        *decisions.c["decided_at", "variant", "segment", "control_probability"],
        *rewards.c["type", "event_id", "currency", "original_value", "original_currency", "exchange_rate"],
    ).join(decisions, JOIN_DECISION)
    account, balance = None, RewardBalance()
    for rows in stream_rows(connection, query.where(*conditions).order_by(*ENTRY_ORDER)):
        delta = ResultDelta(rewards={}, revenue={})
        for (
            decision_id,
            goal,
            value,
            occurred_at,
            received_at,
            decided_at,
            variant_index,
            segment,
            control_probability,
            *money_columns,
        ) in rows:
            if change := _build_revenue_change(variant_index, value, money_columns):
                delta["revenue"].setdefault(goal, []).append(change)
            previous = balance if account == (decision_id, goal) else RewardBalance()
            account, balance = (decision_id, goal), previous.add_value(value)
            is_first_conversion = balance.converted and not previous.converted
            delta["rewards"].setdefault(goal, []).append(
                (
                    decided_at,
                    received_at,
                    variant_index,
                    segment,
                    previous.total,
                    balance.total or 0.0,
                    is_first_conversion,
                    control_probability,
                    None if occurred_at == received_at else occurred_at,
                )
            )
        yield delta


def _stream_refund_deltas(
    connection: Connection, conditions: list[ColumnElement[bool]]
) -> Iterator[ResultDelta]:
    query = select(
        rewards.c.decision_id,
        func.coalesce(rewards.c.original_value, rewards.c.value),
        decisions.c.decided_at,
        rewards.c.received_at,
        *decisions.c["variant", "segment"],
    ).join(decisions, JOIN_DECISION)
    query = query.where(*conditions, rewards.c.type == "refund")
    units = RefundedUnits()
    for rows in stream_rows(connection, query.order_by(*rewards.c["decision_id", "received_at", "sequence"])):
        yield ResultDelta(refunds=[change for row in rows if (change := units.add_entry(*row))])


def _build_revenue_change(variant_index: int, value: float, columns: Sequence[Any]) -> RevenueChange | None:
    entry_type, event_id, currency, original_value, original_currency, rate = columns
    if original_currency is None:
        original_value, original_currency, rate = value, currency, 1.0
    conversion = Conversion(original_currency, currency, rate)
    return build_revenue_change(variant_index, entry_type, original_value, event_id is not None, conversion)
