import random
from itertools import pairwise

from banditd.domain.exclusion import BUCKET_COUNT, convert_share_to_bucket_count, count_buckets, resize_ranges


def count_shared_buckets(ranges, other_ranges):
    return sum(
        max(0, min(end, other[1]) - max(start, other[0])) for start, end in ranges for other in other_ranges
    )


def test_ranges_stay_disjoint_and_keep_their_buckets_when_shares_change():
    rng = random.Random(0)
    ranges_by_member = {member: [] for member in range(5)}
    for _ in range(500):
        member = rng.randrange(5)
        previous = ranges_by_member.pop(member)
        other_ranges = [held for ranges in ranges_by_member.values() for held in ranges]
        free_count = BUCKET_COUNT - count_buckets(other_ranges)
        bucket_count = rng.choice([0, free_count, rng.randint(0, free_count)])

        resized = ranges_by_member[member] = resize_ranges(previous, other_ranges, bucket_count)

        assert count_buckets(resized) == bucket_count
        assert count_shared_buckets(resized, previous) == min(bucket_count, count_buckets(previous))
        bounds = [(0, 0), *sorted(resized + other_ranges), (BUCKET_COUNT, BUCKET_COUNT)]
        assert all(earlier[1] <= later[0] for earlier, later in pairwise(bounds))


def test_shares_that_add_up_to_one_fit():
    assert all(count * convert_share_to_bucket_count(1 / count) <= BUCKET_COUNT for count in range(1, 101))
    assert all(convert_share_to_bucket_count(percent / 100) == percent * 10_000 for percent in range(101))
