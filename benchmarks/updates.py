"""Measure the CPU time of a weight update and a report, and the size of the serialized evidence.

python -m benchmarks.updates
"""

import statistics
import time

import click
import numpy as np

from banditd.learning.design import Design, Lifespan, Objective, Segments
from banditd.learning.learner import Learner
from banditd.learning.policies import Thompson
from banditd.time_units import DAY_SECONDS

START_TIMESTAMP = 1_800_000_000.0
EXPERIMENT_SIZES = {
    "5 variants, a minute": (5, 1 / 1440, 2_000, ()),
    "5 variants, a month": (5, 30, 1_000_000, ()),
    "50 variants, a year": (50, 365, 5_000_000, ()),
    "4 variants, 24 segments, a month": (4, 30, 1_000_000, (2, 3, 4)),
    "20 variants, 1,000 segments, a year": (20, 365, 5_000_000, (9, 9, 9)),
    "100 variants, 200 segments, a year": (100, 365, 5_000_000, (49, 3)),
}
"""The variant count, the duration in days, the decision count, and each attribute's number of values."""


def build_populated_learner(variant_count, days, decision_count, attribute_sizes):
    """Return a learner and the current time.

    Uniform traffic, weekly drift and delayed rewards make every evidence table as dense as possible.
    """
    rng = np.random.default_rng(0)
    segments = Segments(
        {
            f"a{index}": [str(value) for value in range(value_count)]
            for index, value_count in enumerate(attribute_sizes)
        }
    )
    design = Design(
        tuple(Lifespan(str(index), START_TIMESTAMP) for index in range(variant_count)),
        Objective(),
        segments,
        START_TIMESTAMP,
    )
    learner = Learner(design, Thompson())
    now = START_TIMESTAMP + days * DAY_SECONDS
    for decided_at in np.array_split(np.linspace(START_TIMESTAMP, now, decision_count), 10):
        variant = rng.integers(variant_count, size=len(decided_at))
        segment = rng.integers(segments.count, size=len(decided_at))
        learner.add_decisions(decided_at, variant, segment, 1 / variant_count)
        median_delay_seconds = min(6 * 3_600, days * DAY_SECONDS / 10)
        received_at = decided_at + rng.lognormal(np.log(median_delay_seconds), 1.5, len(decided_at))
        conversion_rates = 0.03 * (1 + 0.3 * np.sin(decided_at * 2 * np.pi / (7 * DAY_SECONDS)))
        is_converted = rng.random(len(decided_at)) < conversion_rates
        is_converted &= received_at < np.minimum(now, decided_at + design.objective.window)
        learner.add_rewards(
            decided_at[is_converted],
            received_at[is_converted],
            variant[is_converted],
            segment[is_converted],
            np.nan,
            1,
            True,
        )
    return learner, now


def measure_median_cpu_milliseconds(function):
    durations = []
    deadline = time.process_time() + 0.3
    while len(durations) < 5 or time.process_time() < deadline:
        started_at = time.process_time()
        function()
        durations.append(time.process_time() - started_at)
    return 1000 * statistics.median(durations)


def report_costs(name, learner, now):
    rng = np.random.default_rng(0)
    serialized_evidence = learner.serialize()

    def update_weights():
        learner.add_decisions(now, 0, 0, 0.5)
        return learner.compute_weights(now)

    beta_sampling_ms = measure_median_cpu_milliseconds(
        lambda: rng.beta(np.full(5, 30.0), np.full(5, 970.0), (1_000, 5))
    )
    weights_ms = measure_median_cpu_milliseconds(update_weights)
    weights_and_report_ms = measure_median_cpu_milliseconds(
        lambda: (update_weights(), learner.build_report(now))
    )
    round_trip_ms = measure_median_cpu_milliseconds(
        lambda: Learner(learner.design, learner.policy, serialized_evidence).serialize()
    )
    click.echo(
        f"| {name} | {weights_ms:.1f} ms | {weights_ms / beta_sampling_ms:.0f}× "
        f"| {weights_and_report_ms:.1f} ms "
        f"| {len(serialized_evidence) / 1000:,.0f} kB | {round_trip_ms:.2f} ms |"
    )


@click.command()
def main():
    click.echo("| experiment | weights | ÷ 1,000 Beta draws | with a report | stored | load and dump |")
    for name, size in EXPERIMENT_SIZES.items():
        report_costs(name, *build_populated_learner(*size))


if __name__ == "__main__":
    main()
