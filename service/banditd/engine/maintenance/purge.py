"""Delete the events of deleted experiments, and the unit ids that an experiment no longer stores."""

from functools import partial

from sqlalchemy import Connection

from banditd.database import deletion, experiments, unit_ids
from banditd.database.backends.base import Database
from banditd.engine.catalog.catalog import Catalog
from banditd.engine.maintenance.throttle import write_throttled
from banditd.runtime.clock import get_time


async def purge_deleted_experiments(database: Database) -> None:
    """Use one short transaction per chunk of rows, with pauses, since each blocks all reward commits."""
    for experiment_key, deleted_at in await database.read(deletion.list_deleted_experiments):
        purge_chunk = partial(
            deletion.purge_chunk, experiment_key=experiment_key, deleted_at=deleted_at, now=get_time()
        )
        while await write_throttled(database, purge_chunk):
            pass


async def purge_unit_ids(database: Database, catalog: Catalog) -> None:
    """Clear the unit ids in every run of the experiments whose current run has `store_unit_ids` off."""
    for run_key in await database.read(unit_ids.list_experiments_with_unit_ids):
        run = catalog.experiments_by_key.get(run_key)
        current_run = catalog.experiments.get(run.id) if run else None
        if current_run and not current_run.definition.store_unit_ids:
            while await write_throttled(database, partial(_clear_unit_ids, current_run.id, run_key)):
                pass


def _clear_unit_ids(experiment_id: str, run_key: int, connection: Connection) -> bool:
    # The catalog may not have seen yet that the setting was turned on.
    experiment = experiments.find_experiment_by_id(connection, experiment_id)
    return bool(experiment and not experiment.store_unit_ids and unit_ids.clear_unit_ids(connection, run_key))
