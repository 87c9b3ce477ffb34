"""Recompute an experiment's aggregates from its events, and find where the stored ones differ."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import orjson
from pydantic import ValidationError
from sqlalchemy import Connection

from banditd.database import consistency, deltas, experiments
from banditd.database.backends.base import Database
from banditd.database.results import VariantStatsRow
from banditd.domain.experiment import Experiment
from banditd.engine.maintenance.baseline import aggregate_events, try_load_aggregates
from banditd.engine.results.aggregates import OVERFLOW_GOAL, Aggregates, RewardCounters
from banditd.engine.results.evidence_log import read_stored_aggregates
from banditd.engine.results.lost_variants import include_lost_variants
from banditd.learning.totals import REWARD_SUM, Floats, Totals

RECOUNT_TIMEOUT_SECONDS = 86_400.0

_COMPARED_TOTALS = ("count", "conversions", "rewarded", "reward_sum", "probability_sum")


class Mismatch(NamedTuple):
    """The field names are keys of `banditd check --json`."""

    store: str
    """A table or column of the database, or `redis`."""
    detail: str


class Recount(NamedTuple):
    """An experiment's state in one snapshot of the database."""

    expected: Aggregates
    """The baseline plus every event, whether or not its delta had been aggregated."""
    stored_evidence: bytes | None
    stored_counters_json: str
    pending_delta_hashes: Counter[int]
    """The hashes of the deltas that had not been aggregated."""
    mismatches: list[Mismatch]


def try_parse_counters(counters_json: str) -> RewardCounters | None:
    try:
        return RewardCounters.model_validate_json(counters_json)
    except ValidationError:
        return None


async def recount_experiment(database: Database, experiment_key: int) -> Recount:
    return await database.read(
        lambda connection: _recount_in_snapshot(connection, experiment_key),
        snapshot=True,
        timeout_seconds=RECOUNT_TIMEOUT_SECONDS,
    )


def _recount_in_snapshot(connection: Connection, experiment_key: int) -> Recount:
    stored_experiment = experiments.get_experiment(connection, experiment_key)
    experiment = include_lost_variants(connection, experiment_key, stored_experiment)
    evidence, counters_json = read_stored_aggregates(connection, experiment_key, experiment)
    expected = aggregate_events(connection, experiment_key, experiment, None)
    mismatches: list[Mismatch] = []

    pending, pending_hashes = Aggregates(experiment), Counter[int]()
    for chunk in deltas.stream_deltas(connection, experiment_key):
        pending_hashes.update(map(hash, chunk))
        try:
            pending.add_deltas([orjson.loads(delta_json) for delta_json in chunk])
        except Exception:  # Corrupt data can raise any type of exception.
            mismatches = [Mismatch("additions", "a delta is unreadable")]

    # The stored aggregates should contain every event except those whose delta is still pending.
    all_totals = expected.learner.totals
    aggregated_totals = Totals(all_totals.sums - pending.learner.totals.sums, all_totals.per_reward)
    variant_rows = consistency.get_variant_stats(connection, experiment_key)
    mismatches += _compare_variant_rows(experiment, variant_rows, aggregated_totals)
    if stored := try_load_aggregates(experiment, evidence):
        mismatches += _compare_evidence(stored, aggregated_totals)
        mismatches += _compare_goal_evidence(stored, pending, expected)
        if not np.array_equal(stored.learner.wins + pending.learner.wins, expected.learner.wins):
            mismatches.append(Mismatch("evidence", "the rankings do not add up to what is stored"))
    else:
        mismatches.append(Mismatch("evidence", "it is unreadable"))
    if stored_counters := try_parse_counters(counters_json):
        mismatches += _compare_goals(experiment, stored_counters, pending.counters, expected.counters)
        mismatches += _compare_revenue(stored_counters, pending.counters, expected.counters)
        # Outcomes cannot be recounted, because a reward that did not count leaves no event.
        expected.counters.outcomes = stored_counters.outcomes
        expected.counters.activity = stored_counters.activity
        expected.counters.clients.add_counts(stored_counters.clients)
    else:
        mismatches.append(Mismatch("tally", "it is unreadable"))
    expected.counters.outcomes.update(pending.counters.outcomes)
    expected.counters.clients.add_counts(pending.counters.clients)
    return Recount(expected, evidence, counters_json, pending_hashes, mismatches)


def _compare_variant_rows(
    experiment: Experiment, rows: Mapping[int, VariantStatsRow], expected: Totals
) -> Iterator[Mismatch]:
    variant_ids = {index: variant.id for index, variant in enumerate(experiment.variants)}
    if variant_ids != {index: row.variant for index, row in rows.items()}:
        yield Mismatch("variant_stats", "its rows are not those of the experiment's variants")
        return
    for index, row in sorted(rows.items()):
        for field in VariantStatsRow._fields[1:]:
            label = f"{field} of {row.variant}"
            yield from _compare_values(
                "variant_stats", label, getattr(row, field), getattr(expected, field)[index]
            )


def _compare_evidence(stored: Aggregates, expected: Totals) -> Iterator[Mismatch]:
    for field in _COMPARED_TOTALS:
        columns = stored.experiment.variants, getattr(stored.learner.totals, field), getattr(expected, field)
        for variant, actual_value, expected_value in zip(*columns, strict=True):
            yield from _compare_values("evidence", f"{field} of {variant.id}", actual_value, expected_value)


def _compare_goal_evidence(
    stored: Aggregates, pending: Aggregates, recounted: Aggregates
) -> Iterator[Mismatch]:
    """Compare the reward sums of the declared goals. A goal that awaits its rebuild has none."""
    for goal in stored.learner.design.goals:
        sides = [side.learner.goals.find_evidence(goal.id) for side in (stored, pending, recounted)]
        sums = [side.load_evidence().totals[REWARD_SUM].sum(axis=1) for side in sides if side]
        if len(sums) == len(sides):
            columns = stored.experiment.variants, sums[0], sums[2] - sums[1]
            for variant, actual, expected in zip(*columns, strict=True):
                label = f"reward_sum of {variant.id} for {goal.id}"
                yield from _compare_values("evidence", label, actual, expected)


def _compare_goals(
    experiment: Experiment, stored: RewardCounters, pending: RewardCounters, recounted: RewardCounters
) -> Iterator[Mismatch]:
    # Which goals overflow depends on the order of the events, so after an overflow only the sum is
    # comparable.
    has_overflow = any(OVERFLOW_GOAL in counters.goals for counters in (stored, pending, recounted))
    actual: dict[tuple[str, int], Floats] = defaultdict(lambda: np.zeros(2))
    expected: dict[tuple[str, int], Floats] = defaultdict(lambda: np.zeros(2))
    for counters, target, sign in ((stored, actual, 1), (recounted, expected, 1), (pending, expected, -1)):
        for goal, by_variant in counters.goals.items():
            for index, values in by_variant.items():
                target["all goals" if has_overflow else goal, index] += np.multiply(sign, values)
    variant_ids = {index: variant.id for index, variant in enumerate(experiment.variants)}
    for goal, index in sorted(actual.keys() | expected.keys()):
        columns = ("conversions", "reward_sum"), actual[goal, index], expected[goal, index]
        for field, actual_value, expected_value in zip(*columns, strict=True):
            label = f"{field} of {variant_ids.get(index, index)} for {goal}"
            yield from _compare_values("tally", label, actual_value, expected_value)


def _compare_revenue(
    stored: RewardCounters, pending: RewardCounters, recounted: RewardCounters
) -> Iterator[Mismatch]:
    """Compare the order counts and refunds of each goal. Overflowing goals have none."""

    def sum_variants(counters: RewardCounters, goal: str) -> Floats:
        by_variant = counters.revenue[goal].variants if goal in counters.revenue else {}
        totals: Floats = np.array([(0, 0.0), *by_variant.values()]).sum(axis=0)
        return totals

    if any(OVERFLOW_GOAL in counters.goals for counters in (stored, pending, recounted)):
        return
    for goal in sorted(stored.revenue.keys() | recounted.revenue.keys()):
        expected = sum_variants(recounted, goal) - sum_variants(pending, goal)
        for field, actual_value, expected_value in zip(
            ("orders", "refunds"), sum_variants(stored, goal), expected, strict=True
        ):
            yield from _compare_values("tally", f"{field} of {goal}", actual_value, expected_value)


def _compare_values(store: str, label: str, actual: float, expected: float) -> Iterator[Mismatch]:
    """Compare counts exactly, and sums within a tolerance, since those depend on the order of addition."""
    if isinstance(expected, np.integer):
        is_equal = actual == expected
    else:
        is_equal = math.isclose(actual, expected, rel_tol=1e-10, abs_tol=1e-6)
    if not is_equal:
        yield Mismatch(store, f"{label} is {actual:.15g}, and the events give {expected:.15g}")
