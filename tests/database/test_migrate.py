import asyncio

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from banditd.config import Config
from banditd.database.backends.factory import create_database
from banditd.database.migrate import migrate_database
from banditd.database.tables import metadata
from banditd.errors import ConfigurationError


@pytest.fixture(params=["sqlite", "postgres"])
def config(request, tmp_path):
    url = request.getfixturevalue("postgres").create_database() if request.param == "postgres" else None
    return Config(database_url=url, data_dir=tmp_path)


def run_after_migration(config, operation):
    """Migrate the database, and return the result of `operation(connection)`."""

    async def run():
        database = create_database(config)
        try:
            await migrate_database(database)
            return await database.write(operation, timeout_seconds=30)
        finally:
            await database.close()

    return asyncio.run(run())


def test_migrations_create_the_declared_tables(config):
    def list_differences(connection):
        context = MigrationContext.configure(connection, opts={"version_table": "banditd_version"})
        return compare_metadata(context, metadata)

    # Alembic does not know that this index is declared for Postgres alone, and these columns for SQLite.
    sqlite_differences = [("add_index", "ix_additions_experiment"), *[("remove_column", "write_epoch")] * 3]
    differences = [(change[0], change[-1].name) for change in run_after_migration(config, list_differences)]
    assert sorted(differences) == ([] if config.database_url else sqlite_differences)


def test_migration_fails_when_database_has_a_later_schema(config):
    run_after_migration(
        config,
        lambda connection: connection.exec_driver_sql("UPDATE banditd_version SET version_num = '9999'"),
    )
    with pytest.raises(ConfigurationError, match="newer banditd"):
        run_after_migration(config, lambda _: None)
