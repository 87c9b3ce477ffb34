"""Direct access to the stores that the `BANDITD_*` variables configure, for commands run on the server."""

from collections.abc import Awaitable, Callable
lazy import asyncio

from banditd.errors import ConfigurationError
lazy from banditd import logging_config
lazy from banditd.config import Config, read_config
lazy from banditd.database.migrate import is_migrated
lazy from banditd.engine.engine import Engine

_CACHE_TIMEOUT_SECONDS = 10
"""Longer than in the server: no request is waiting, and a brief Redis stall must not fail the command."""
_SCHEMA_CHECK_TIMEOUT_SECONDS = 30
_CONFIGURATION_HINT = "set BANDITD_DATABASE_URL or BANDITD_DATA_DIR to the value that the service uses"


def read_existing_config() -> Config:
    """Return the configuration. Raise `ConfigurationError` if its SQLite file does not exist."""
    config = read_config()
    if not (config.database_url or config.sqlite_file.exists()):
        raise ConfigurationError(f"there is no database in {config.data_dir}; {_CONFIGURATION_HINT}")
    return config


def run_with_engine[T](operation: Callable[[Engine], Awaitable[T]]) -> T:
    """Open the stores, run `operation` and return its result.

    The database is never migrated here, because an empty database would then pass `banditd check`.
    """

    async def run_operation(config: Config) -> T:
        engine = Engine(config, cache_timeout_seconds=_CACHE_TIMEOUT_SECONDS)
        try:
            await engine.database.probe()
            if not await engine.database.read(is_migrated, timeout_seconds=_SCHEMA_CHECK_TIMEOUT_SECONDS):
                raise ConfigurationError(
                    f"{engine.database.description} does not have the tables of this version of banditd;"
                    f" {_CONFIGURATION_HINT}, or run `banditd migrate` if you are upgrading"
                )
            await engine.catalog.refresh()
            return await operation(engine)
        finally:
            await engine.close()

    logging_config.configure_logging()
    return asyncio.run(run_operation(read_existing_config()))
