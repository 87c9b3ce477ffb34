"""A delta is what a batch of events adds to one experiment's results.

A request stores the delta in the same transaction as its events, and the aggregator adds it to the results
later. Requests therefore never contend for a shared counter. The keys and tuple orders here are stored.
A stored tuple can end before the control's probability, which format 1 did not log.
"""

from typing import TypedDict

from banditd.learning.health.activity import SignalRecord

type DecisionGroup = tuple[float, int, int, float, int, float | None]
"""(decided_at, variant index, segment, probability, number of such decisions, the control's probability)"""
type RewardChange = tuple[float, float, int, int, float | None, float, bool, float | None, float | None]
"""(decided_at, received_at, variant index, segment, total before, total after, is first conversion,
the control's probability, occurred_at if it differs from received_at)"""
type RevenueChange = tuple[int, int, float, str | None, str | None]
"""(variant index, change of the order count, amount refunded, currency, the sent currency if it has no rate)
"""
type CrossDeviceConversion = tuple[int, int | None]
"""(the variant index that it counts for, that of the person's latest decision or None if it has only one)"""


class ResultDelta(TypedDict, total=False):
    decisions: list[DecisionGroup]
    rewards: dict[str, list[RewardChange]]
    """By goal."""
    revenue: dict[str, list[RevenueChange]]
    """By goal."""
    refunds: list[RewardChange]
    """The decisions that have gained their first refund, or lost their last. Their total is 1 or 0."""
    clients: list[tuple[str, int, int]]
    """(goal, variant index, client bucket) of each secondary conversion that a browser key reported."""
    retracted: list[ResultDelta]
    """Decisions and their rewards that earlier deltas added, and that are to be subtracted again."""
    rankings: list[tuple[float, list[int]]]
    """(received_at, variant indexes with the best first)"""
    outcomes: dict[str, int]
    """The number of rewards with each status."""
    signals: list[SignalRecord]
    """Events that only the health checks read."""
    expired: list[tuple[str, float, int, float]]
    """(goal, received_at, variant index, lag / window) of expired rewards of decisions that had none."""
    linked_people: list[tuple[int, int]]
    """For each linked person, (1 if it has now seen two variants, the number of its new later decisions)."""
    cross_device: list[CrossDeviceConversion]
    """The first conversions of linked people with several devices."""
    imported_at: float
    """When these decisions were imported."""
