"""Measure how soon the verdict comes, how often it is wrong and what it costs, for docs/benchmarks.md.

python -m benchmarks.verdicts advice
python -m benchmarks.verdicts errors
python -m benchmarks.verdicts regret --upworthy upworthy.csv
python -m benchmarks.verdicts scenarios
"""

import math
from dataclasses import replace
from functools import partial

import click
import numpy as np

from banditd.simulation import PRESETS, Drift, World, simulate
from banditd.time_units import DAY_SECONDS, HOUR_SECONDS
from benchmarks import verdict_scenarios
from benchmarks.quality import read_upworthy_worlds
from benchmarks.simulation_common import add_simulation_options, compute_paired_ratio, print_row

DAILY_LOOKS = 28
HARD_PRESETS = ("slow-winner", "drift", "late-winner", "late-loser", "revenue", "all-at-once")
SEASONS = Drift(weekly=0.25, sale=2.5, sale_days=(11, 15), trend=(0.8, 1.2))


def build_shop(*lifts, visitors=150_000, **options):
    """Return a world whose control converts 3.1%, after a median of four hours unless `options` differ."""
    rates = [0.031 * (1 + lift) for lift in (0, *lifts)]
    return World(rates, visitors, **{"steps": 84, "delays": (4 * HOUR_SECONDS,) * len(rates)} | options)


ADVICE_WORLDS = {
    "2 variants, +20%": build_shop(0.2),
    "4 variants, +20%": build_shop(0.05, 0.2, -0.05, visitors=200_000),
    "8 variants, +20%": build_shop(0, 0.05, -0.1, 0.2, 0, -0.05, 0.08, visitors=300_000),
    "2 variants, +10%": build_shop(0.1, visitors=300_000),
    "the control is best of 2": build_shop(-0.15),
    "the control is best of 4": build_shop(-0.12, -0.18, -0.25, visitors=200_000),
    "revenue, +20%": build_shop(-0.04, 0.1, visitors=200_000, order_sizes=(1, 1.25, 0.95)),
    "the best is added on day 5": build_shop(0.1, -0.05, 0.25, joins=(0, 0, 0, 5), drift=SEASONS),
    "the best is added on day 12": build_shop(0.1, -0.05, 0.25, joins=(0, 0, 0, 12), drift=SEASONS),
    "scores, minimized": World((300, 297, 280), 5_000, 84, noise=100, direction="minimize"),
    "6 segments, +20%": build_shop(
        0.2,
        context={"device": ("phone", "desktop"), "source": ("ad", "mail", "web")},
        segment_factors=np.linspace(0.4, 1.5, 12)[:, None],
    ),
}
"""No constant was tuned on these worlds."""
ERROR_WORLDS = {
    "constant rates": build_shop(0),
    "4 variants": build_shop(0, 0, 0),
    "drift": build_shop(0, drift=replace(SEASONS, daily=0.4)),
    "a slow control": build_shop(0, delays=(1.5 * DAY_SECONDS, HOUR_SECONDS)),
    "heavy tails": build_shop(
        0, order_sizes=(1, 1), orders=np.random.default_rng(1).lognormal(3, 1.7, 100_000)
    ),
    "scores": World((4, 4), 20_000, 84, noise=1),
    "a true +5%": build_shop(0.05),
}

main = click.Group(help=__doc__)


def format_share(flags):
    """Return the share of true `flags` with its binomial standard error."""
    if not len(flags):
        return "-"
    share = np.mean(flags)
    return f"{share:.0%} ± {math.sqrt(share * (1 - share) / len(flags)):.0%}"


def format_median(values):
    """Return the median of `values`, which are ∞ for unfinished runs, with its bootstrap standard error."""
    values = np.minimum(values, 1e9)
    error = np.median(np.random.default_rng(0).choice(values, (400, len(values))), axis=1).std()
    return "-" if np.median(values) > 1e6 else f"{np.median(values):g}" + f" ± {error:.1f}" * int(error < 1e3)


def compute_worst_5_percent_mean(regrets, axis=-1):
    return np.sort(regrets, axis)[..., -max(1, regrets.shape[-1] // 20) :].mean(axis)


def get_step(world, look):
    return round(look.day / world.days * world.steps) - 1


def is_best_advised(world, look):
    """Return whether `look` advises the best of the variants that existed at the time."""
    return not world.expected_regrets[get_step(world, look), :, world.ids.index(look.variant)].any()


def compute_regret_if_finished(world, run):
    """Return the regret of `run` if it had served the advised variant from its first verdict on."""
    if run.verdict is None:
        return run.regret
    start = get_step(world, run.verdict) + 1
    regrets = world.expected_regrets[start:, :, world.ids.index(run.verdict.variant)] @ world.traffic_shares
    return run.regrets[:start].sum() + regrets @ world.arrivals[start:]


def print_advice_row(name, world, runs, seed, jobs):
    default, even, textbook = simulate(
        world, ["thompson", "fixed", "textbook"], runs, seed=seed, looks=DAILY_LOOKS, jobs=jobs
    )
    regrets = default.stack_field("regret")
    # The day-7 estimate of the day of the verdict, divided by the actual day.
    forecasts = [
        (7 + run.looks[6].days_remaining) / run.verdict.day
        for run in default.runs
        if run.verdict and run.looks[6].days_remaining
    ]
    print_row(
        name,
        format_share([run.looks[-1].action != "wait" and not run.looks[-1].wrong for run in default.runs]),
        format_median([run.verdict.day if run.verdict else math.inf for run in default.runs]),
        format_share([is_best_advised(world, run.verdict) for run in default.runs if run.verdict]),
        format_share([run.is_verdict_withdrawn for run in default.runs]),
        compute_paired_ratio(
            regrets, np.array([compute_regret_if_finished(world, run) for run in even.runs])
        ),
        compute_paired_ratio(regrets, textbook.stack_field("regret")),
        f"{np.median(forecasts):.2f}" if forecasts else "-",
    )


@main.command("advice")
@add_simulation_options
@click.option("--only", multiple=True, help="A world's name. May be repeated.")
def measure_advice(runs, seed, jobs, only):
    """Measure the default policy's advice where the variants differ, with one look a day."""
    print_row(
        "world", "right on day 28", "median day", "advises the best", "withdrawn",
        "regret ÷ even split, then ship", "÷ textbook", "forecast ÷ actual day",
    )  # fmt: skip
    for name in only or ADVICE_WORLDS:
        print_advice_row(name, ADVICE_WORLDS[name], runs, seed, jobs)


@main.command("errors")
@add_simulation_options
def measure_errors(runs, seed, jobs):
    """Measure how often a variant is shipped in A/A tests, and how often advice is withdrawn."""
    print_row("world", "ship at any look", "keep the control", "withdrawn")
    for name, world in ERROR_WORLDS.items():
        (outcome,) = simulate(
            replace(world, steps=56), ["thompson"], runs, seed=seed, looks=DAILY_LOOKS, jobs=jobs
        )
        print_error_row(name, [run.looks for run in outcome.runs])
    for name, play in {
        "refunds": verdict_scenarios.play_refunds,
        "rankings": partial(verdict_scenarios.play_rankings, strengths=(0, 0, 0)),
    }.items():
        print_error_row(name, [list(verdicts.values()) for verdicts in play_runs(play, runs, seed)])


def print_error_row(name, runs):
    """Print a row of the `errors` table. Each run is a list of verdicts."""
    shares = (
        format_share([any(verdict.action == action for verdict in run) for run in runs])
        for action in ("ship", "keep_control")
    )
    print_row(name, *shares, format_share([is_withdrawn(run) for run in runs]))


def is_withdrawn(verdicts):
    advised = [verdict.variant for verdict in verdicts]
    first = next(filter(None, advised), None)
    return len(set(advised[advised.index(first) :])) > 1


def play_runs(play, runs, seed):
    return [play(np.random.default_rng((seed, run_index))) for run_index in range(runs)]


@main.command("regret")
@add_simulation_options
@click.option(
    "--upworthy", type=click.Path(exists=True), help="CSV with the columns test,variant,impressions,clicks"
)
@click.option("--only", multiple=True, help="A world's name. May be repeated.")
def measure_regret(runs, seed, jobs, upworthy, only):
    """Measure the regret with and without `control_share`, divided by that of textbook Thompson sampling."""
    worlds = {name: PRESETS[name].world for name in (*HARD_PRESETS, "fast-winner", "calm")}
    if upworthy:
        worlds["upworthy"] = read_upworthy_worlds(upworthy)
    print_row("world", "runs", "default", "control_share 0", "worst 5%: default", "control_share 0")
    hard_ratios = []
    for name in only or worlds:
        world = worlds[name]
        run_count = runs * {"calm": 5, "upworthy": 5}.get(name, 1)
        outcomes = simulate(
            world, ["thompson", "thompson:control_share=0", "textbook"], run_count, seed=seed, jobs=jobs
        )
        *policy_regrets, textbook_regrets = (outcome.stack_field("regret") for outcome in outcomes)
        ratios = [compute_paired_ratio(regrets, textbook_regrets) for regrets in policy_regrets]
        worst_ratios = (
            compute_paired_ratio(regrets, textbook_regrets, compute_worst_5_percent_mean)
            for regrets in policy_regrets
        )
        print_row(name, run_count, *ratios, *worst_ratios)
        if name in HARD_PRESETS:
            hard_ratios.append(ratios)
    if len(hard_ratios) < len(HARD_PRESETS):
        return
    ratios, errors = np.transpose(hard_ratios, (2, 1, 0))
    means = np.exp(np.log(ratios).mean(axis=1))
    mean_errors = means * np.hypot.reduce(errors / ratios, axis=1) / len(HARD_PRESETS)
    print_row("geometric mean of the first six", "", *zip(means, mean_errors, strict=True))


@main.command("scenarios")
@add_simulation_options
def measure_scenarios(runs, seed, jobs):
    """Measure trials of unequal length, rare large orders, the demo, rankings and a reversal."""
    print_row("scenario", "measure", "result")
    for policy in ("thompson", "fixed"):
        results = play_runs(partial(verdict_scenarios.play_unequal_trials, policy=policy), runs, seed)
        name = f"unequal trials, `{policy}`"
        print_row(name, "the loser is advised at any look", format_advised_share(results, "A"))
        print_row(name, "the winner is advised by day 60", format_advised_share(results, "B"))

    results = play_runs(partial(verdict_scenarios.play_rare_large_orders, policy="thompson"), runs, seed)
    name = "rare large orders"
    print_row(
        name,
        "the better variant is behind after a week",
        format_share([run[168].leader != "B" for run in results]),
    )
    print_row(name, "told to keep the control at any look", format_advised_share(results, "A"))

    for name, play, best, unit in (
        ("the demo", verdict_scenarios.play_demo, "orange", "second"),
        ("rankings", partial(verdict_scenarios.play_rankings, strengths=(0, 0.1, 0.4)), "C", "day"),
    ):
        results = play_runs(play, runs, seed)
        print_row(
            name,
            "the best is advised at the end",
            format_share([run[max(run)].variant == best for run in results]),
        )
        times = [
            next((time for time, verdict in run.items() if verdict.variant), math.inf) for run in results
        ]
        print_row(name, f"median {unit} of the verdict", format_median(times))

    world = build_shop(0.25, visitors=400_000, days=56, later_rates=(0.031 * 1.25, 0.031))
    (outcome,) = simulate(world, ["thompson"], runs, seed=seed, looks=28, jobs=jobs)
    name = "a reversal on day 28 of 56"
    for day, variant in ((28, "B"), (56, "A")):
        is_advised = [run.looks[day // 2 - 1].variant == variant for run in outcome.runs]
        print_row(name, f"the best is advised on day {day}", format_share(is_advised))
    print_row(
        name,
        "the old advice stands on day 56",
        format_share([run.looks[-1].variant == "B" for run in outcome.runs]),
    )


def format_advised_share(runs, variant):
    """Return the share of `runs` that advise finishing with `variant` at any look."""
    return format_share([any(verdict.variant == variant for verdict in run.values()) for run in runs])


if __name__ == "__main__":
    main()
