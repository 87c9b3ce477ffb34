"""Measure what sharing evidence between combinations saves, and how far the factors' reports can be trusted.

python -m benchmarks.factors
"""

from dataclasses import replace

import click
import numpy as np

from banditd.learning.factors import Factorial, list_combinations
from banditd.simulation import World, simulate
from banditd.simulation.presets import SEASONAL_DRIFT
from banditd.time_units import HOUR_SECONDS
from benchmarks.simulation_common import add_simulation_options, compute_paired_ratio, print_row

SHAPES = (3, 3, 2), (4, 4, 4)
EFFECT_SDS = {"additive": (0.12, 0), "with interactions": (0.12, 0.06), "unrelated": (0, 0.2)}
"""The standard deviations of a level's effect and of a combination's own effect on the log rate."""
STEP_COUNT = 56
LOOK_COUNT = 14


def build_world(shape, level_sd, own_sd, rng, effective_factor_count=None):
    factors = {f"factor{index}": list(range(level_count)) for index, level_count in enumerate(shape)}
    indicators = Factorial.from_factors(factors, list(list_combinations(factors))).indicators
    effective_shape = shape[:effective_factor_count]
    effects = rng.normal(0, own_sd, np.prod(effective_shape)).repeat(
        np.prod(shape) // np.prod(effective_shape)
    )
    for indicator in indicators[:effective_factor_count]:
        effects += rng.normal(0, level_sd, len(indicator)) @ indicator
    return World((0.03 * np.exp(effects)).tolist(), steps=STEP_COUNT, factors=factors)


def measure_regret_ratio(worlds, seed, jobs):
    regrets = [
        np.array(
            [run.regret for run in simulate(group, ["thompson"], len(group), seed=seed, jobs=jobs)[0].runs]
        )
        for group in (worlds, [replace(world, factors={}) for world in worlds])
    ]
    return compute_paired_ratio(*regrets)


def list_true_lifts(world):
    """Return, for each factor, each level's geometric mean rate relative to the first level's."""
    log_rates = np.log(world.rates).reshape([len(levels) for levels in world.factors.values()])
    means = (
        np.moveaxis(log_rates, axis, 0).reshape(size, -1).mean(axis=1)
        for axis, size in enumerate(log_rates.shape)
    )
    return [np.expm1(mean - mean[0]) for mean in means]


def measure_reports(worlds, policy, seed, jobs):
    """Return the intervals' coverage, and the shares of runs that ever name the last or the first factor."""
    [outcome] = simulate(worlds, [policy], len(worlds), seed=seed, looks=LOOK_COUNT, jobs=jobs)
    is_covered, is_named = [], []
    for world, run in zip(worlds, outcome.runs, strict=True):
        is_named.append([any(look.factors[name].matters for look in run.looks) for name in world.factors])
        is_covered += (
            level.lift_interval[0] <= true_lift <= level.lift_interval[1]
            for look in run.looks
            for factor, true_lifts in zip(look.factors.values(), list_true_lifts(world), strict=True)
            for level, true_lift in zip(factor.levels.values(), true_lifts, strict=True)
            if level.lift_interval
        )
    named_shares = np.mean(is_named, axis=0)
    return np.mean(is_covered), named_shares[-1], named_shares[0]


def print_regret_ratios(runs, seed, jobs):
    rng = np.random.default_rng(seed)
    print_row("regret ÷ plain variants", *("×".join(map(str, shape)) for shape in SHAPES))
    for label, sds in EFFECT_SDS.items():
        worlds_by_shape = [[build_world(shape, *sds, rng) for _ in range(runs)] for shape in SHAPES]
        print_row(label, *(measure_regret_ratio(worlds, seed, jobs) for worlds in worlds_by_shape))


def print_report_quality(runs, seed, jobs):
    rng = np.random.default_rng(seed)
    rough = {"drift": SEASONAL_DRIFT, "delays": [6 * HOUR_SECONDS] * 18}
    print_row("3×3×2", "coverage", "factor without effect named", "factor with effect named")
    for label, policy, own_sd, changes in (
        ("thompson", "thompson", 0, {}),
        ("thompson, with drift, delay and interactions", "thompson", 0.06, rough),
        ("fixed", "fixed", 0, {}),
    ):
        worlds = [replace(build_world(SHAPES[0], 0.12, own_sd, rng, 2), **changes) for _ in range(runs)]
        print_row(label, *(f"{share:.1%}" for share in measure_reports(worlds, policy, seed, jobs)))


@click.command()
@add_simulation_options
@click.option("--only", type=click.Choice(["regret", "reports"]))
def main(runs, seed, jobs, only):
    if only != "reports":
        print_regret_ratios(runs, seed, jobs)
    if only != "regret":
        print_report_quality(runs, seed, jobs)


if __name__ == "__main__":
    main()
