"""Derive the events of `refund` goals from refund entries, as they are written and in a recount."""

from collections import defaultdict
from collections.abc import Hashable

from banditd.domain.deltas import RewardChange


class RefundedUnits:
    """A unit is refunded while the refund entries of its decision, under all goals, add up to less than 0."""

    def __init__(self) -> None:
        self.totals: dict[Hashable, float] = defaultdict(float)
        """By decision, the sum of those entries, in the currencies in which they were sent."""

    def add_entry(
        self,
        decision_key: Hashable,
        sent_value: float,
        decided_at: float,
        received_at: float,
        variant_index: int,
        segment: int,
    ) -> RewardChange | None:
        """Add a refund, which is negative, or a reversal. Return the change of the unit's state, if any."""
        was_refunded = round(self.totals[decision_key], 6) < 0
        self.totals[decision_key] += sent_value
        is_refunded = round(self.totals[decision_key], 6) < 0
        if is_refunded == was_refunded:
            return None
        before, after = float(was_refunded), float(is_refunded)
        return decided_at, received_at, variant_index, segment, before, after, is_refunded, None, None
