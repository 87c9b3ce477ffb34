"""A worker's in-memory copy of the keys and experiments, refreshed in the background."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from operator import attrgetter

import orjson
from sqlalchemy import Connection

from banditd.cache.snapshots import Snapshot
from banditd.config import Config
from banditd.database import identity, results, revisions
from banditd.database.backends.base import Database
from banditd.database.identity import CatalogVersion
from banditd.database.revisions import CatalogSnapshot, ExperimentRow
from banditd.domain.keys import Key, hash_secret
from banditd.domain.runs import format_run_id
from banditd.domain.storage_format import FORMAT_VERSION, deserialize_definition
from banditd.engine.catalog.loaded_experiment import LoadedExperiment, load_experiment
from banditd.errors import NotFoundError, UnavailableError, UnreadableDefinitionError
from banditd.runtime.faults import record_fault
from banditd.runtime.timeouts import apply_timeout

FULL_READ_TIMEOUT_SECONDS = 10
READ_ROUND_TRIPS = 20
"""What a read of the changed catalog takes at most, on a connection that has not prepared its statements."""
MAX_CURRENT_AGE_SECONDS = 1.0
NEVER_READ_AGE_SECONDS = 1e9


class Catalog:
    def __init__(self, config: Config, database: Database) -> None:
        self._database = database
        self._request_timeout_seconds = config.choose_timeout
        self._environment_keys = {
            hash_secret(secret.get_secret_value().strip().encode()): Key(
                id=f"BANDITD_{role.upper()}_KEY", role=role
            )
            for role, secret in (("reader", config.reader_key), ("admin", config.admin_key))
            if secret
        }
        self.keys = dict(self._environment_keys)
        """The readable keys, by the digest of their secret."""
        self.unreadable_keys: dict[str, str] = {}
        """Why each of the other keys cannot be read, by digest."""
        self.experiments: dict[str, LoadedExperiment] = {}
        """The readable experiments, in the order of their ids."""
        self.unreadable_experiments: dict[str, LoadedExperiment] = {}
        self.unreadable_runs: list[LoadedExperiment] = []
        """The values of `unreadable_experiments`, and the unreadable earlier runs."""
        self.experiments_by_key: dict[int, LoadedExperiment] = {}
        """All runs of all experiments, readable or not."""
        self.earlier_runs: dict[str, list[LoadedExperiment]] = {}
        """By experiment id, the runs that a restart has replaced, the oldest first."""
        self._experiments_by_goal: dict[str, list[LoadedExperiment]] = {}
        self.link_key: str | None = None
        """The key of unit digests, or None while the installation has no link."""
        self._snapshot: CatalogSnapshot | None = None
        self._read_lock = asyncio.Lock()
        self._queued_read: asyncio.Task[None] | None = None
        self._read_at = time.monotonic() - NEVER_READ_AGE_SECONDS
        self.has_failed_read = False
        """Whether the latest read failed. The database that responds next may have lost changes."""
        self.change_callbacks: list[Callable[[], Awaitable[object]]] = []
        """Awaited after this worker has committed a change and loaded it."""

    @property
    def seconds_since_read(self) -> float:
        return time.monotonic() - self._read_at

    @property
    def is_current(self) -> bool:
        return not self.has_failed_read and self.seconds_since_read < MAX_CURRENT_AGE_SECONDS

    @property
    def is_loaded(self) -> bool:
        return self._snapshot is not None

    @property
    def version(self) -> CatalogVersion:
        return self._get_snapshot().version

    @property
    def signed_out_sessions(self) -> frozenset[str]:
        return self._snapshot.signed_out_sessions if self._snapshot else frozenset()

    def raise_if_not_ready(self) -> None:
        """Raise `UnavailableError` before the first read, or if the database has a later storage format."""
        self._get_snapshot()
        self._database.raise_if_writes_blocked()

    async def get_experiment(self, experiment_id: str) -> LoadedExperiment:
        """Return a readable experiment. An unknown id is looked up in the database before it is refused."""
        if experiment := self.experiments.get(experiment_id):
            return experiment
        experiment = await self.get_servable_experiment(experiment_id)
        experiment.raise_if_unreadable()
        return experiment

    async def get_servable_experiment(self, experiment_id: str) -> LoadedExperiment:
        """Like `get_experiment`, but also return an unreadable experiment, which serves its control."""
        if experiment := self.find_servable_experiment(experiment_id):
            return experiment
        await self.refresh_with_timeout()
        if experiment := self.find_servable_experiment(experiment_id):
            return experiment
        raise NotFoundError(f"there is no experiment {experiment_id[:100]!r}")

    async def get_run(self, experiment_id: str, run: int | None) -> LoadedExperiment:
        """Like `get_experiment`, for the run with this number. None stands for the current run."""
        current = await self.get_experiment(experiment_id)
        if run and run > current.definition.run:
            await self.refresh_with_timeout()  # Another worker may just have restarted it.
            current = await self.get_experiment(experiment_id)
        if run is None or run == current.definition.run:
            return current
        for earlier in self.earlier_runs.get(experiment_id, ()):
            if earlier.storage_id == format_run_id(experiment_id, run):
                earlier.raise_if_unreadable()
                return earlier
        raise NotFoundError(f"{experiment_id} has no run {run}; its latest run is {current.definition.run}")

    def find_servable_experiment(self, experiment_id: str) -> LoadedExperiment | None:
        return self.experiments.get(experiment_id) or self.unreadable_experiments.get(experiment_id)

    def list_goals(self) -> list[str]:
        return list(self._experiments_by_goal)

    def list_experiments_for_goal(self, goal: str) -> list[LoadedExperiment]:
        """Return the readable runs, current or earlier, with `goal` as their primary or a secondary goal."""
        self.raise_if_not_ready()  # An empty list would be a wrong answer.
        return self._experiments_by_goal.get(goal, [])

    def list_unreadable_experiments_for_goal(self, goal: str) -> list[LoadedExperiment]:
        """Return the unreadable experiments whose definition mentions `goal` anywhere."""
        return [
            experiment
            for experiment in self.unreadable_runs
            if orjson.dumps(goal).decode() in (experiment.row.definition or "")
        ]

    def find_key(self, digest: str) -> Key | None:
        """Return the key with this digest. Raise `UnavailableError` if it exists but cannot be read."""
        if reason := self.unreadable_keys.get(digest):
            raise UnreadableDefinitionError(reason)
        return self.keys.get(digest)

    def list_issued_keys(self) -> list[Key]:
        """Return the stored keys, the oldest first. Keys from the environment are omitted."""
        return sorted(
            (key for key in self.keys.values() if key.created_at), key=lambda key: str(key.created_at)
        )

    async def refresh(self) -> None:
        """Wait for a database read that starts after this call. Concurrent callers share one read."""
        if self._queued_read is None:
            self._queued_read = asyncio.create_task(self._read_from_database())
            # Retrieve the exception, or asyncio logs it when every caller has timed out.
            self._queued_read.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.shield(self._queued_read)

    async def refresh_with_timeout(
        self, round_trip_count: int = READ_ROUND_TRIPS, min_timeout_seconds: float = 0
    ) -> None:
        """Refresh for a request that names something unknown, which another worker may just have created."""
        try:
            timeout_seconds = max(self._request_timeout_seconds, min_timeout_seconds)
            async with apply_timeout(
                self._database.latency.extend_timeout(timeout_seconds, round_trip_count)
            ):
                await self.refresh()
        except TimeoutError:
            raise UnavailableError("the database did not respond in time") from None

    async def try_refresh(self) -> bool:
        """Refresh for a request that can use the loaded experiments in an outage, and then return False."""
        with suppress(UnavailableError):
            await self.refresh_with_timeout(round_trip_count=0)
            return True
        return False

    def export_snapshot(self, *, with_digests: bool = False) -> CatalogSnapshot:
        """Return the whole catalog, in a form that `load_snapshot` accepts in another worker.

        With `with_digests`, each large definition is replaced by its digest, and must be restored first.
        """
        rows = [
            experiment.build_reference_row() if with_digests else experiment.row
            for experiment in self.experiments_by_key.values()
        ]
        return self._get_snapshot()._replace(experiments=rows)

    def load_snapshot(self, snapshot: CatalogSnapshot) -> None:
        """Replace the catalog. A definition that cannot be read affects only its own experiment or key."""
        self._block_writes_if_outdated(snapshot.version)
        self._load_experiments(snapshot)
        if self._snapshot is None or self._snapshot.key_definitions != snapshot.key_definitions:
            self._load_keys(snapshot.key_definitions)
        self.link_key = snapshot.link_key
        self._snapshot = snapshot._replace(experiments=[])  # The loaded experiments replace the rows.

    def apply_result_snapshots(self, snapshots: Mapping[int, Snapshot], cache_epoch: str) -> None:
        """Apply weights by experiment key, unless the epoch in which they were read has been discarded."""
        if cache_epoch == self.version.cache_epoch:
            for experiment_key, snapshot in snapshots.items():
                if experiment := self.experiments_by_key.get(experiment_key):
                    experiment.apply_snapshot(snapshot)

    def _get_snapshot(self) -> CatalogSnapshot:
        if self._snapshot is None:
            raise UnavailableError(
                "the database is unreachable, and this worker has not yet read its experiments"
            )
        return self._snapshot

    async def _read_from_database(self) -> None:
        async with self._read_lock:
            self._queued_read = None
            started_at = time.monotonic()
            try:
                await self._load_changes()
            except UnavailableError:
                self.has_failed_read = True
                raise
            self._read_at, self.has_failed_read = started_at, False

    async def _load_changes(self) -> None:
        version = await self._database.read(identity.get_catalog_version)
        base = self._snapshot
        if base and version == base.version:
            return
        if version.format_version > FORMAT_VERSION:
            self._fail_closed(version)
            return
        read = partial(self._database.read, snapshot=True, timeout_seconds=FULL_READ_TIMEOUT_SECONDS)
        snapshot, result_snapshots = await read(
            partial(_read_changes, loaded_version=base.version if base else None)
        )
        omitted_keys = {row.key for row in snapshot.experiments if row.definition is None}
        if self._snapshot is not base or not omitted_keys <= self.experiments_by_key.keys():
            # The changes do not apply to what is loaded: the copy in Redis was adopted during the read, or
            # rows were restored under old revisions.
            snapshot, result_snapshots = await read(partial(_read_changes, loaded_version=None))
        self.load_snapshot(snapshot)
        self.apply_result_snapshots(result_snapshots, snapshot.version.cache_epoch)

    def _fail_closed(self, version: CatalogVersion) -> None:
        """Handle a database that a later release has migrated, whose other tables may not be readable.

        The loaded experiments serve their controls. The loaded keys stay valid so that those requests can be
        authenticated. Other requests fail, since writes are blocked and every experiment is unreadable.
        """
        snapshot = self.export_snapshot() if self._snapshot else CatalogSnapshot(version, {}, [], frozenset())
        self.load_snapshot(snapshot._replace(version=version))

    def _block_writes_if_outdated(self, version: CatalogVersion) -> None:
        self._database.write_block_reason = None
        if version.format_version > FORMAT_VERSION:
            self._database.write_block_reason = (
                f"the database has storage format {version.format_version}, and this worker supports"
                f" {FORMAT_VERSION}; replace it with the later release"
            )

    def _load_experiments(self, snapshot: CatalogSnapshot) -> None:
        cache_epoch, outdated_reason = snapshot.version.cache_epoch, self._database.write_block_reason
        self.experiments_by_key = {
            row.key: self.experiments_by_key[row.key]
            if row.definition is None or self._is_loaded_as(row, snapshot.version)
            else load_experiment(row, cache_epoch, outdated_reason)
            for row in snapshot.experiments
        }
        self.experiments, self.unreadable_experiments, self._experiments_by_goal = {}, {}, {}
        self.earlier_runs, self.unreadable_runs = {}, []
        for experiment in sorted(self.experiments_by_key.values(), key=attrgetter("id", "key")):
            if experiment.is_earlier_run:
                self.earlier_runs.setdefault(experiment.id, []).append(experiment)
            elif experiment.unreadable_reason:
                self.unreadable_experiments[experiment.id] = experiment
            else:
                self.experiments[experiment.id] = experiment
            if reason := experiment.unreadable_reason:
                self.unreadable_runs.append(experiment)
                record_fault(
                    "definition", "an experiment is unavailable", experiment=experiment.id, cause=reason
                )
                continue
            reward_settings = experiment.definition.reward
            for goal in reward_settings.goal_ids:
                self._experiments_by_goal.setdefault(goal, []).append(experiment)

    def _is_loaded_as(self, row: ExperimentRow, version: CatalogVersion) -> bool:
        """Return whether the row is loaded unchanged, in which case its weights are kept too."""
        loaded = self.experiments_by_key.get(row.key)
        return bool(
            loaded and loaded.row == row and self.version._replace(revision=version.revision) == version
        )

    def _load_keys(self, definitions: Mapping[str, str]) -> None:
        """Parse only the new and changed definitions, since normalizing a key's origins is slow."""
        loaded_definitions = self._snapshot.key_definitions if self._snapshot else {}
        keys, self.unreadable_keys = {}, {}
        for digest, definition in definitions.items():
            if digest in self.keys and loaded_definitions.get(digest) == definition:
                keys[digest] = self.keys[digest]
                continue
            try:
                keys[digest] = deserialize_definition(Key, definition)
            except UnreadableDefinitionError as error:
                self.unreadable_keys[digest] = str(error)
                record_fault("definition", "a key is unavailable", cause=str(error))
        self.keys = keys | self._environment_keys


def build_lookup_error(experiment_id: str) -> UnavailableError:
    """Return the error that replaces "not found" when the catalog could not be refreshed."""
    return UnavailableError(f"cannot look up experiment {experiment_id!r}: the database is unreachable")


def _read_changes(
    connection: Connection, loaded_version: CatalogVersion | None
) -> tuple[CatalogSnapshot, dict[int, Snapshot]]:
    """Read the catalog, and the weights of the experiments that changed since `loaded_version`."""
    snapshot = revisions.read_catalog(connection, loaded_version)
    changed_keys = [row.key for row in snapshot.experiments if row.definition is not None]
    return snapshot, results.get_snapshots(connection, changed_keys)
