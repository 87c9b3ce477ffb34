"""Links keep their promises while they race other requests on two workers, and while the stores fail."""

import random
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.audit import assert_check_passes, wait_for_empty_journal
from tests.support.process import wait_until
from tests.support.proxy import Proxy
from tests.support.service import LongTimeoutService
from tests.support.stores import Redis

VARIANTS = list("abcdefgh")


@pytest.fixture(scope="module")
def redis():
    with Redis() as server:
        yield server


@pytest.fixture(scope="module")
def database_proxy(postgres):
    with Proxy(postgres.port) as server:
        yield server


@pytest.fixture(scope="module")
def cache_proxy(redis):
    with Proxy(redis.port) as server:
        yield server


@pytest.fixture(scope="module")
def services(postgres, database_proxy, cache_proxy):
    settings = {
        "database_url": postgres.create_proxied_database(database_proxy),
        "redis_url": f"redis://127.0.0.1:{cache_proxy.port}",
    }
    with ExitStack() as stack:
        servers = [stack.enter_context(LongTimeoutService(**settings).launch()) for _ in range(2)]
        yield [server.wait_until_ready() for server in servers]
        assert_check_passes(servers[0])
        assert not any("Traceback" in server.log for server in servers)


def create_experiment(service):
    """Return the id of an experiment, which is also its goal."""
    name = secrets.token_hex(4)
    return service.api.create_experiment(VARIANTS, id=name, reward={"type": "amount", "goal": name})


def link(service, unit_id, alias):
    return service.api.request_json("POST", "/units/link", {"unit_id": unit_id, "alias": alias})["status"]


def send_order(service, experiment, unit_id, event_id):
    body = {"unit_id": unit_id, "goal": experiment, "value": 10, "event_id": event_id}
    return [result["status"] for result in service.api.request_json("POST", "/rewards", body)["results"]]


def list_decision_ids(services, experiment, unit_ids):
    return {service.api.choose(experiment, unit)["decision_id"] for service in services for unit in unit_ids}


def test_person_has_one_decision_and_one_order_when_links_race_and_redis_is_flushed(services, redis):
    experiment, person_count = create_experiment(services[0]), 20
    rng = random.Random(1)

    def list_ids(index):
        return [f"{experiment}-{kind}-{index}" for kind in ("user", "phone", "laptop")]

    def visit(service, unit_id, index):
        service.api.choose(experiment, unit_id)
        return send_order(service, experiment, unit_id, f"{experiment}-{index}")

    standing_ids = []
    with ThreadPoolExecutor(6) as pool:
        for index in range(person_count):
            user, *aliases = unit_ids = list_ids(index)
            calls = [(visit, unit_id, index) for unit_id in unit_ids] + [
                (link, user, alias) for alias in aliases
            ]
            rng.shuffle(calls)
            futures = [pool.submit(call, rng.choice(services), *arguments) for call, *arguments in calls]
            if index % 10 == 9:
                redis.client.flushall()
            assert [future.result() for future in futures].count(["counted"]) == 1
            standing_ids.append(list_decision_ids(services, experiment, unit_ids))
    assert {len(decision_ids) for decision_ids in standing_ids} == {1}
    wait_until(lambda: not services[0].execute_sql("SELECT 1 FROM pending_links WHERE NOT is_final"))
    assert [
        list_decision_ids(services, experiment, list_ids(index)) for index in range(person_count)
    ] == standing_ids
    stats = services[1].api.get_stats(experiment)
    assert sum(variant["reward_sum"] for variant in stats["variants"]) == 10 * person_count
    assert stats["count"] - stats["linking"]["later_decisions"] == person_count


def test_cached_variant_is_replaced_when_redis_was_down_during_the_link(services, redis, cache_proxy):
    experiment = create_experiment(services[0])
    user, visitor = f"{experiment}-user", f"{experiment}-visitor"
    earliest = services[0].api.choose(experiment, visitor)["decision_id"]
    later = services[0].api.choose(experiment, user)["decision_id"]
    [cache_key] = wait_until(lambda: redis.client.keys(f"*{later}"))
    with cache_proxy.disconnect():
        link(services[0], user, visitor)
        assert list_decision_ids(services, experiment, [user]) == {earliest}
    wait_until(lambda: (redis.client.get(cache_key) or b"@").startswith(b"@"))
    assert list_decision_ids(services, experiment, [user, visitor]) == {earliest}


def test_queued_order_counts_once_for_the_person_when_the_journal_is_replayed(
    services, redis, database_proxy
):
    user, phone, laptop = (secrets.token_hex(4) for _ in range(3))
    link(services[0], user, phone)
    link(services[0], user, laptop)
    experiment = create_experiment(services[0])
    decision_id = services[1].api.choose(experiment, phone)["decision_id"]
    wait_until(
        lambda: any(
            decision_id.encode() in (redis.client.get(key) or b"") for key in redis.client.keys("*:{?}?*")
        )
    )
    with database_proxy.disconnect():
        for service, unit_id in zip(services, (user, laptop), strict=True):
            assert send_order(service, experiment, unit_id, experiment) == ["queued"]
        assert services[0].api.post("/units/link", json={"unit_id": user, "alias": "new"}).status_code == 503
        assert list_decision_ids(services, experiment, [phone]) == {decision_id}
    wait_for_empty_journal(services[0])
    assert wait_until(lambda: services[0].api.get_total(experiment, "reward_sum")) == 10


def test_linked_ids_share_a_decision_when_postgres_is_distant(services, database_proxy):
    service, experiment = services[0], create_experiment(services[0])
    user, visitor, stranger = (secrets.token_hex(4) for _ in range(3))
    link(service, user, visitor)
    with database_proxy.add_latency(0.03):
        wait_until(lambda: service.api.get("/readyz").json()["ledger_latency_ms"] >= 25)
        decisions = [service.api.choose(experiment, unit_id) for unit_id in (user, visitor, stranger)]
    assert [decision["reason"] for decision in decisions] == ["assigned", "sticky", "assigned"]
    assert decisions[0]["decision_id"] == decisions[1]["decision_id"]
    assert service.api.get_total(experiment, "count") == 2
