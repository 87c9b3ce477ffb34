"""Exclusion groups and holdouts on two workers, while shares change and the stores fail."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import product

import pytest

from tests.support.audit import assert_check_passes
from tests.support.process import wait_until
from tests.support.proxy import Proxy
from tests.support.service import Service
from tests.support.stores import Redis


@pytest.fixture(scope="module")
def redis():
    with Redis() as server:
        yield server


@pytest.fixture(scope="module")
def proxy(postgres):
    with Proxy(postgres.port) as server:
        yield server


@pytest.fixture(scope="module")
def services(postgres, proxy, redis):
    settings = {"database_url": postgres.create_proxied_database(proxy), "redis_url": redis.url}
    with ExitStack() as stack:
        servers = [stack.enter_context(Service(**settings).launch()) for _ in range(2)]
        yield [server.wait_until_ready() for server in servers]
        assert_check_passes(servers[0])
        assert not any("Traceback" in server.log for server in servers)


def test_no_unit_is_in_two_members_when_shares_change_and_redis_is_flushed(services, redis):
    api = services[0].api
    members = [api.create_experiment(exclusion_group="page", traffic=share) for share in (1, 0)]
    enrolled = {member: set() for member in members}

    def choose_member(request):
        unit, member, service = request
        if service.api.choose(member, unit)["decision_id"]:
            enrolled[member].add(unit)

    with ThreadPoolExecutor(8) as pool:
        for step in range(4):
            # Each step repeats half of the previous step's units, and starts while one worker is stale.
            results = pool.map(choose_member, product(range(15 * step, 15 * step + 30), members, services))
            for member, share in ((members[step % 2], 0), (members[1 - step % 2], 1)):
                api.request_json("PATCH", f"/experiments/{member}", {"traffic": share})
            redis.client.flushall()
            list(results)

    assert enrolled[members[0]] | enrolled[members[1]]
    assert enrolled[members[0]].isdisjoint(enrolled[members[1]])
    wait_until(
        lambda: [api.get_stats(member)["count"] for member in members] == list(map(len, enrolled.values()))
    )


def test_unit_is_not_enrolled_while_its_holdout_status_is_unknown(services, proxy):
    api = services[0].api
    holdout = api.create_experiment(policy={"type": "fixed", "weights": [0, 1]})
    experiment = api.create_experiment(policy={"type": "fixed", "weights": [0, 1]}, holdout=holdout)

    with proxy.disconnect():
        decision = api.choose(experiment, "ann")

    assert (decision["variant"], decision["reason"]) == ("blue", "degraded")
    wait_until(lambda: api.choose(experiment, "bob")["variant"] == "orange")
    wait_until(lambda: [api.get_stats(name)["count"] for name in (holdout, experiment)] == [1, 1])
