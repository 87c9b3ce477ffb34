"""A failover to a real replica, a restore, and a worker that is cut off from Postgres."""

from contextlib import ExitStack, closing
from types import SimpleNamespace

import httpx
import pytest

from tests.compatibility.checkout import STRIPE_SECRET, post_stripe_purchase
from tests.support.audit import assert_check_passes, assert_counted_exactly_once, wait_for_empty_journal
from tests.support.process import wait_until
from tests.support.proxy import Proxy
from tests.support.replication import PostgresReplica, execute_sql
from tests.support.service import LongTimeoutService
from tests.support.stores import Postgres, Redis
from tests.support.traffic import Traffic, enroll_unit

USD_AMOUNTS = {"type": "amount", "currency": "USD"}


@pytest.fixture(scope="module")
def deployment():
    """Two instances, each with its own route to Postgres, where their role is not a superuser."""
    with ExitStack() as stack:
        primary, redis = stack.enter_context(Postgres("fsync=off")), stack.enter_context(Redis())
        execute_sql(primary.get_url("postgres"), "CREATE ROLE app LOGIN")
        execute_sql(primary.get_url("postgres"), "CREATE DATABASE shop OWNER app")
        proxies = [stack.enter_context(Proxy(primary.port)) for _ in range(2)]
        services = [
            LongTimeoutService(
                database_url=f"postgresql://app@127.0.0.1:{proxy.port}/shop",
                redis_url=redis.url,
                stripe_secret=STRIPE_SECRET,
            ).launch()
            for proxy in proxies
        ]
        connected, isolated = (stack.enter_context(service).wait_until_ready() for service in services)
        yield SimpleNamespace(
            stack=stack, primary=primary, redis=redis, proxies=proxies, connected=connected, isolated=isolated
        )
        for service in services:
            assert "Traceback" not in service.log, service.log
        assert_check_passes(connected)


def promote_replica(deployment, replica):
    replica.promote()
    deployment.primary = replica
    for proxy in deployment.proxies:
        proxy.target_port = replica.port
    wait_for_database(deployment)


def wait_for_database(deployment):
    for service in (deployment.connected, deployment.isolated):
        wait_until(lambda service=service: service.api.get("/changes").is_success)


def test_promotion_loses_nothing_and_replays_queued_rewards(deployment):
    replica = deployment.stack.enter_context(PostgresReplica(deployment.primary))
    with Traffic(deployment.connected, deployment.isolated) as traffic:
        replica.shut_down_primary()
        traffic.wait_for_outcomes("queued")
        promote_replica(deployment, replica)
        traffic.wait_for_recovery()
    assert_counted_exactly_once(traffic, deployment.redis.client)


def test_promotion_of_lagging_replica_leaves_no_trace_of_lost_commits(deployment):
    api, other_api = deployment.connected.api, deployment.isolated.api
    experiment = api.create_experiment(reward=USD_AMOUNTS)
    enroll_unit(api, experiment, "replicated")
    replica = deployment.stack.enter_context(PostgresReplica(deployment.primary))
    replica.stop_replication()
    lost_experiment = api.create_experiment()
    api.request_json("POST", f"/experiments/{experiment}/variants", {"id": "green"})
    lost_decision = enroll_unit(api, experiment, "lost")
    wait_until(lambda: deployment.redis.client.keys(f"*{lost_decision['decision_id']}"))

    deployment.primary.kill()
    assert api.reward(experiment, unit_id="replicated", value=30) == "queued"
    promote_replica(deployment, replica)
    # These changes take the revisions of the lost ones.
    new_experiments = [api.create_experiment() for _ in range(2)]

    assert other_api.get(f"/experiments/{lost_experiment}").status_code == 404
    assert all(enroll_unit(other_api, name, "new") for name in new_experiments)
    assert enroll_unit(other_api, experiment, "lost")["reason"] == "assigned"
    assert other_api.reward(experiment, unit_id="lost", value=5) == "counted"
    assert {other_api.choose(experiment, unit)["variant"] for unit in range(30)} <= {"blue", "orange"}
    wait_for_empty_journal(deployment.connected)
    assert (api.get_total(experiment, "count"), api.get_total(experiment, "reward_sum")) == (32, 35)


def test_isolated_worker_follows_pause_revocation_and_sign_out(deployment):
    api, isolated = deployment.connected.api, deployment.isolated
    experiment = api.create_experiment()
    enroll_unit(isolated.api, experiment, "visitor")
    key = api.request_json("POST", "/keys", {"role": "server"})
    client = isolated.create_client(key["key"])
    assert client.choose(experiment, "visitor")["reason"] == "sticky"
    session = sign_in(deployment.connected)
    assert session.get(isolated.url + "/console/keys").status_code == 200

    with closing(session), deployment.proxies[1].disconnect():
        api.request_json("POST", f"/experiments/{experiment}/pause")
        wait_until(lambda: client.choose(experiment, "visitor")["reason"] == "paused")
        api.request_json("DELETE", f"/keys/{key['id']}")
        wait_until(lambda: not client.post(f"/experiments/{experiment}/choose", json={}).is_success)
        assert not client.post(f"/experiments/{experiment}/reward", json={"unit_id": "visitor"}).is_success
        cookie = dict(session.cookies)
        sign_out(session, deployment.connected)
        session.cookies = cookie
        wait_until(lambda: session.get(isolated.url + "/console/keys").is_redirect)
    wait_for_database(deployment)
    assert api.get_total(experiment, "conversions") == 0


def sign_in(service):
    """Return a console client whose cookie is valid for every instance, as behind one load balancer."""
    session = httpx.Client(headers={"host": "banditd.test"}, trust_env=False)
    assert session.post(
        service.url + "/console/sign-in", data={"key": service.settings["admin_key"]}
    ).is_redirect
    return session


def sign_out(session, service):
    token = session.get(service.url + "/console/keys").text.split('name="token" value="')[1].partition('"')[0]
    assert session.post(service.url + "/console/sign-out", data={"token": token}).is_redirect


def test_purchase_at_isolated_worker_counts_in_experiment_created_meanwhile(deployment):
    api, isolated = deployment.connected.api, deployment.isolated
    with deployment.proxies[1].disconnect():
        experiment = api.create_experiment(reward=USD_AMOUNTS)
        enroll_unit(api, experiment, "buyer")
        order = {"unit_id": "buyer", "value": 1}
        batch = {"events": [order | {"experiment": experiment, "event_id": "order-2"}]}
        assert isolated.api.post("/rewards", json=order | {"event_id": "order-1"}).status_code == 202
        assert isolated.api.post("/rewards/batch", json=batch).status_code == 202
        assert post_stripe_purchase(isolated, "buyer", "order-3").status_code == 202
        wait_until(lambda: api.get_total(experiment, "reward_sum") == 102)
    wait_for_database(deployment)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/rewards/batch", {"events": [{"experiment": "unknown", "unit_id": "buyer"}]}),
        ("/rewards/batch", {"events": [{"goal": "unknown", "unit_id": "buyer"}]}),
        ("/rewards", {"goal": "unknown", "unit_id": "buyer"}),
        ("/choose", {"experiments": ["unknown"], "partial": True}),
    ],
)
def test_unknown_experiment_or_goal_gets_503_only_in_an_outage(deployment, path, body):
    with deployment.proxies[1].disconnect():
        assert deployment.isolated.api.post(path, json=body).status_code == 503
    wait_until(lambda: deployment.isolated.api.post(path, json=body).status_code == 200)


def test_unknown_experiment_is_not_reported_missing_in_an_outage(deployment):
    api = deployment.isolated.api
    names = [api.create_experiment(), "unknown"]
    with deployment.proxies[1].disconnect():
        chosen = api.request_json("POST", "/choose", {"experiments": names, "partial": True})
        context = {"targetingKey": "visitor", "experiments": names}
        flags = api.post("/ofrep/v1/evaluate/flags", json={"context": context})
    assert len(chosen["decisions"]) == 1
    assert "unreachable" in chosen["errors"][0]["detail"]
    assert (flags.status_code, flags.json()["errorCode"]) == (503, "GENERAL")
    wait_for_database(deployment)
