"""Partition decision times into periods, and reward delays into lag buckets."""

import math
from functools import lru_cache

import numpy as np

from banditd.learning.design import Design
from banditd.learning.totals import Floats

MIN_PERIOD_SECONDS = 0.25
OPEN_PERIOD_COUNT = 256
"""With `Design.tracks_window_closing`, a window spans up to twice this many periods."""
OPEN_CELL_COUNT = 2_048
"""The bound on that count times the number of segments, since the evidence grows with both."""
MIN_OPEN_PERIOD_COUNT = 8


class Timeline:
    """A partition of time into at most a few hundred periods, which are shortest near the latest decision.

    Period widths are powers of two, on a grid aligned to the Unix epoch. They depend only on the design and
    on the times of the first and the last decision. As decisions arrive, periods therefore merge but never
    split, and the same events produce the same periods in any order.
    """

    def __init__(self, design: Design, first_time: float, last_time: float) -> None:
        # The evidence grows with periods × segments, so designs with many segments get fewer periods.
        min_period_count = min(96, max(6, 1200 // design.segments.count))
        periods_per_width, halving_count = (4, 8) if min_period_count > 24 else (1, 4)
        running_seconds = last_time - first_time - design.compute_paused_seconds(first_time, last_time)
        target_width = max(running_seconds / min_period_count, MIN_PERIOD_SECONDS)
        self.max_width = 2.0 ** math.floor(math.log2(target_width))
        if design.tracks_window_closing:
            # The shortest periods cover the whole open window, so that each decision is tested soon after
            # its own window has closed.
            window = design.objective.window
            open_period_count = min(OPEN_CELL_COUNT // design.segments.count, OPEN_PERIOD_COUNT)
            open_period_count = max(open_period_count, MIN_OPEN_PERIOD_COUNT)
            halving_count = max(0, math.ceil(math.log2(self.max_width * open_period_count / window)))
            last_time -= window
        widths = [self.max_width / 2**halvings for halvings in range(halving_count + 1)]
        widths = [width for width in widths if width >= MIN_PERIOD_SECONDS]
        self._widths = np.array(widths)
        # `_widths[i]` applies to the times before `_width_ends[i]`. The last width applies to all the rest.
        self._width_ends = np.array(
            [(last_time // width - periods_per_width) * width for width in widths[:-1]]
        )
        # A period also starts when a variant is added, so that the new variant is compared only with
        # decisions that were made while it could be assigned.
        addition_times = design.variant_addition_times
        self._forced_edges = np.array([-math.inf, *addition_times, math.inf]) if addition_times else None

    def compute_period_start(self, times: Floats) -> Floats:
        """Return the start of the period that contains each of `times`."""
        width = self._widths[self._width_ends.searchsorted(times, "right")]
        start: Floats = np.floor(times / width) * width
        if self._forced_edges is not None:
            start = np.maximum(start, self._forced_edges[self._forced_edges.searchsorted(times, "right") - 1])
        return start

    def compute_period_end(self, times: Floats) -> Floats:
        """Return the end of the period that contains each of `times`."""
        width = self._widths[self._width_ends.searchsorted(times, "right")]
        end: Floats = (np.floor(times / width) + 1) * width
        if self._forced_edges is not None:
            end = np.minimum(end, self._forced_edges[self._forced_edges.searchsorted(times, "right")])
        return end


@lru_cache
def compute_lag_edges(window: float) -> Floats:
    """Return the upper edges of the lag buckets in seconds. They double from a few seconds to `window`.

    A lag is the time from a decision to a change of its reward.
    """
    halving_count = max(6, math.floor(math.log2(window / 8)))
    edges = window / 2.0 ** np.arange(halving_count, -1, -1)
    edges.flags.writeable = False
    return edges
