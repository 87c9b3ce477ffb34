import pytest

from tests.support.relay import run_relay


@pytest.fixture
def api(embedded):
    return embedded.api


@pytest.fixture
def relay(embedded):
    with run_relay(embedded.port) as relay:
        yield relay
