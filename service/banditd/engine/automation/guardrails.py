"""Suspend the variants that breach a guardrail.

The worker that aggregates an experiment tests it, so a guardrail never waits for a model fit. The suspension
is a change of the definition under the catalog's lock, which only the first worker's attempt makes.
"""

import asyncio
import time
from datetime import datetime
from functools import partial

from banditd.domain.experiment import Experiment
from banditd.domain.stats import Stats
from banditd.engine.admin.experiments import ExperimentAdmin, Transition
from banditd.engine.catalog.loaded_experiment import LoadedExperiment
from banditd.engine.results.aggregates import VersionedAggregates
from banditd.engine.results.aggregator import Aggregator
from banditd.engine.results.lost_variants import ACTOR
from banditd.engine.results.queries import ResultQueries
from banditd.runtime.clock import get_time

MIN_TEST_INTERVAL_SECONDS = 1.0
MAX_CPU_SHARE = 0.02
"""The share of a worker's time that the tests of one experiment may take, within the longest interval."""
MAX_TEST_INTERVAL_SECONDS = 5.0


class GuardrailMonitor:
    def __init__(self, aggregator: Aggregator, experiment_admin: ExperimentAdmin) -> None:
        self._aggregator = aggregator
        self._experiment_admin = experiment_admin
        self._cooldown_ends: dict[int, float] = {}
        """By experiment key, the monotonic time before which the background job does not test it again."""

    async def enforce_guardrails(self, versioned: VersionedAggregates, is_awaited: bool) -> bool:
        """Return whether a variant was suspended. With `is_awaited`, a caller is waiting for the results."""
        key, learner = versioned.experiment_key, versioned.aggregates.learner
        tested = versioned.aggregates.experiment
        if not learner.design.guardrails or tested.state == "finished":
            return False
        started_at = time.monotonic()
        self._cooldown_ends = {other: end for other, end in self._cooldown_ends.items() if end > started_at}
        if key in self._cooldown_ends and not is_awaited:
            self._aggregator.schedule_aggregation(key, self._cooldown_ends[key] - started_at)
            return False

        now = get_time()
        breaches = await asyncio.to_thread(learner.find_breaches, now)
        interval_seconds = max((time.monotonic() - started_at) / MAX_CPU_SHARE, MIN_TEST_INTERVAL_SECONDS)
        self._cooldown_ends[key] = started_at + min(interval_seconds, MAX_TEST_INTERVAL_SECONDS)
        # A window closes without any event. If this worker stops, `results.stale_at` alerts another.
        if breaches:
            self._aggregator.schedule_aggregation(key, MIN_TEST_INTERVAL_SECONDS)  # The write below can fail.
        elif next_time := learner.compute_next_guardrail_time(now):
            self._aggregator.schedule_aggregation(key, next_time - now)
        for index, goals in breaches.items():
            transition = partial(_suspend_variant, tested, tested.variants[index].id, goals)
            await self._experiment_admin.update_experiment(ACTOR, "suspend_variant", tested.id, transition)
        return bool(breaches)


async def prepare_resumption(
    queries: ResultQueries, experiment: LoadedExperiment, variant_id: str
) -> Transition:
    """Return the transition that resumes a variant.

    It overrides every guardrail that the variant breaches by now, so that none suspends it again at once.
    """
    goals = Stats.model_validate_json(await queries.get_stats_json(experiment)).goals
    breached_goals = [
        goal
        for goal, by_variant in goals.items()
        if variant_id in by_variant and by_variant[variant_id].guardrail == "breached"
    ]
    return lambda current, _: current.resume_variant(variant_id, breached_goals)


def _suspend_variant(
    tested: Experiment, variant_id: str, goals: list[str], current: Experiment, now: datetime
) -> Experiment:
    """Suspend the variant, unless the experiment has been replaced or its goals changed since the test."""
    if (current.created_at, current.run, current.reward) != (tested.created_at, tested.run, tested.reward):
        return current
    return current.suspend_variant(variant_id, goals, now)
