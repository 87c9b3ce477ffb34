"""These tests damage, freeze and replace stores, so they start their own services."""

import json
import shlex
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest

from banditd.cache.decisions import build_key
from banditd.domain.storage_format import FORMAT_VERSION
from banditd.engine.maintenance import check
from tests.engine.maintenance.harness import MaintenanceHarness, choose_until_cached
from tests.support.cli_runner import invoke_cli
from tests.support.process import wait_until
from tests.support.service import ADMIN_KEY, LongTimeoutService
from tests.support.snippets import extract_code_blocks
from tests.support.stores import Redis
from tests.support.topologies import create_cluster_client, start_cluster


@pytest.fixture(scope="module")
def dedicated_redis():
    with Redis() as server:
        yield server


@pytest.fixture(scope="module")
def sqlite_service():
    with LongTimeoutService() as server, MaintenanceHarness(server) as harness:
        yield harness


@pytest.fixture(scope="module")
def postgres_service(postgres, dedicated_redis):
    with (
        LongTimeoutService(database_url=postgres.create_database(), redis_url=dedicated_redis.url) as server,
        MaintenanceHarness(server) as harness,
    ):
        yield harness


def get_invalid_blob_literal(service):
    return "'\\x00ff'::bytea" if "database_url" in service.settings else "x'00ff'"


@contextmanager
def run_background_traffic(service, experiment):
    """Enrol units in the background, each with a reward of 2, and yield the growing list of their ids."""
    stop_event, rewarded_units, api = threading.Event(), [], service.create_client(ADMIN_KEY)

    def send_requests():
        while not stop_event.wait(0.003):
            unit = f"unit-{len(rewarded_units)}"
            wait_until(lambda: api.choose(experiment, unit)["decision_id"])  # noqa: B023
            assert api.reward(experiment, unit_id=unit, value=2) == "counted"
            rewarded_units.append(unit)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(send_requests)
        try:
            wait_until(lambda: len(rewarded_units) > 3)
            yield rewarded_units
        finally:
            stop_event.set()
            future.result()


def test_check_passes_for_consistent_results_of_every_reward_type(service, api):
    score, ranked = (
        api.create_experiment(reward={"type": "score"}),
        api.create_experiment(reward={"type": "preference"}),
    )
    binary, empty = api.create_experiment(), api.create_experiment()
    for unit, value in enumerate((-2.5, 0, 4)):
        api.choose(score, unit)
        api.reward(score, unit_id=unit, value=value)
    api.choose(binary, "u")
    api.reward(binary, unit_id="u", value=0)
    api.reward(binary, unit_id="u", value=1)
    api.request_json(
        "POST", f"/experiments/{ranked}/preferences", {"ranking": ["orange", "blue"], "event_id": 1}
    )
    api.get_stats(ranked)

    assert [
        service.find_inconsistent_stores(experiment) for experiment in (score, ranked, binary, empty)
    ] == [set()] * 4
    service.execute_sql(f"DELETE FROM preferences WHERE experiment = {service.get_experiment_key(ranked)}")
    assert service.find_inconsistent_stores(ranked, repair=True) == {"evidence"}
    assert not service.find_inconsistent_stores(ranked)


def test_check_names_and_repairs_each_corrupt_store(service, api):
    experiment = service.create_populated_experiment()
    totals_before, experiment_key = service.get_totals(experiment), service.get_experiment_key(experiment)
    experiment_filter = f"experiment = {experiment_key}"
    invalid_blob = get_invalid_blob_literal(service)
    stores_by_statement = {
        f"UPDATE variant_stats SET count = count + 1 WHERE {experiment_filter}": "variant_stats",
        f"UPDATE variant_stats SET q = q + 0.001 WHERE {experiment_filter}": "variant_stats",
        f"DELETE FROM variant_stats WHERE {experiment_filter} AND position = 1": "variant_stats",
        f"UPDATE results SET evidence = NULL WHERE {experiment_filter}": "evidence",
        f"UPDATE results SET evidence = {invalid_blob} WHERE {experiment_filter}": "evidence",
        f"UPDATE results SET tally = '{{}}' WHERE {experiment_filter}": "tally",
        f"UPDATE results SET tally = 'nonsense' WHERE {experiment_filter}": "tally",
        f"INSERT INTO additions VALUES ({experiment_key}, 'nonsense', {FORMAT_VERSION})": "additions",
    }

    def corrupt_and_repair(statement):
        service.execute_sql(statement)
        return stores_by_statement[statement] in service.find_inconsistent_stores(experiment, repair=True)

    for statement in stores_by_statement:
        # Retried, because an aggregation that runs before the check rewrites `variant_stats`.
        wait_until(partial(corrupt_and_repair, statement))
        assert not service.find_inconsistent_stores(experiment), statement
    assert service.get_totals(experiment) == totals_before


def test_repair_recounts_results_when_events_are_lost(service, api):
    experiment = service.create_populated_experiment()
    revenue = api.get_total(experiment, "reward_sum")
    service.execute_sql(f"DELETE FROM rewards WHERE event_id = '{experiment}-order-2'")

    assert service.find_inconsistent_stores(experiment) == {"variant_stats", "evidence", "tally"}
    assert api.get_total(experiment, "reward_sum") == revenue
    assert service.check_consistency(experiment, repair=True).repaired
    assert api.get_total(experiment, "reward_sum") == pytest.approx(revenue - 12.1)
    assert api.request_json("GET", f"/experiments/{experiment}/changes")["changes"][0]["action"] == "repair"


def test_check_passes_and_repair_loses_nothing_under_traffic(service, api):
    experiment = api.create_experiment(reward={"type": "amount"})
    experiment_key = service.get_experiment_key(experiment)
    with run_background_traffic(service, experiment) as rewarded_units:
        assert [service.find_inconsistent_stores(experiment) for _ in range(3)] == [set()] * 3
        # Insert decisions without deltas, so many that aggregations happen during their recount.
        service.execute_sql(f"""
            WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 25000)
            INSERT INTO decisions
                (experiment, id, variant, segment, probability, decided_at, control_probability)
            SELECT {experiment_key}, 'x' || i, i % 2, 0, 0.5,
                (SELECT min(decided_at) FROM decisions WHERE experiment = {experiment_key}), 0.5 FROM n
        """)
        assert service.check_consistency(experiment, repair=True).repaired
        invalid_blob = get_invalid_blob_literal(service)
        service.execute_sql(
            f"UPDATE results SET evidence = {invalid_blob} WHERE experiment = {experiment_key}"
        )
        assert service.check_consistency(experiment, repair=True).repaired

    assert api.get_total(experiment, "count") == 25_000 + len(rewarded_units)
    assert api.get_total(experiment, "reward_sum") == 2 * len(rewarded_units)
    assert service.api.get_stats(experiment)["outcomes"]["counted"] == len(rewarded_units)
    api.request_json("DELETE", f"/experiments/{experiment}")


def test_check_discards_wrong_values_in_redis(postgres_service, dedicated_redis):
    api, client = postgres_service.api, dedicated_redis.client
    experiment = api.create_experiment()
    _, key = choose_until_cached(api, dedicated_redis, experiment, "u")
    decision = api.choose(experiment, "u")

    def corrupt_decision_and_repair():
        """Retried, because a request whose Redis lookup times out caches the correct value again."""
        client.set(key, f"{int(decision['variant'] == 'blue'):03}0.5")
        assert api.choose(experiment, "u")["variant"] != decision["variant"]
        return postgres_service.find_inconsistent_stores(experiment, repair=True) == {"redis"}

    wait_until(corrupt_decision_and_repair)
    wait_until(lambda: api.choose(experiment, "u")["variant"] == decision["variant"])

    api.get_stats(experiment)
    [[cache_epoch]], experiment_key = (
        postgres_service.execute_sql("SELECT cache_epoch FROM ledger"),
        postgres_service.get_experiment_key(experiment),
    )

    def corrupt_snapshot_and_repair():
        snapshot = json.loads(
            wait_until(lambda: client.hget(f"banditd:{{{cache_epoch}}}:stats", experiment_key))
        )
        snapshot["variants"]["blue"]["count"] += 1
        client.hset(f"banditd:{{{cache_epoch}}}:stats", experiment_key, json.dumps(snapshot))
        return postgres_service.find_inconsistent_stores(experiment, repair=True) == {"redis"}

    wait_until(corrupt_snapshot_and_repair)
    assert not postgres_service.find_inconsistent_stores(experiment)


def test_check_discards_a_decision_that_only_redis_has(postgres_service, dedicated_redis):
    api, client = postgres_service.api, dedicated_redis.client
    experiment, other = api.create_experiment(), api.create_experiment()
    _, key = choose_until_cached(api, dedicated_redis, experiment, "u")
    # As after a failover to a replica that lacked the last commits.
    client.set(key[:-8] + b"0" * 8, "0010.5")
    client.set(key[:-8] + b"1" * 8, "unreadable")

    result = postgres_service.check_consistency(experiment)

    assert [(mismatch.store, mismatch.detail[-3:]) for mismatch in result.mismatches] == [("redis", ": 2")]
    assert not postgres_service.find_inconsistent_stores(other)
    assert postgres_service.check_consistency(experiment, repair=True).repaired
    assert not postgres_service.find_inconsistent_stores(experiment)


def test_check_scans_every_primary_of_a_cluster(sqlite_service):
    experiment = sqlite_service.api.create_experiment()

    async def get_cache_prefix(engine):
        return engine.catalog.experiments[experiment].cache_prefix

    with start_cluster() as group, create_cluster_client(group.nodes[0]) as client:
        prefix = sqlite_service.run_with_engine(get_cache_prefix)
        for slot in "0123456789abcdef":
            client.set(build_key(prefix, slot * 24), "0000.5")
        check_output = invoke_cli(
            sqlite_service, "check", experiment, exit_code=1, BANDITD_REDIS_URL=group.url
        )
    assert "differ from its own: 16\n" in check_output.stdout


def test_check_succeeds_when_redis_pauses_for_one_second(postgres_service, dedicated_redis):
    experiment = postgres_service.api.create_experiment()
    dedicated_redis.client.client_pause(1000)
    invoke_cli(postgres_service, "check", experiment)
    # The pause may have opened the worker's circuit breaker, which would affect the next test.
    wait_until(lambda: postgres_service.api.get("/readyz").json()["cache"] == "up")


def test_check_passes_when_a_unit_is_erased_during_it(postgres_service, dedicated_redis, monkeypatch):
    api, find_decisions, erased = postgres_service.api, check.find_decisions, []
    experiment = api.create_experiment()
    choose_until_cached(api, dedicated_redis, experiment, experiment)

    async def erase_then_find(*arguments):
        erased.extend(api.request_json("DELETE", f"/units/{experiment}")["experiments"])
        return await find_decisions(*arguments)

    monkeypatch.setattr(check, "find_decisions", erase_then_find)
    assert (postgres_service.find_inconsistent_stores(experiment), erased) == (set(), [experiment])


def test_repair_fixes_the_database_but_fails_when_redis_is_unreachable(postgres_service, dedicated_redis):
    experiment = postgres_service.create_populated_experiment()
    postgres_service.api.get_stats(experiment)
    postgres_service.execute_sql(f"DELETE FROM rewards WHERE event_id = '{experiment}-order-2'")
    with dedicated_redis.freeze():
        result = postgres_service.check_consistency(experiment, repair=True)
    assert (result.repaired, result.mismatches[-1].store) == (False, "redis")
    wait_until(lambda: postgres_service.api.get("/readyz").json()["cache"] == "up")
    assert not postgres_service.find_inconsistent_stores(experiment)


def test_unreadable_baseline_is_reported_and_not_overwritten(sqlite_service):
    experiment = sqlite_service.create_populated_experiment()
    sqlite_service.api.request_json("DELETE", f"/units/{experiment}-0")
    totals_before = sqlite_service.get_totals(experiment)
    experiment_key = sqlite_service.get_experiment_key(experiment)
    sqlite_service.execute_sql(f"UPDATE baselines SET evidence = x'00' WHERE experiment = {experiment_key}")

    result = sqlite_service.check_consistency(experiment, repair=True)

    assert (result.repaired, sqlite_service.get_totals(experiment)) == (False, totals_before)
    assert "baseline" in result.mismatches[0].detail
    sqlite_service.api.request_json("DELETE", f"/experiments/{experiment}")


def test_command_exits_with_1_until_the_mismatch_is_repaired(sqlite_service):
    experiment = sqlite_service.create_populated_experiment()
    sqlite_service.api.get_stats(experiment)
    sqlite_service.execute_sql(f"DELETE FROM rewards WHERE event_id = '{experiment}-order-2'")

    check_output = invoke_cli(sqlite_service, "check", experiment, "--json", exit_code=1)
    repair_output = invoke_cli(sqlite_service, "check", experiment, "--repair")

    report = json.loads(check_output.stdout)
    assert (report["ok"], report["experiments"][0]["decisions"]) == (False, 12)
    assert f"{experiment}: repaired (12 decisions)\n  variant_stats: conversions of " in repair_output.stdout


def test_erasure_is_refused_when_the_journal_is_unreachable(postgres_service, dedicated_redis):
    api = postgres_service.api
    experiment = api.create_experiment()
    api.choose(experiment, experiment)
    with dedicated_redis.freeze():
        response = api.delete(f"/units/{experiment}")
    assert (response.status_code, postgres_service.count_rows("decisions", experiment)) == (503, 1)
    assert "journal" in response.json()["detail"]
    wait_until(lambda: api.get("/readyz").json()["cache"] == "up")


def test_postgres_is_restored_when_redis_has_newer_data(
    postgres_service, postgres, dedicated_redis, tmp_path
):
    def run_documented_commands(program):
        """Run the code block of docs/data.md that starts with `program`."""
        [block] = (block for block in extract_code_blocks("docs/data.md") if block.code.startswith(program))
        first_command, *commands = block.code.splitlines()
        subprocess.run(
            f"'{postgres.bin}'/{first_command}",
            shell=True,
            cwd=tmp_path,
            env=postgres_service.environment,
            check=True,
        )
        for command in commands:
            invoke_cli(postgres_service, *shlex.split(command, comments=True)[1:])

    api = postgres_service.api
    experiment = postgres_service.create_populated_experiment()
    totals_before, decision = (
        postgres_service.get_totals(experiment),
        api.choose(experiment, f"{experiment}-1"),
    )
    run_documented_commands("pg_dump")
    choose_until_cached(api, dedicated_redis, experiment, "after the backup")

    postgres_service.stop()
    postgres_service.settings["database_url"] = postgres.create_database()
    run_documented_commands("pg_restore")
    postgres_service.start()

    assert api.choose(experiment, "after the backup", record=False)["decision_id"] is None
    assert (
        postgres_service.get_totals(experiment),
        postgres_service.find_inconsistent_stores(experiment),
    ) == (totals_before, set())
    assert api.choose(experiment, f"{experiment}-1") == decision
    assert api.reward(experiment, unit_id=f"{experiment}-1", value=3) == "counted"
