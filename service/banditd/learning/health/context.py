"""Detect a context attribute whose declared values never arrive."""

from collections.abc import Iterator

import numpy as np

from banditd.learning.analysis.report import HealthCheck
from banditd.learning.design import OTHER_VALUE
from banditd.learning.health.missing_rewards import MIN_SILENCE_SURPRISAL, compute_silence_surprisal
from banditd.learning.knowledge import Knowledge
from banditd.time_units import DAY_SECONDS

MIN_UNMATCHED_DECISIONS = 200
MAX_LISTED_VALUES = 5


def check_context(knowledge: Knowledge) -> Iterator[HealthCheck]:
    """Yield a warning for each attribute that has been "other" in all recent decisions."""
    segments = knowledge.design.segments
    if not segments.values or knowledge.design.serving is not None:
        return
    periods = knowledge.periods
    counts = periods.decision_count.sum(axis=1)
    for axis, (name, values) in enumerate(segments.values.items()):
        is_declared = np.unravel_index(np.arange(segments.count), segments.shape)[axis] > 0
        matched_counts = counts @ is_declared
        first_silent = int(np.flatnonzero(matched_counts).max(initial=-1)) + 1
        silent_count = counts[first_silent:].sum()
        if silent_count < MIN_UNMATCHED_DECISIONS or len(values) == 1:
            continue
        if first_silent:
            matched_share = matched_counts.sum() / counts[:first_silent].sum()
            surprisal = compute_silence_surprisal(matched_counts.sum(), matched_share * silent_count)
            # A value that is not the usual one, such as a country, can be absent for a whole night.
            is_lull = matched_share < 0.9 and knowledge.now - periods.end[first_silent - 1] < DAY_SECONDS
            if is_lull or surprisal < MIN_SILENCE_SURPRISAL:
                continue
        listed = ", ".join(values[1 : MAX_LISTED_VALUES + 1]) + ", …" * (len(values) > MAX_LISTED_VALUES + 1)
        message = (
            f'The context attribute {name!r} was "{OTHER_VALUE}" in each of the last {silent_count:,.0f} '
            "decisions, so nothing is learned about it. Check that choose sends an attribute with exactly "
            f"this name, and with one of its declared values ({listed})."
        )
        yield HealthCheck(code="unmatched_context", message=message, affects_result=False)
