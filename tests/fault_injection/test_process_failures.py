"""Kill, freeze and restart workers, supervisors and whole instances under traffic."""

import json
import signal
import socket

import psycopg
import pytest

from tests.support.audit import assert_check_passes, assert_counted_exactly_once
from tests.support.process import is_alive, wait_until
from tests.support.service import Service
from tests.support.traffic import Traffic, enroll_unit


@pytest.fixture(scope="module")
def instances(postgres, redis):
    stores = {"database_url": postgres.create_database(), "redis_url": redis.url}
    with Service(**stores).launch() as single_worker, Service(workers=2, **stores).launch() as multi_worker:
        yield single_worker, multi_worker
        assert "Traceback" not in single_worker.log + multi_worker.log
        # A worker that stops after a commit leaves Redis behind, until a running one reconciles it.
        assert_check_passes(ensure_running(single_worker))


@pytest.fixture
def single_worker(instances):
    """A single-process instance."""
    return ensure_running(instances[0])


@pytest.fixture
def multi_worker(instances):
    """An instance of two workers and their supervisor, on the same stores."""
    return ensure_running(instances[1])


def ensure_running(service):
    return service.wait_until_ready() if service.list_processes() else service.start()


def is_listening(service):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", service.port)) == 0


def test_killed_and_frozen_workers_are_replaced(multi_worker, redis):
    with Traffic(multi_worker, client_count=8, timeout_seconds=1) as traffic:
        killed_worker, frozen_worker = multi_worker.list_workers()
        killed_worker.kill()
        traffic.wait_for_outcomes("assigned", "counted")
        wait_until(lambda: len(set(multi_worker.list_workers()) - {killed_worker}) == 2)
        frozen_worker.suspend()
        # A frozen worker accepts no connections, so the other worker receives all new ones.
        for _ in range(5):
            assert multi_worker.create_client(None).get("/readyz").is_success
        wait_until(lambda: not is_alive(frozen_worker), timeout_seconds=30)
        wait_until(lambda: f'"worker": {frozen_worker.pid}' in multi_worker.log)
        traffic.wait_for_recovery()
    assert_counted_exactly_once(traffic, redis.client)


@pytest.mark.parametrize(
    "lock_sql",
    ["SELECT FROM variant_stats FOR UPDATE", "LOCK TABLE variant_stats IN SHARE MODE"],
    ids=["between statements", "within a statement"],
)
def test_worker_frozen_in_transaction_does_not_block_other_instances(
    single_worker, multi_worker, redis, lock_sql
):
    frozen_instance, healthy_instance = single_worker, multi_worker
    blocked_queries_sql = (
        "SELECT pid FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()"
    )
    with Traffic(healthy_instance, delay_seconds=0.02) as traffic:
        experiment = frozen_instance.api.create_experiment()
        experiment_key = frozen_instance.get_experiment_key(experiment)
        aggregated_count_sql = f"SELECT sum(count) FROM variant_stats WHERE experiment = {experiment_key}"
        with psycopg.connect(frozen_instance.settings["database_url"]) as connection:
            # Freeze the other instance, so that the lock blocks the aggregation of `frozen_instance`.
            with healthy_instance.freeze():
                wait_until(lambda: not frozen_instance.execute_sql("SELECT 1 FROM additions"))
                connection.execute(lock_sql)
                enroll_unit(frozen_instance.api, experiment, "first")
                wait_until(lambda: frozen_instance.execute_sql(blocked_queries_sql))
                frozen_instance.process.send_signal(signal.SIGSTOP)
            try:
                connection.rollback()
                enroll_unit(healthy_instance.api, experiment, "second")
                assert healthy_instance.api.reward(experiment, unit_id="first") in ("counted", "queued")
                wait_until(lambda: frozen_instance.execute_sql(aggregated_count_sql) == [(2,)])
                healthy_instance.api.request_json("POST", f"/experiments/{experiment}/pause")
            finally:
                frozen_instance.process.send_signal(signal.SIGCONT)
        wait_until(lambda: frozen_instance.api.choose(experiment, record=False)["reason"] == "paused")
        wait_until(lambda: frozen_instance.api.get_total(experiment, "conversions") == 1)
        assert frozen_instance.api.get_total(experiment, "count") == 2
    assert_counted_exactly_once(traffic, redis.client)


def test_rolling_restart_completes_accepted_requests(single_worker, multi_worker, redis):
    with Traffic(single_worker, multi_worker, client_count=6, delay_seconds=0.04) as traffic:
        for instance in (single_worker, multi_worker):
            instance.stop()
            assert instance.process.returncode == 0
            traffic.wait_for_outcomes("assigned", "counted")
            instance.start()
    counts = traffic.count_outcomes()
    assert counts.keys().isdisjoint(("503", "queued")), counts
    # The kernel resets connections that are still in the accept queue when the port closes.
    assert counts["disconnected"] <= 6, counts
    assert_counted_exactly_once(traffic, redis.client)


def test_workers_exit_when_supervisor_is_killed(single_worker, multi_worker, redis):
    with Traffic(single_worker, multi_worker) as traffic:
        workers = multi_worker.list_workers()
        multi_worker.process.kill()
        multi_worker.process.wait()
        try:
            wait_until(lambda: not any(map(is_alive, workers)), timeout_seconds=30)
        finally:
            for worker in filter(is_alive, workers):
                worker.kill()
        assert not is_listening(multi_worker)
        traffic.wait_for_recovery()
    assert_counted_exactly_once(traffic, redis.client)


def test_shutdown_stops_listening_and_completes_in_flight_requests(single_worker):
    experiment = single_worker.api.create_experiment()
    decision_id = enroll_unit(single_worker.api, experiment, "unit")["decision_id"]
    body = json.dumps({"decision_id": decision_id}).encode()

    def stream_body_during_shutdown():
        yield body[:1]
        single_worker.create_client(None).get(
            "/healthz"
        )  # Once this returns, the worker has read the first byte.
        single_worker.process.terminate()
        wait_until(lambda: not is_listening(single_worker))
        yield body[1:]

    response = single_worker.api.post(
        f"/experiments/{experiment}/reward", content=stream_body_during_shutdown()
    )
    assert response.json() == {"status": "counted"}
    assert single_worker.process.wait(30) == 0
    assert single_worker.execute_sql(f"SELECT value FROM rewards WHERE decision_id = '{decision_id}'") == [
        (1,)
    ]
