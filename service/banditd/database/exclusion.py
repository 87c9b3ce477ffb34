"""Find and release the decisions that hold exclusion keys. See `domain.exclusion`."""

from collections.abc import Collection, Sequence

from sqlalchemy import Connection, update

from banditd.database.backends.base import Database, KeyQuery
from banditd.database.tables import decisions

_FIND_HOLDERS = KeyQuery(
    (("exclusion_key", int),),
    """
    SELECT requested.exclusion_key, decisions.experiment, decisions.id
    FROM {requested} LEFT JOIN decisions ON decisions.exclusion_key = requested.exclusion_key
    """,
)


async def find_key_holders(database: Database, exclusion_keys: Sequence[int]) -> dict[int, tuple[int, str]]:
    """Return the experiment key and the decision id for each of the exclusion keys that a decision has."""
    rows = await database.fetch_by_keys(_FIND_HOLDERS, [(key,) for key in exclusion_keys])
    return {key: (experiment_key, decision_id) for key, experiment_key, decision_id in rows if decision_id}


def release_keys(connection: Connection, experiment_key: int, decision_ids: Collection[str]) -> None:
    statement = update(decisions).where(
        decisions.c.experiment == experiment_key, decisions.c.id.in_(decision_ids)
    )
    connection.execute(statement.values(exclusion_key=None))
