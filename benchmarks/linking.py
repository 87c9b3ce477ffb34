"""Simulate how often linking makes an experiment ship a variant, for docs/benchmarks.md.

A fifth of the people return on a second device, in the next of 14 steps. Variant B makes 70% of them sign in,
and A 30%. A person converts at most once. "Delete" is the alternative to keeping a later decision in the
results, and "no hold" ignores the rule that withholds advice which linking could explain.
"""

from typing import NamedTuple

import click
import numpy as np

from banditd.learning.design import Design, Lifespan, Objective, Segments
from banditd.learning.learner import Learner
from banditd.learning.policies.thompson import Thompson
from benchmarks.simulation_common import print_row, seed_option

STARTED_AT = 1.8e9
STEP_SECONDS = 2 * 86_400
STEP_COUNT = 14
SECOND_DEVICE_SHARE = 0.2
SIGN_IN_RATES = np.array([0.3, 0.7])
CONVERSION_RATE = 0.05


class Scenario(NamedTuple):
    sign_in_devices: tuple[int, ...]
    """The devices, 0 or 1, whose variant decides whether the person signs in."""
    second_device_conversion_share: float = 0.5
    is_linked_first: bool = False
    """Whether the link precedes the second device's `choose`, which then makes no decision."""
    lift: float = 0


SCENARIOS = {
    "A/A, each device's variant decides": Scenario((0, 1)),
    "A/A, the first variant decides": Scenario((0,)),
    "A/A, the second variant decides": Scenario((1,)),
    "A/A, the first decides, and all buy on the second device": Scenario((0,), 1),
    "A/A, the first decides, and people sign in before the second decision": Scenario((0,), 0.5, True),
    "a true +15%, the first variant decides": Scenario((0,), lift=0.15),
}


def add_conversions(learner, at, variants, weights, is_converted, received_at):
    """Add the conversions among decisions that were made at `at`."""
    converted = variants[is_converted]
    learner.add_rewards(at, received_at, converted, 0, np.nan, 1, 1, weights[0])


def simulate_run(scenario, people_per_step, keeps_later_decisions, rng):
    """Return whether the run ever advises to ship B: with the hold, and without it."""
    variants = Lifespan("A", STARTED_AT), Lifespan("B", STARTED_AT)
    learner = Learner(Design(variants, Objective(), Segments(), STARTED_AT), Thompson())
    rates = CONVERSION_RATE * np.array([1, 1 + scenario.lift])
    returning, previous_weights, is_held = np.zeros(0, int), np.ones(2), False
    for step in range(STEP_COUNT):
        at = STARTED_AT + (step + 0.5) * STEP_SECONDS
        weights = learner.compute_weights(at - STEP_SECONDS / 2)[0]
        first = (rng.random(people_per_step) < weights[1]).astype(int)
        has_second_device = rng.random(people_per_step) < SECOND_DEVICE_SHARE
        first_shares = np.where(has_second_device, 1 - scenario.second_device_conversion_share, 1)
        converts_first = rng.random(people_per_step) < rates[first] * first_shares

        second = (rng.random(len(returning)) < weights[1]).astype(int)
        seen = np.array([returning, second])
        is_linked = rng.random(len(second)) < SIGN_IN_RATES[seen[[*scenario.sign_in_devices]]].prod(axis=0)
        served = np.where(is_linked, returning, second)
        converts_second = rng.random(len(second)) < rates[served] * scenario.second_device_conversion_share
        is_counted = ~is_linked | (keeps_later_decisions and not scenario.is_linked_first)

        counts = np.bincount(np.append(first, second[is_counted]), minlength=2)
        learner.add_decisions(at, [0, 1], 0, weights, counts, weights[0])
        add_conversions(learner, at, first, weights, converts_first, at)
        add_conversions(learner, at, second, weights, converts_second & ~is_linked, at)
        add_conversions(
            learner, at - STEP_SECONDS, returning, previous_weights, converts_second & is_linked, at
        )
        if keeps_later_decisions:
            for earliest, later in seen[:, converts_second & is_linked].T.tolist():
                learner.activity.links.add_conversion(earliest, None if scenario.is_linked_first else later)
        returning = first[has_second_device & ~converts_first]
        previous_weights = weights

        verdict = learner.build_report(at + STEP_SECONDS / 2).verdict
        if verdict.action == "ship":
            return True, True
        is_held |= "other devices" in verdict.summary
    return False, is_held


@click.command(help=__doc__)
@click.option("--runs", "run_count", default=200, show_default=True)
@click.option("--people", "people_count", default=200_000, show_default=True)
@seed_option
def main(run_count, people_count, seed):
    print_row("scenario", "banditd ships", "no hold", "delete, no hold")
    print_row(*["---"] * 4)
    for name, scenario in SCENARIOS.items():
        kept, deleted = (
            np.mean(
                [
                    simulate_run(
                        scenario, people_count // STEP_COUNT, keeps, np.random.default_rng([seed, run])
                    )
                    for run in range(run_count)
                ],
                axis=0,
            )
            for keeps in (True, False)
        )
        print_row(name, *(f"{share:.1%}" for share in (*kept, deleted[1])))


if __name__ == "__main__":
    main()
