"""Delete the unit ids of experiments that no longer have `store_unit_ids`."""

from sqlalchemy import Connection, select, update

from banditd.database.tables import decisions

ROWS_PER_CHUNK = 1_000

_HAS_UNIT_ID = decisions.c.unit_id.is_not(None)


def list_experiments_with_unit_ids(connection: Connection) -> list[int]:
    """Return the keys of the experiments that hold a unit id, with one index lookup for each."""
    query = select(decisions.c.experiment).where(_HAS_UNIT_ID).order_by(decisions.c.experiment).limit(1)
    keys: list[int] = []
    key = connection.scalar(query)
    while key is not None:
        keys.append(key)
        key = connection.scalar(query.where(decisions.c.experiment > key))
    return keys


def clear_unit_ids(connection: Connection, experiment_key: int) -> bool:
    """Clear a bounded number of unit ids, and return whether more may remain."""
    conditions = decisions.c.experiment == experiment_key, _HAS_UNIT_ID
    query = select(decisions.c.id).where(*conditions).order_by(decisions.c.id)
    last_id = connection.scalar(query.offset(ROWS_PER_CHUNK - 1).limit(1))
    statement = update(decisions).where(*conditions).values(unit_id=None)
    connection.execute(statement if last_id is None else statement.where(decisions.c.id <= last_id))
    return last_id is not None
