"""Compute weights and reports from aggregated evidence.

Model fits are CPU-intensive, so they are rate-limited.
"""

import asyncio
import math
import time

import numpy as np
import orjson

from banditd.database import results
from banditd.database.backends.base import Database
from banditd.database.history import HistoryPoint
from banditd.database.results import ModelUpdate, StoredReport
from banditd.engine.catalog.snapshot_sync import SnapshotSync
from banditd.engine.results.aggregates import VersionedAggregates
from banditd.engine.results.pacing import MAX_REPORT_INTERVAL_SECONDS, compute_write_schedule, is_report_paced
from banditd.learning.health.checks import compute_recheck_time
from banditd.runtime.clock import get_time
from banditd.runtime.faults import record_fault

IDLE_CPU_SHARE = 0.12
"""The share of a worker's time that model fits may take while it serves no requests."""
BUSY_CPU_SHARE = 0.015
"""The same share once the event loop's utilisation reaches `BUSY_UTILISATION`."""
BUSY_UTILISATION = 0.5
MAX_BUDGET_SECONDS = 0.02
"""The capacity of the CPU budget, which is a token bucket. It bounds how long one burst of fits runs."""
MAX_WEIGHTS_AGE_SECONDS = 1.0
"""Older weights of an experiment with new events are fitted from a second budget, and without a report."""
CATCH_UP_CPU_SHARE = 0.2
MAX_CATCH_UP_BUDGET_SECONDS = 0.3
"""Enough for a hundred experiments that were aggregated in one round."""
CATCH_UP_BURST_SECONDS = 0.06
MAX_CHARGED_SECONDS = 0.01
"""CPU seconds per fit that are charged to the shared budget.

Any excess delays only that experiment's next fit.
"""
MAX_QUEUE_BYTES = 24 * 1024 * 1024
"""The memory of the queued aggregates. An experiment that finds no room is queued by a later aggregation."""
MAX_DOUBLE_PRECISION_WEIGHTS = 1_000
"""More weights than this are stored in single precision, which halves their JSON."""
GOAL_CPU_SHARE = 0.02
"""The share of a worker's time that one experiment's secondary goals may take. They delay only its report."""
MISSING_GOAL_RETRY_SECONDS = 10.0

_HISTORY_FIELDS = {
    "updated_at": True,
    "count": True,
    "gain": True,
    "gain_interval": True,
    "epsilon": True,
    "variants": {"__all__": {"id", "count", "q", "weight", "estimate", "interval", "probability_best"}},
}


def compute_model_update(
    versioned: VersionedAggregates, *, with_report: bool = True, retry_seconds: float = 0.0
) -> ModelUpdate:
    """Compute the weights. Without a report, the update stays stale until the next report is due.

    While a goal awaits its rebuild, the update is stale after `retry_seconds`.
    """
    now, aggregates = get_time(), versioned.aggregates
    learner = aggregates.learner
    weights = learner.compute_weights(now)
    dtype = np.float32 if weights.size > MAX_DOUBLE_PRECISION_WEIGHTS else np.float64
    weights_json = orjson.dumps(weights.astype(dtype, order="C"), option=orjson.OPT_SERIALIZE_NUMPY).decode()
    report = _build_report(versioned, now) if with_report else None
    schedule = compute_write_schedule(now, weights_json, report.report_json if report else "")
    goal_delay_seconds = min(aggregates.goal_cpu_seconds / GOAL_CPU_SHARE, MAX_REPORT_INTERVAL_SECONDS)
    schedule = schedule._replace(report_due_at=max(schedule.report_due_at, now + goal_delay_seconds))
    stale_at = compute_recheck_time(learner.activity, now, learner.compute_next_update_time(now))
    if not report:
        stale_at = min(stale_at or math.inf, versioned.schedule.report_due_at)
    elif aggregates.experiment.state != "finished" and learner.find_breaches(now):
        stale_at = now  # A change of a goal has caused the breach, and the next aggregation acts on it.
    if missing_goals := aggregates.list_missing_goals():
        stale_at = min(stale_at or math.inf, now + retry_seconds)
    if stale_at is not None:
        stale_at = max(stale_at, schedule.weights_due_at)
    return ModelUpdate(
        versioned.experiment_key,
        versioned.version,
        weights_json,
        report,
        schedule,
        stale_at,
        not missing_goals,
    )


def _build_report(versioned: VersionedAggregates, now: float) -> StoredReport:
    stats = versioned.aggregates.build_stats(now)
    point_json = stats.model_dump_json(include=_HISTORY_FIELDS)  # type: ignore[arg-type]
    conclusion = versioned.aggregates.learner.conclusion
    age_seconds = now - versioned.aggregates.learner.design.started_at
    return StoredReport(
        stats.model_dump_json(),
        stats.to_summary(versioned.aggregates.learner.design.goals).model_dump_json(),
        HistoryPoint(versioned.experiment_key, age_seconds, now, point_json),
        conclusion.model_dump_json() if conclusion else None,
    )


class ModelUpdater:
    def __init__(self, database: Database, snapshot_sync: SnapshotSync) -> None:
        self._database = database
        self._snapshot_sync = snapshot_sync
        self._queue: dict[int, VersionedAggregates] = {}
        """By experiment key, in order of arrival. Later aggregates replace earlier ones in their position."""
        self._queue_bytes = 0
        self._has_queued_updates = asyncio.Event()
        self._cooldown_ends: dict[int, float] = {}
        """The monotonic time before which each expensive experiment is not fitted again."""
        self._budget_seconds = MAX_BUDGET_SECONDS
        self._catch_up_budget_seconds = MAX_CATCH_UP_BUDGET_SECONDS
        self._cpu_share = IDLE_CPU_SHARE
        self._last_wall_time, self._last_cpu_time = time.monotonic(), time.thread_time()

    def has_room_for(self, experiment_key: int) -> bool:
        """Return whether the queue would accept the experiment, and does not hold it yet."""
        return experiment_key not in self._queue and self._queue_bytes < MAX_QUEUE_BYTES

    def enqueue_update(self, versioned: VersionedAggregates) -> None:
        """Queue a model update if new weights are due, and the queue has room."""
        key = versioned.experiment_key
        if get_time() < versioned.schedule.weights_due_at:
            return
        if replaced := self._queue.get(key):
            self._queue_bytes -= replaced.memory_bytes
            versioned = versioned._replace(has_new_events=versioned.has_new_events or replaced.has_new_events)
        elif not self.has_room_for(key):
            return
        self._queue[key] = versioned
        self._queue_bytes += versioned.memory_bytes
        self._has_queued_updates.set()

    async def update_now(self, versioned: VersionedAggregates, *, is_paced: bool = False) -> str:
        """Update one model outside the queue, for a caller that waits, and return the report's JSON.

        With `is_paced`, a large report and its weights are stored only if they are due.
        """
        update = await asyncio.to_thread(compute_model_update, versioned)
        assert update.report is not None
        report_json = update.report.report_json
        if not is_paced or get_time() >= max(versioned.schedule) or not is_report_paced(report_json):
            await self._save_updates([update])
        elif get_time() >= versioned.schedule.weights_due_at:
            report_due_at = max(versioned.schedule.report_due_at, update.schedule.weights_due_at)
            await self._save_updates([update._replace(report=None, stale_at=report_due_at)])
        return report_json

    async def process_queue(self) -> None:
        """Wait for queued aggregates and for CPU budget, then run one burst of model fits."""
        await self._has_queued_updates.wait()
        while not (ready := self._list_ready_updates()):  # noqa: ASYNC110  (Only time refills the budget.)
            await asyncio.sleep(0.1)
        is_catching_up = self._budget_seconds <= 0
        cpu_times, updates = await asyncio.to_thread(_run_burst, ready, is_catching_up)
        for versioned, cpu_seconds in zip(ready, cpu_times, strict=False):
            key = versioned.experiment_key
            if is_catching_up:
                self._catch_up_budget_seconds -= min(cpu_seconds, MAX_CHARGED_SECONDS)
            else:
                self._budget_seconds -= min(cpu_seconds, MAX_CHARGED_SECONDS)
            excess_seconds = cpu_seconds - versioned.aggregates.goal_cpu_seconds - MAX_CHARGED_SECONDS
            if excess_seconds > 0:
                self._cooldown_ends[key] = time.monotonic() + excess_seconds / self._cpu_share
        updates_by_key = {update.experiment_key: update for update in updates}
        for versioned in ready[: len(cpu_times)]:
            latest = self._queue.pop(versioned.experiment_key)
            self._queue_bytes -= latest.memory_bytes
            if latest is not versioned:  # Aggregates that arrived during the fit go to the back of the queue.
                if update := updates_by_key.get(versioned.experiment_key):
                    report_due_at = (update if update.report else latest).schedule.report_due_at
                    latest = latest._replace(schedule=update.schedule._replace(report_due_at=report_due_at))
                self.enqueue_update(latest)
        if not self._queue:
            self._has_queued_updates.clear()
        await self._save_updates(updates)

    def _list_ready_updates(self) -> list[VersionedAggregates]:
        """Return the queued aggregates that are not in a cooldown, and for which there is a budget."""
        self._refill_budget()
        now = time.monotonic()
        self._cooldown_ends = {key: end for key, end in self._cooldown_ends.items() if end > now}
        ready = [versioned for key, versioned in self._queue.items() if key not in self._cooldown_ends]
        if self._budget_seconds > 0:
            return sorted(ready, key=lambda versioned: versioned.schedule.report_due_at)
        if self._catch_up_budget_seconds <= 0:
            return []
        due_before = get_time() - MAX_WEIGHTS_AGE_SECONDS
        return [item for item in ready if item.has_new_events and item.schedule.weights_due_at < due_before]

    def _refill_budget(self) -> None:
        """Add a share of the elapsed time to the budget. The share falls as the event loop gets busier."""
        wall_time, cpu_time = time.monotonic(), time.thread_time()
        elapsed_seconds = wall_time - self._last_wall_time
        if elapsed_seconds:
            utilisation = (cpu_time - self._last_cpu_time) / elapsed_seconds
            self._cpu_share = max(BUSY_CPU_SHARE, IDLE_CPU_SHARE * (1 - utilisation / BUSY_UTILISATION))
        self._budget_seconds = min(
            self._budget_seconds + self._cpu_share * elapsed_seconds, MAX_BUDGET_SECONDS
        )
        self._catch_up_budget_seconds = min(
            self._catch_up_budget_seconds + CATCH_UP_CPU_SHARE * elapsed_seconds, MAX_CATCH_UP_BUDGET_SECONDS
        )
        self._last_wall_time, self._last_cpu_time = wall_time, cpu_time

    async def _save_updates(self, updates: list[ModelUpdate]) -> None:
        if updates:
            await self._database.write(lambda connection: results.save_model_updates(connection, updates))
            await self._snapshot_sync.publish_snapshots([update.experiment_key for update in updates])


def _run_burst(
    ready: list[VersionedAggregates], is_catching_up: bool
) -> tuple[list[float], list[ModelUpdate]]:
    """Fit models in order until the burst is over.

    Return each attempt's CPU time, and the successful updates.
    """
    cpu_times: list[float] = []
    updates = []
    for versioned in ready:
        started_at = time.thread_time()
        try:
            is_report_due = not is_catching_up and get_time() >= versioned.schedule.report_due_at
            updates.append(
                compute_model_update(
                    versioned, with_report=is_report_due, retry_seconds=MISSING_GOAL_RETRY_SECONDS
                )
            )
        except Exception:
            record_fault(
                "internal", "the model failed", experiment=versioned.aggregates.experiment.id, exc_info=True
            )
        cpu_times.append(time.thread_time() - started_at)
        if sum(cpu_times) > (CATCH_UP_BURST_SECONDS if is_catching_up else MAX_BUDGET_SECONDS):
            break
    return cpu_times, updates
