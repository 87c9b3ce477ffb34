"""Invalidate the cached decisions of ids that have been linked."""

from collections.abc import Sequence

from banditd.cache.client import Cache, Script
from banditd.cache.decisions import BLOCKED_VALUE, split_into_calls

_BLOCK_KEYS = Script("block_keys.lua")


async def block_keys(cache: Cache, keys: Sequence[str], duration_seconds: float) -> None:
    """Make the keys miss for `duration_seconds`, even if a worker writes a decision that it read earlier."""
    for chunk in split_into_calls(cache, keys):
        await cache.run_script(_BLOCK_KEYS, chunk, (BLOCKED_VALUE, round(duration_seconds * 1000)))


async def delete_keys(cache: Cache, keys: Sequence[str]) -> None:
    for chunk in split_into_calls(cache, keys):
        await cache.execute_command("UNLINK", *chunk)
