"""Exclusion groups: the buckets that give each member its share, and the key that keeps members disjoint.

A unit's exclusion key is a keyed hash of its id that is the same in every member. It selects one of the
group's buckets, and a member enrols only the units in the buckets that it holds. Buckets change hands when
shares change, so they alone cannot keep members disjoint. The database therefore stores the key with each
decision, under a unique index.
"""

import hashlib
from collections.abc import Iterable, Sequence

from banditd.domain.unit_ids import normalize_unit_id
from banditd.validation import InputModel

BUCKET_COUNT = 1_000_000

type BucketRange = tuple[int, int]
"""(first bucket, last bucket + 1)"""


class Membership(InputModel):
    """What an experiment holds in its exclusion group. The service maintains it."""

    seed: str
    """The key of the group's hash."""
    buckets: list[BucketRange] = []
    """The ranges, among 1,000,000 buckets, whose new units it enrols."""
    has_unkeyed_decisions: bool = False
    """Whether some decisions may lack the group's key, as those from before it joined do."""

    def holds_bucket_of(self, exclusion_key: int) -> bool:
        bucket = exclusion_key % BUCKET_COUNT
        for start, end in self.buckets:  # noqa: SIM110  A generator would take twice as long.
            if start <= bucket < end:
                return True
        return False


class GroupHasher:
    def __init__(self, seed: str) -> None:
        self._keyed_state = hashlib.blake2b(key=bytes.fromhex(seed), digest_size=8)

    def compute_key(self, unit_id: str | int) -> int:
        """Return the unit's exclusion key, a signed 64-bit integer."""
        state = self._keyed_state.copy()
        state.update(normalize_unit_id(unit_id).encode())
        return int.from_bytes(state.digest(), signed=True)


def convert_share_to_bucket_count(share: float) -> int:
    """Round down, so that six shares of 1/6 fit. The offset absorbs the binary error of 0.29 and the like."""
    return int(share * BUCKET_COUNT + 1e-3)


def count_buckets(ranges: Iterable[BucketRange]) -> int:
    return sum(end - start for start, end in ranges)


def resize_ranges(
    own_ranges: Sequence[BucketRange], other_ranges: Iterable[BucketRange], bucket_count: int
) -> list[BucketRange]:
    """Return ranges of `bucket_count` buckets: `own_ranges` as far as they reach, and then free ones.

    The other members must leave that many.
    """
    free_ranges, position = [], 0
    for start, end in sorted([*own_ranges, *other_ranges, (BUCKET_COUNT, BUCKET_COUNT)]):
        if position < start:
            free_ranges.append((position, start))
        position = end
    resized: list[BucketRange] = []
    for start, end in (*own_ranges, *free_ranges):
        if length := min(end - start, bucket_count):
            bucket_count -= length
            first_bucket = resized.pop()[0] if resized and resized[-1][1] == start else start
            resized.append((first_bucket, start + length))
    return resized
