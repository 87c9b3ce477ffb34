"""The cache of committed decisions, which serves a returning unit without a database query."""

import asyncio
import hashlib
from base64 import urlsafe_b64encode
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from banditd.cache.client import Cache, Script

MAX_KEYS_PER_CALL = 1_000
MAX_PREVIOUS_PREFIXES = 1_000
"""How many of an experiment's previous prefixes an erasure covers. Keys under older ones expire by TTL."""
KEY_PATTERN = "banditd:*:{?}?*"
"""Matches the key of every cached decision."""

BLOCKED_VALUE = "@"
"""Reads as a miss. Followed by a decision id and a value, it is the decision of another linked id."""

type CachedDecision = tuple[int, float]
"""(variant index, probability)"""

_LINK_PREFIX_BYTE = ord(BLOCKED_VALUE)
_LINK_PREFIX_LENGTH = 25
_SET_DECISIONS = Script("set_decisions.lua")


def build_key_prefix(cache_epoch: str, experiment_key: int, erasure_count: int) -> str:
    """Return the prefix of an experiment's keys.

    A change to any argument invalidates its cached decisions.
    """
    # Eight characters keep a key within 48 bytes. A longer one would take Redis' next allocation size.
    digest = hashlib.blake2b(
        f"{cache_epoch}.{experiment_key}.{erasure_count}".encode(), digest_size=6
    ).digest()
    return f"banditd:{urlsafe_b64encode(digest).decode()}:"


def build_key(prefix: str, decision_id: str) -> str:
    # The hash tag in braces selects the Cluster slot. Sixteen slots spread the load, and keep the number of
    # calls per batch small.
    return f"{prefix}{{{decision_id[0]}}}{decision_id}"


def parse_key(key: str) -> tuple[str, str]:
    """Return the prefix and the decision id of a key."""
    return key.partition("{")[0], key.partition("}")[2]


def format_value(cache_key: str, decision_id: str, variant_index: int, probability: float) -> str:
    """Return the variant index in three digits and the probability, after the id if it is not the key's."""
    value = "%03d%r" % (variant_index, probability)  # noqa: UP031
    return value if cache_key.endswith(decision_id) else f"{BLOCKED_VALUE}{decision_id}{value}"


async def get_decisions(
    cache: Cache, keys: Sequence[str]
) -> tuple[list[CachedDecision | None], dict[int, str]]:
    """Return each key's decision or None, and by index the ids of the decisions that linked ids made."""
    if cache.is_cluster:
        groups = _group_by_slot(keys)
        responses = await asyncio.gather(*(cache.execute_command("MGET", *group) for group in groups))
        values_by_key: dict[str, bytes | None] = {}
        for group, response in zip(groups, responses, strict=True):
            values_by_key.update(zip(group, response, strict=True))
        values = [values_by_key[key] for key in keys]
    else:
        values = await cache.execute_command("MGET", *map(str.encode, keys))
    decisions: list[CachedDecision | None] = []
    linked_ids = {}
    for value in values:
        if value and value[0] == _LINK_PREFIX_BYTE:
            decision_id, value = value[1:_LINK_PREFIX_LENGTH], value[_LINK_PREFIX_LENGTH:] or None
            if value:
                linked_ids[len(decisions)] = decision_id.decode()
        decisions.append(None if value is None else (int(value[:3]), float(value[3:])))
    return decisions, linked_ids


async def set_decisions(cache: Cache, values: Mapping[str, str], ttl_seconds: int) -> None:
    """Cache the results of `format_value` by key."""
    for keys in split_into_calls(cache, list(values)):
        joined_values = " ".join([values[key] for key in keys])
        await cache.run_script(_SET_DECISIONS, [*map(str.encode, keys)], (ttl_seconds, joined_values))


def split_into_calls(cache: Cache, keys: Sequence[str]) -> Iterator[Sequence[str]]:
    for group in _group_by_slot(keys) if cache.is_cluster else [keys]:
        for start in range(0, len(group), MAX_KEYS_PER_CALL):
            yield group[start : start + MAX_KEYS_PER_CALL]


async def delete_erased_decision(
    cache: Cache, cache_epoch: str, experiment_key: int, erasure_count: int, decision_id: str
) -> None:
    """Delete a decision under the experiment's previous prefixes, where it is unread but still stored."""
    keys = [
        build_key(build_key_prefix(cache_epoch, experiment_key, previous_count), decision_id)
        for previous_count in range(max(0, erasure_count - MAX_PREVIOUS_PREFIXES), erasure_count)
    ]
    if keys:
        await cache.execute_command("UNLINK", *keys)


def _group_by_slot(keys: Sequence[str]) -> list[list[str]]:
    groups = defaultdict(list)
    for key in keys:
        groups[key[key.index("{") + 1]].append(key)
    return list(groups.values())
