"""Detect crawlers by their User-Agent, with the patterns of the crawler-user-agents package."""

import re
from collections import defaultdict
from functools import cache, lru_cache
from typing import NamedTuple

from crawleruseragents import CRAWLER_USER_AGENTS_DATA

MAX_EXAMINED_LENGTH = 512

_TOOL_TAGS = {"http-library", "browser-automation"}
_MOBILE_LIBRARY_PATTERNS = {"okhttp", "HttpUrlConnection"}
"""The HTTP clients with which Android apps, and therefore people, make their requests."""


class _Pattern(NamedTuple):
    regex: re.Pattern[str]
    is_tool: bool


def is_crawler(user_agent: str, *, include_tools: bool = True) -> bool:
    """With `include_tools`, curl, HTTP libraries and headless browsers count as crawlers too."""
    kinds = _classify_user_agent(user_agent[:MAX_EXAMINED_LENGTH])
    return bool(kinds) if include_tools else "crawler" in kinds


@cache
def load_pattern_index() -> dict[str, list[_Pattern]]:
    """Compile the 1,500 patterns, and index them by a trigram that every match contains.

    A pattern without such a trigram is under the empty string. Call this at start-up, as it is slow.
    """
    index = defaultdict(list)
    for entry in CRAWLER_USER_AGENTS_DATA:
        if entry["pattern"] in _MOBILE_LIBRARY_PATTERNS:
            continue
        literal_start = re.match(r"\^?([\w -]{3})[^|?*{]*$", entry["pattern"])
        is_tool = not _TOOL_TAGS.isdisjoint(entry.get("tags", ()))
        index[literal_start[1] if literal_start else ""].append(
            _Pattern(re.compile(entry["pattern"]), is_tool)
        )
    return index


@lru_cache(maxsize=8192)
def _classify_user_agent(user_agent: str) -> frozenset[str]:
    trigrams = {user_agent[start : start + 3] for start in range(len(user_agent))} | {""}
    index = load_pattern_index()
    return frozenset(
        "tool" if pattern.is_tool else "crawler"
        for trigram in trigrams & index.keys()
        for pattern in index[trigram]
        if pattern.regex.search(user_agent)
    )
