"""Named worlds: textbook problems, and shops with delayed rewards, drift, late variants or segments."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from banditd.learning.design import Segments
from banditd.simulation.goals import WorldGoal
from banditd.simulation.world import Drift, World
from banditd.time_units import DAY_SECONDS, HOUR_SECONDS


class Preset(NamedTuple):
    description: str
    world: World
    policies: tuple[str, ...] = ()
    """The policies that `banditd simulate` compares when no `--policy` is passed."""


SHOP_RATES = (0.027, 0.030, 0.033, 0.036)
SEASONAL_DRIFT = Drift(weekly=0.3, sale=3.0, trend=(1.3, 0.7))
SLOW_WINNER_DELAYS = (3 * HOUR_SECONDS, 3 * HOUR_SECONDS, 3 * HOUR_SECONDS, DAY_SECONDS)
SHOP_CONTEXT = {
    "device": ("mobile", "desktop"),
    "country": ("de", "fr", "uk", "us"),
    "source": ("ad", "mail", "web"),
}

CALM_WORLD = World(SHOP_RATES)
REVENUE_WORLD = World(SHOP_RATES[::-1], order_sizes=(0.85, 1.0, 1.25, 1.15))
IDENTICAL_WORLD = World((0.03, 0.03))


def _build_segmented_world(has_device_interaction: bool) -> World:
    """Return a world of 24 segments with different base rates.

    If `has_device_interaction` is true, the ranking of the variants is reversed on desktops.
    """
    segments = Segments(SHOP_CONTEXT)
    factors = np.ones((segments.count, len(SHOP_RATES)))
    for segment, variant_factors in enumerate(factors):
        context = segments.get_context(segment)
        variant_factors *= {"de": 0.8, "us": 1.2}.get(context["country"], 1) * {"mail": 1.3}.get(
            context["source"], 1
        )
        if has_device_interaction and context["device"] == "desktop":
            variant_factors *= np.divide(SHOP_RATES[::-1], SHOP_RATES)
    return World(SHOP_RATES, visitors=120_000, context=SHOP_CONTEXT, segment_factors=factors)


PRESETS = {
    "slots": Preset(
        "four slot machines, 1,000 plays",
        World((0.25, 0.35, 0.55, 0.60), visitors=1_000, steps=1_000, days=1, window=1),
        ("thompson", "epsilon_decreasing:decay=0.99", "epsilon_decreasing:decay=0.999", "fixed"),
    ),
    "fast-decay": Preset(
        "the slot machines for 120 plays, while ε shrinks by 5% at each",
        World((0.25, 0.35, 0.55, 0.60), visitors=120, steps=120, days=1, window=1),
        ("epsilon_decreasing:decay=0.95,min_epsilon=0", "thompson"),
    ),
    "restaurants": Preset(
        "five restaurants with noisy scores, 300 days",
        World((7, 13, 10, 15, 12), noise=3, visitors=300, steps=300, days=300, window=DAY_SECONDS),
        ("thompson", "epsilon_greedy", "fixed"),
    ),
    "good-enough": Preset(
        "two variants above 0.7, one much better",
        World((0.75, 0.90), visitors=1_000, steps=1_000, days=1, window=1),
        ("satisficing", "thompson"),
    ),
    "calm": Preset("a shop with rates of 2.7% to 3.6%, and instant rewards", CALM_WORLD),
    "delay": Preset(
        "purchases come after a median of 6 hours", replace(CALM_WORLD, delays=(6 * HOUR_SECONDS,) * 4)
    ),
    "slow-winner": Preset(
        "the best variant's purchases take a day, not 3 hours", replace(CALM_WORLD, delays=SLOW_WINNER_DELAYS)
    ),
    "fast-winner": Preset(
        "the best variant's purchases take 3 hours, not a day",
        replace(CALM_WORLD, delays=(DAY_SECONDS, DAY_SECONDS, DAY_SECONDS, 3 * HOUR_SECONDS)),
    ),
    "drift": Preset(
        "weekdays, a three-day sale and a falling trend", replace(CALM_WORLD, drift=SEASONAL_DRIFT)
    ),
    "late-winner": Preset(
        "drift, and the best variant is added on day 10",
        replace(CALM_WORLD, drift=SEASONAL_DRIFT, joins=(0, 0, 0, 10)),
    ),
    "late-loser": Preset(
        "drift, and the worst variant is added as the sale starts",
        World((0.030, 0.033, 0.036, 0.027), drift=SEASONAL_DRIFT, joins=(0, 0, 0, 7)),
    ),
    "revenue": Preset("the best converter has the smallest orders", REVENUE_WORLD),
    "all-at-once": Preset(
        "revenue, drift, and a slow winner that is added on day 10",
        World(
            (0.036, 0.033, 0.027, 0.030),
            order_sizes=(0.85, 1.0, 1.15, 1.25),
            drift=SEASONAL_DRIFT,
            delays=SLOW_WINNER_DELAYS,
            joins=(0, 0, 0, 10),
        ),
    ),
    "reversal": Preset(
        "the order of the rates reverses half-way", replace(CALM_WORLD, later_rates=SHOP_RATES[::-1])
    ),
    "identical": Preset("an A/A test: any winner is false", IDENTICAL_WORLD),
    "identical-rough": Preset(
        "an A/A test with revenue, unequal delays, and drift within the day too",
        replace(
            IDENTICAL_WORLD,
            order_sizes=(1, 1),
            delays=(HOUR_SECONDS, DAY_SECONDS),
            drift=replace(SEASONAL_DRIFT, daily=0.5),
        ),
    ),
    "guardrail": Preset(
        "the best converter has eight times the page errors",
        replace(
            CALM_WORLD,
            goals=[WorldGoal("page_error", (0.013, 0.013, 0.013, 0.107), "minimize", 0.1, HOUR_SECONDS)],
        ),
    ),
    "factors": Preset(
        "3 headlines × 3 images × 2 buttons, and the button has no effect",
        World(
            (0.03 * np.einsum("i,j,k->ijk", (1, 1.1, 1.25), (1, 0.85, 1.1), (1, 1))).ravel().tolist(),
            factors={"headline": ("a", "b", "c"), "image": ("x", "y", "z"), "button": ("blue", "orange")},
        ),
        ("thompson", "fixed"),
    ),
    "segments": Preset(
        "24 segments, and the best variant depends on the device",
        _build_segmented_world(has_device_interaction=True),
    ),
    "segments-alike": Preset(
        "24 segments with the same best variant", _build_segmented_world(has_device_interaction=False)
    ),
}
