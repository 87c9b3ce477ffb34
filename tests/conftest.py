"""Session-wide servers. A test that injects faults must start its own with `tests.support`."""

import gc
import os

import pytest

from tests.support.service import LongTimeoutService, Service
from tests.support.stores import Postgres, Redis

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
Service.may_fork = True


@pytest.fixture(scope="session")
def postgres():
    # No test simulates a power loss, and autovacuum would visit hundreds of abandoned databases.
    with Postgres("fsync=off", "full_page_writes=off", "autovacuum=off") as server:
        yield server


@pytest.fixture(scope="session")
def redis():
    with Redis() as server:
        yield server


@pytest.fixture(scope="session")
def embedded():
    """A service with the default configuration: SQLite, no Redis and one worker."""
    with LongTimeoutService() as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def production(postgres, redis):
    """A service on Postgres and Redis."""
    with LongTimeoutService(database_url=postgres.create_database(), redis_url=redis.url) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def replica(production):
    """A second instance on the stores of `production`. It starts quickly, and uses CPU while it is idle."""
    with LongTimeoutService(**production.settings) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(params=["embedded", "production"])
def service(request):
    """Run the test once with `embedded` and once with `production`."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def api(service):
    """An `ApiClient` for `service`, authenticated with the admin key."""
    return service.api


def pytest_collection_finish():
    """Exclude the imported modules from garbage collection, which would traverse them again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if reporter and (reporter.stats.get("skipped") or reporter.stats.get("xfailed")):
        reporter.write_line("A skipped test fails the suite.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
