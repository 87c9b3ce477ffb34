"""Measure whether the reported lifts, gain and intervals can be believed, under the default policy.

Every run lasts 28 days, with 140,000 visitors, about 3% conversion and a window of 7 days. It is read daily.
"""

from dataclasses import replace

import click
import numpy as np

from banditd import learn_lift_prior
from banditd.simulation import PRESETS, World, simulate
from banditd.simulation.presets import SEASONAL_DRIFT
from banditd.simulation.world import MEAN_ORDER_VALUE
from banditd.time_units import HOUR_SECONDS
from benchmarks.simulation_common import compute_paired_ratio, print_row

BASE_WORLD = World((0.03, 0.03), steps=56)
LOOK_DAYS = (1, 3, 7, 14, 21, 28)
HISTORY_SIZE = 30
"""The number of finished experiments from which a prior is learned."""
GAIN_WORLDS = {
    "A/A": BASE_WORLD,
    "A/A, 4 variants, drift, unequal delays": replace(
        BASE_WORLD,
        rates=(0.03,) * 4,
        drift=SEASONAL_DRIFT,
        delays=[hours * HOUR_SECONDS for hours in (24, 1, 6, 12)],
    ),
    "A/A, revenue": replace(BASE_WORLD, order_sizes=(1, 1)),
    "A/A, scores": replace(BASE_WORLD, rates=(4.0, 4.0), noise=1.0, visitors=5_600),
    "+20%": replace(BASE_WORLD, rates=(0.03, 0.036)),
    **{name: replace(PRESETS[name].world, steps=56) for name in ("all-at-once", "reversal", "segments")},
}


@click.group(chain=True, help=__doc__)
@click.option("--runs", default=200, show_default=True)
@click.option("--seed", default=8, show_default=True, help="No constant was tuned on seed 8.")
@click.option("--jobs", type=int)
@click.option("--policy", default="thompson", show_default=True)
@click.pass_context
def main(context, policy, **options):
    def play_runs(worlds, look_count=28, **overrides):
        (outcome,) = simulate(worlds, [policy], looks=look_count, **options | overrides)
        return outcome.runs

    context.obj = play_runs, options["runs"], options["seed"]


def format_mean(values, scale=100, digits=1):
    """Return the mean of the values that are not NaN and its standard error, multiplied by `scale`."""
    values = scale * np.asarray(values, float)
    values = values[~np.isnan(values)]
    if len(values) < 2:
        return "-"
    return f"{values.mean():.{digits}f} ± {values.std(ddof=1) / len(values) ** 0.5:.{digits}f}"


def draw_worlds(lift_sd, count, seed):
    """Return worlds of two variants whose log rate ratios are normal, and their true lifts."""
    lifts = np.expm1(np.random.default_rng([seed, round(1000 * lift_sd)]).normal(0, lift_sd, count))
    return [replace(BASE_WORLD, rates=(0.03, 0.03 * (1 + lift))) for lift in lifts], lifts


def print_lift_row(label, runs, true_lifts):
    """Compare the positive lifts that were shown with the true ones, on `LOOK_DAYS` and at the end."""
    shown = np.array([[look.lifts[1] for look in run.looks] for run in runs], float)
    excess = np.where(shown > 0, shown - true_lifts[:, None], np.nan)
    # A user stops at the first verdict, or else on the last day.
    stop_indexes = [run.looks.index(run.verdict or run.looks[-1]) for run in runs]
    shown_on_stopping = shown[np.arange(len(runs)), stop_indexes]
    is_positive = shown_on_stopping > 0
    is_covered = [all(look.lifts_covered != 0 for look in run.looks) for run in runs]
    print_row(
        label,
        *(format_mean(excess[:, day - 1]) for day in LOOK_DAYS),
        format_mean((shown_on_stopping - true_lifts)[is_positive]),
        compute_paired_ratio(shown_on_stopping[is_positive], true_lifts[is_positive]),
        format_mean(is_covered),
    )


@main.command("lifts")
@click.option("--sd", "lift_sds", multiple=True, default=(0.03, 0.22), show_default=True)
@click.pass_obj
def measure_lifts(options, lift_sds):
    """Print shown minus true lift in points, where the shown lift is positive."""
    play_runs, run_count, seed = options
    days = (f"day {day}" for day in LOOK_DAYS)
    print_row("true lifts", *days, "on stopping", "shown ÷ true on stopping", "covered at every look, %")
    for lift_sd in lift_sds:
        worlds, true_lifts = draw_worlds(lift_sd, run_count, seed)
        runs = play_runs(worlds)
        print_lift_row(f"N(0, {lift_sd:.0%})", runs, true_lifts)
        # Each new experiment learns from its own sample of the earlier ones, as they were when stopped.
        likelihoods = np.array([(run.verdict or run.looks[-1]).lift_likelihood for run in runs])
        rng = np.random.default_rng(seed)
        worlds, true_lifts = draw_worlds(lift_sd, run_count, seed + 1)
        worlds = [
            replace(world, lift_prior=learn_lift_prior(rng.choice(likelihoods, HISTORY_SIZE)))
            for world in worlds
        ]
        label = f"the same, after {HISTORY_SIZE} experiments"
        print_lift_row(label, play_runs(worlds, seed=seed + 1), true_lifts)


@main.command("gain")
@click.option("--world", "names", multiple=True, default=list(GAIN_WORLDS), type=click.Choice(GAIN_WORLDS))
@click.pass_obj
def measure_gain(options, names):
    """Print the error of the gain on day 28, and the share of runs whose intervals cover at every look."""
    play_runs, _, _ = options
    print_row(
        "world",
        "has a gain, %",
        "true gain",
        "bias",
        "bias, % of reward",
        "gain covered, %",
        "lifts covered, %",
    )
    for name in names:
        world = GAIN_WORLDS[name]
        runs = play_runs(world, look_count=4)
        unit = MEAN_ORDER_VALUE if world.order_sizes else 1
        errors = np.array([run.looks[-1].gain for run in runs], float)
        errors -= [run.looks[-1].true_gain for run in runs]
        closed_reward = np.mean([run.rewards[: world.steps * 3 // 4].sum() for run in runs])
        is_gain_covered = [
            all(
                look.gain_interval[0] <= look.true_gain <= look.gain_interval[1]
                for look in run.looks
                if look.gain_interval
            )
            for run in runs
        ]
        print_row(
            name,
            f"{100 * np.isfinite(errors).mean():.0f}",
            f"{np.mean([run.looks[-1].true_gain for run in runs]) / unit:.0f}",
            format_mean(errors, scale=1 / unit, digits=0),
            format_mean(errors / closed_reward, digits=2),
            format_mean(is_gain_covered),
            format_mean([np.nanmin([look.lifts_covered for look in run.looks]) == 1 for run in runs]),
        )


if __name__ == "__main__":
    main()
