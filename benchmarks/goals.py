"""Measure guardrails and the intervals of secondary goals in simulations, and what goals cost a reward."""

from dataclasses import replace

import click
import numpy as np

from banditd.simulation import World, WorldGoal, simulate
from banditd.simulation.presets import SEASONAL_DRIFT, SHOP_RATES, SLOW_WINNER_DELAYS
from banditd.time_units import DAY_SECONDS, HOUR_SECONDS
from benchmarks.load import format_ratios, print_markdown_table, run_load
from benchmarks.simulation_common import add_simulation_options, print_row
from tests.support.service import Service

DRIFT = replace(SEASONAL_DRIFT, daily=0.5)
SHOP = World(SHOP_RATES, steps=84, drift=DRIFT, delays=SLOW_WINNER_DELAYS)
FAST_CHALLENGERS = (6 * HOUR_SECONDS, HOUR_SECONDS, 600, 60)
FAST_CONTROL = FAST_CHALLENGERS[::-1]


def build_guardrails(harm):
    """Return three guardrails that tolerate 10%, and that each challenger harms by `harm`."""

    def spread(value, sign):
        return (value, *[value * (1 + sign * harm)] * 3)

    return [
        WorldGoal("errors", spread(0.013, 1), "minimize", 0.1, DAY_SECONDS, FAST_CHALLENGERS),
        WorldGoal("sign_up", spread(0.1, -1), "maximize", 0.1, 2 * DAY_SECONDS, FAST_CONTROL),
        WorldGoal("revenue", (0.02,) * 4, "maximize", 0.1, DAY_SECONDS, FAST_CONTROL, None, spread(1, -1)),
    ]


def format_mean(values, digits=0):
    return f"{np.mean(values):,.{digits}f} ± {np.std(values, ddof=1) / len(values) ** 0.5:,.{digits}f}"


@click.group()
def main():
    pass


@main.command("false-suspensions")
@add_simulation_options
def measure_false_suspensions(runs, seed, jobs):
    """Three guardrails and four variants, with drift and unequal delays, under the default policy."""
    for label, harm in (("no harm", 0), ("harm at the tolerance", 0.1)):
        [outcome] = simulate(
            replace(SHOP, goals=build_guardrails(harm)), ["thompson"], runs, seed=seed, jobs=jobs
        )
        print_row(label, f"{round(outcome.summary().wrong_suspensions * runs)} of {runs} runs")


@main.command("exposures")
@add_simulation_options
def measure_exposures(runs, seed, jobs):
    """The decisions of the harmful variant until its suspension, with events that arrive at once."""
    print_row(
        "errors", "policy", "guardrails × variants", "suspended", "exposures", "visitors of all variants"
    )
    for rates, visitors in (((0.013, 0.107), 2_000), ((0.01, 0.02), 50_000)):
        for policy, guardrail_count, variant_count in (("fixed", 1, 2), ("thompson", 1, 2), ("fixed", 3, 4)):
            harmless = (rates[0],) * variant_count
            goals = [
                WorldGoal(
                    f"errors_{index}", harmless if index else (*harmless[1:], rates[1]), "minimize", 0.1, 1
                )
                for index in range(guardrail_count)
            ]
            # The harmful variant converts best, so an adaptive policy prefers it.
            conversion_rates = (*[0.03] * (variant_count - 1), 0.036)
            world = World(conversion_rates, visitors * variant_count // 2, steps=80, window=1, goals=goals)
            [outcome] = simulate(world, [policy], runs, seed=seed, jobs=jobs)
            found = [item for run in outcome.runs for item in run.suspensions if not item.wrong]
            print_row(
                f"{rates[0]:.1%} → {rates[1]:.1%}",
                policy,
                f"{guardrail_count} × {variant_count}",
                f"{len(found)} of {runs}",
                format_mean([item.exposures for item in found]),
                format_mean([item.visitors for item in found]),
            )


@main.command("coverage")
@add_simulation_options
def measure_coverage(runs, seed, jobs):
    """The share of the secondary goals' intervals that contain the true value, over seven looks."""
    goals = [
        WorldGoal("cart", (0.1, 0.11, 0.09, 0.1), delays=FAST_CONTROL),
        WorldGoal("errors", (0.013, 0.012, 0.013, 0.014), "minimize", 0.2, DAY_SECONDS, FAST_CHALLENGERS),
        WorldGoal("revenue", (0.02,) * 4, delays=SLOW_WINNER_DELAYS, order_sizes=(1, 1.2, 0.9, 1)),
        WorldGoal("latency", (120, 110, 125, 120), "minimize", noise=40),
    ]
    worlds = {"calm": World(SHOP_RATES, steps=84), "drift and unequal delays": SHOP}
    for label, world in worlds.items():
        [outcome] = simulate(replace(world, goals=goals), ["thompson"], runs, seed=seed, looks=7, jobs=jobs)
        percentages = [100 * np.mean([look.goals_covered for look in run.looks]) for run in outcome.runs]
        print_row(label, f"{format_mean(percentages, 1)}%")


@main.command("throughput")
@click.option("--rounds", default=3, show_default=True)
@click.option("--seconds", default=2, show_default=True)
def measure_throughput(rounds, seconds):
    """Rewards per second and CPU per reward with eight goals, three of them guardrails, and with one."""
    guardrail = {"direction": "minimize", "window": 3600, "guardrail": 0.1}
    # The load script replaces <experiment> with a number, which here selects the goal.
    other_goals = [{"id": f"{index:03}"} | (guardrail if index > 4 else {}) for index in range(1, 8)]
    throughput_ratios, cpu_ratios = [], []
    with Service(workers=1) as service:
        for _ in range(rounds):
            results = []
            for goals in ([], other_goals):
                experiment = service.api.create_experiment(reward={"goal": "000", "other_goals": goals})
                run_load(service, f"/experiments/{experiment}/choose", duration_seconds=2 * seconds)
                body = '{"unit_id": "visitor-<unit>", "goal": "<experiment>"}'
                options = {"duration_seconds": seconds, "experiment_count": 1 + len(goals)}
                results.append(run_load(service, f"/experiments/{experiment}/reward", body, **options))
            one, eight = results
            throughput_ratios.append(eight.requests_per_second / one.requests_per_second)
            cpu_ratios.append(one.server_cpu_us / eight.server_cpu_us)
    print_markdown_table(
        ["8 goals ÷ 1 goal", "rewards per second", "rewards per CPU second"],
        [[f"median of {rounds}", format_ratios(throughput_ratios), format_ratios(cpu_ratios)]],
    )


if __name__ == "__main__":
    main()
