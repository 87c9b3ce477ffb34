"""Rebuild the evidence of secondary goals from the stored events, after an upgrade or a change of a goal."""

import asyncio
from contextlib import suppress
from functools import partial

from sqlalchemy import Connection

from banditd.database import consistency, experiments, results
from banditd.database.backends.base import Database
from banditd.engine.catalog.snapshot_sync import SnapshotSync
from banditd.engine.maintenance.baseline import try_load_aggregates
from banditd.engine.maintenance.repair import SUSPENSION_SECONDS, repair_experiment
from banditd.engine.results.aggregates import VersionedAggregates
from banditd.engine.results.evidence_log import read_stored_aggregates
from banditd.errors import ConflictError, NotFoundError
from banditd.runtime.clock import get_time
from banditd.runtime.faults import record_fault

MAX_WAIT_SECONDS = 3.0
"""For how long a request for results waits. After that, it gets the goal without estimates."""
POLL_INTERVAL_SECONDS = 0.2


class GoalRebuilder:
    """An experiment whose rebuild fails is requested again, because its report stays stale."""

    def __init__(self, database: Database, snapshot_sync: SnapshotSync) -> None:
        self._database = database
        self._snapshot_sync = snapshot_sync
        self._queue: dict[int, asyncio.Event] = {}
        """By experiment key. The event is set when its goals have been rebuilt."""
        self._has_requests = asyncio.Event()

    async def request_rebuild(self, versioned: VersionedAggregates, is_awaited: bool) -> bool:
        """Queue the experiment if it needs a rebuild. With `is_awaited`, return whether it has had one."""
        if not versioned.aggregates.list_missing_goals():
            return False
        key = versioned.experiment_key
        is_rebuilt = self._queue.setdefault(key, asyncio.Event())
        self._has_requests.set()
        if is_awaited:
            self._queue = {key: is_rebuilt} | self._queue
            with suppress(TimeoutError):
                await asyncio.wait_for(is_rebuilt.wait(), MAX_WAIT_SECONDS)
        return is_rebuilt.is_set()

    async def rebuild_next_experiment(self) -> None:
        await self._has_requests.wait()
        key = next(iter(self._queue))
        try:
            await self._rebuild_goals(key)
            self._queue[key].set()
        except NotFoundError:
            pass  # It has just been deleted.
        except ConflictError as error:
            record_fault("ledger", "goals could not be rebuilt", cause=error.format_for_operator())
        finally:
            del self._queue[key]
            if not self._queue:
                self._has_requests.clear()

    async def _rebuild_goals(self, key: int) -> None:
        # Another worker may hold the suspension, and have rebuilt the goals by the time that it ends.
        while (is_needed := await self._database.write(partial(_claim_rebuild, key))) is None:  # noqa: ASYNC110
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
        if is_needed:
            await repair_experiment(self._database, key, actor=None)
            await self._snapshot_sync.publish_snapshots([key])


def _claim_rebuild(experiment_key: int, connection: Connection) -> bool | None:
    """Suspend aggregation if goals are missing, and return whether they are. None means to try again."""
    results.lock_results(connection, [experiment_key], wait=True)
    now = get_time()
    if consistency.is_aggregation_suspended(connection, experiment_key, now):
        return None
    experiment = experiments.get_experiment(connection, experiment_key)
    stored = try_load_aggregates(experiment, *read_stored_aggregates(connection, experiment_key, experiment))
    if is_needed := bool(stored and stored.list_missing_goals()):
        consistency.suspend_aggregation(connection, experiment_key, now + SUSPENSION_SECONDS)
    return is_needed
