"""Cache decisions in the background, so that no request waits for Redis to store them."""

import time
from itertools import islice

from banditd.cache import decisions as cached_decisions
from banditd.cache.client import Cache
from banditd.engine.catalog.catalog import Catalog
from banditd.errors import UnavailableError

MAX_BUFFERED_DECISIONS = 50_000
MAX_RETRY_SECONDS = 60.0
"""After Redis has refused writes for this long, the buffer is dropped. Those units are cached on return."""


class CacheWriter:
    def __init__(self, cache: Cache, catalog: Catalog, ttl_seconds: int) -> None:
        self._cache = cache
        self._catalog = catalog
        self._ttl_seconds = ttl_seconds
        self._buffer: dict[str, str] = {}
        self._failing_since: float | None = None

    def add_decision(self, cache_key: str, decision_id: str, variant_index: int, probability: float) -> None:
        if len(self._buffer) < MAX_BUFFERED_DECISIONS:
            self._buffer[cache_key] = cached_decisions.format_value(
                cache_key, decision_id, variant_index, probability
            )

    async def flush(self) -> None:
        """Write the buffered decisions. If Redis fails, they are kept for the next call."""
        if self._failing_since is not None:
            if self._catalog.link_key:  # A link blocks its keys only briefly, so a late write could undo it.
                self._buffer = {}
            if time.monotonic() - self._failing_since > MAX_RETRY_SECONDS:
                self._buffer, self._failing_since = {}, None
            self._cache.breaker.raise_if_open()
            self._drop_invalidated_decisions()
        decisions, self._buffer = self._buffer, {}
        try:
            await cached_decisions.set_decisions(self._cache, decisions, self._ttl_seconds)
            self._failing_since = None
        except UnavailableError:
            self._failing_since = self._failing_since or time.monotonic()
            self._buffer = dict(islice((decisions | self._buffer).items(), MAX_BUFFERED_DECISIONS))
            raise

    def _drop_invalidated_decisions(self) -> None:
        """An erasure changes its experiment's prefix, and the erased decision must not be written back."""
        prefixes = {experiment.cache_prefix for experiment in self._catalog.experiments_by_key.values()}
        self._buffer = {
            cache_key: decision
            for cache_key, decision in self._buffer.items()
            if cached_decisions.parse_key(cache_key)[0] in prefixes
        }
