"""Measure the coverage of intervals and the speed of the `learn` policy, for docs/benchmarks.md.

python -m benchmarks.quality verdicts
python -m benchmarks.quality learn
"""

import csv
from collections import defaultdict
from dataclasses import replace

import click
import numpy as np

from banditd.simulation import PRESETS, World, simulate
from banditd.time_units import DAY_SECONDS
from benchmarks.simulation_common import add_simulation_options, compute_paired_ratio, print_row


def read_upworthy_worlds(path):
    """Return one world per Upworthy headline test, with the test's number of impressions.

    Rates are shrunk towards the test's mean by the share of their variance that is sampling noise.
    A test whose variance does not exceed the sampling noise is skipped.
    """
    tests = defaultdict(list)
    with click.open_file(path) as file:
        for record in csv.DictReader(file):
            tests[record["test"]].append((int(record["impressions"]), int(record["clicks"])))
    worlds = []
    for variants in tests.values():
        impressions, clicks = np.transpose(variants)
        rates = clicks / impressions
        mean = clicks.sum() / impressions.sum()
        sampling_variances = mean * (1 - mean) / impressions
        if len(rates) > 1 and (true_variance := rates.var(ddof=1) - sampling_variances.mean()) > 0:
            true_rates = mean + (rates - mean) * true_variance / (true_variance + sampling_variances)
            worlds.append(World(true_rates.tolist(), visitors=int(impressions.sum()), steps=40, days=1))
    return [worlds[index] for index in np.random.default_rng(0).permutation(len(worlds))]


main = click.Group(help=__doc__)


@main.command("verdicts")
@add_simulation_options
@click.option("--looks", default=28, show_default=True)
def measure_verdict_errors(runs, seed, jobs, looks):
    """Measure the false winner rate in A/A tests, and the coverage of the intervals."""
    stationary_world = PRESETS["identical"].world
    drifting_world = PRESETS["identical-rough"].world
    heavy_tailed_world = replace(drifting_world, orders=np.random.default_rng(0).lognormal(3, 1.8, 100_000))
    high_traffic_world = replace(
        drifting_world,
        order_sizes=None,
        visitors=1_000_000,
        steps=336,
        days=14,
        window=DAY_SECONDS,
        delays=None,
    )
    epsilon_greedy = {"type": "epsilon_greedy", "epsilon": 0.1}
    cases = {
        "A/A": (stationary_world, ["fixed"]),
        "A/A, revenue, drift, unequal delays": (
            drifting_world,
            ["fixed", "thompson", "learn", epsilon_greedy],
        ),
        "A/A, very heavy tails": (heavy_tailed_world, ["thompson"]),
        "A/A, a million visitors, hourly drift": (high_traffic_world, [epsilon_greedy]),
        "all-at-once": (PRESETS["all-at-once"].world, ["thompson"]),
    }
    print_row("world", "policy", "wrong at any look", "estimates covered", "lifts covered")
    for name, (world, policies) in cases.items():
        for outcome in simulate(world, policies, runs, seed=seed, looks=looks, jobs=jobs):
            wrong_rate = outcome.summary().wrong_verdicts
            coverage_rows = [
                (look.estimates_covered, look.lifts_covered) for run in outcome.runs for look in run.looks
            ]
            coverage_cells = (f"{share:.1%}" for share in np.nanmean(coverage_rows, axis=0))
            print_row(
                name,
                outcome.policy,
                f"{wrong_rate:.1%} ± {np.sqrt(wrong_rate * (1 - wrong_rate) / runs):.1%}",
                *coverage_cells,
            )


@main.command("learn")
@add_simulation_options
def measure_visitors_to_verdict(runs, seed, jobs):
    """Measure the visitors until a winner. A run without a winner counts with all its visitors."""
    worlds = {
        "8 variants, 2.0% to 3.6%": World(np.linspace(0.02, 0.036, 8).tolist(), visitors=2_400_000),
        "10 variants, one 20% ahead": World([0.03] * 9 + [0.036], visitors=800_000),
        "10 variants, two in front": World([0.03] * 8 + [0.036, 0.04], visitors=1_200_000),
    }
    print_row("world", "visitors ÷ even split", "wrong verdicts", "no winner: learn, even split")
    for name, world in worlds.items():
        world = replace(world, steps=60, days=60, window=DAY_SECONDS / 2)
        outcomes = simulate(world, ["learn", "fixed"], runs, seed=seed, looks=world.steps, jobs=jobs)
        policy_values, baseline_values = (
            np.array(
                [next((look.visitors for look in run.looks if look.winner), np.inf) for run in outcome.runs]
            )
            for outcome in outcomes
        )
        no_verdict_rates = ", ".join(
            f"{np.isinf(values).mean():.0%}" for values in (policy_values, baseline_values)
        )
        print_row(
            name,
            compute_paired_ratio(*np.minimum([policy_values, baseline_values], world.visitors)),
            f"{outcomes[0].summary().wrong_verdicts:.1%}",
            no_verdict_rates,
        )


if __name__ == "__main__":
    main()
