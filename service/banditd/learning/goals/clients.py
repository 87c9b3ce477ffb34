"""Attribute the events that browser keys report to their clients, without storing an address."""

from collections import Counter

from pydantic import BaseModel

CLIENT_BUCKET_COUNT = 64
"""Clients are hashed into buckets, so the fullest bucket bounds what any one client has reported."""
MIN_REPORTING_BUCKETS = 4
"""With fewer, an address may be a proxy that stands for every visitor, so no report is discounted."""
MAX_BUCKET_RATIO = 4
"""A bucket with over this many times the events of any other is attributed to one client, not to chance."""


class ClientCounts(BaseModel):
    """Its size is bounded, and it is stored as JSON with the reward counters."""

    goals: dict[str, dict[int, Counter[int]]] = {}
    """The number of events by goal, variant index and client bucket."""

    def add_events(self, goal: str, variant_index: int, bucket: int, count: int = 1) -> None:
        self.goals.setdefault(goal, {}).setdefault(variant_index, Counter())[bucket] += count

    def add_counts(self, other: ClientCounts) -> None:
        for goal, by_variant in other.goals.items():
            for variant_index, by_bucket in by_variant.items():
                for bucket, count in by_bucket.items():
                    self.add_events(goal, variant_index, bucket, count)

    def get_largest_count(self, goal: str, variant_index: int) -> int:
        """Return an upper bound on the events of one client."""
        return max(self.goals.get(goal, {}).get(variant_index, Counter()).values(), default=0)

    def count_excess_events(self, goal: str, variant_index: int) -> int:
        """Return the fullest bucket's events above those of the next, or 0 if few clients report the goal."""
        by_variant = self.goals.get(goal, {})
        if len(set().union(*by_variant.values())) < MIN_REPORTING_BUCKETS:
            return 0
        *_, second_count, largest_count = sorted([0, 0, *by_variant.get(variant_index, Counter()).values()])
        return largest_count - second_count if largest_count > MAX_BUCKET_RATIO * max(second_count, 1) else 0
