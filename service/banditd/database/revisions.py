"""The catalog's version, and the consistent read of keys and experiments from which a worker serves."""

from typing import NamedTuple

from sqlalchemy import Connection, case, select, update

from banditd.database.identity import CatalogVersion, get_catalog_version
from banditd.database.tables import experiments, installation, keys, properties, sign_outs

LINKING_PROPERTY = "linking_enabled_at"
UNIT_HASH_KEY_PROPERTY = "unit_hash_key"


class ExperimentRow(NamedTuple):
    key: int
    id: str
    salt: str
    erasure_count: int
    definition: str | None
    """None if it has not changed since the version that the reader already has."""


class CatalogSnapshot(NamedTuple):
    version: CatalogVersion
    key_definitions: dict[str, str]
    """By the digest of the secret."""
    experiments: list[ExperimentRow]
    signed_out_sessions: frozenset[str]
    link_key: str | None = None
    """The key of unit digests. It is None until the first link, so that nothing is looked up before."""


def read_catalog(connection: Connection, previous: CatalogVersion | None) -> CatalogSnapshot:
    """Return all keys and experiments, with only the definitions that changed since `previous`.

    The connection must be in a snapshot transaction.
    """
    version = get_catalog_version(connection)
    # After a restore or a discarded cache, the reader's definitions cannot be trusted, so all are returned.
    is_incremental = (
        previous is not None
        and previous.revision <= version.revision
        and previous._replace(revision=version.revision) == version
    )
    has_changed = experiments.c.revision > (previous.revision if previous and is_incremental else 0)
    query = select(
        *experiments.c["experiment", "id", "salt", "erasures"], case((has_changed, experiments.c.definition))
    ).where(experiments.c.id.is_not(None))
    values = dict(connection.execute(select(properties.c.name, properties.c.value)).all())
    return CatalogSnapshot(
        version,
        {row.digest: row.definition for row in connection.execute(select(keys))},
        [ExperimentRow._make(row) for row in connection.execute(query)],
        frozenset(connection.scalars(select(sign_outs.c.session_id))),
        values[UNIT_HASH_KEY_PROPERTY] if LINKING_PROPERTY in values else None,
    )


def increment_revision(connection: Connection) -> int:
    """Begin a change to the catalog, and return its revision. The row lock serialises all such changes."""
    statement = update(installation).values(revision=installation.c.revision + 1)
    return int(connection.execute(statement.returning(installation.c.revision)).scalar_one())


def lock_catalog(connection: Connection) -> None:
    """Block changes to the catalog until the commit, without making one."""
    connection.execute(select(installation.c.id).with_for_update())
