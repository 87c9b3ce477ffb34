"""The databases and journal entries that a release wrote open completely in the current version."""

import csv
import gzip
import json
import subprocess

import pytest

from tests.compatibility.record_release import EXPERIMENTS, get_fixture_directory
from tests.support.process import wait_until
from tests.support.service import LongTimeoutService
from tests.support.stores import Redis

FIXTURES = get_fixture_directory(1)


def read_fixture(name):
    return gzip.decompress((FIXTURES / f"{name}.gz").read_bytes())


def restore_postgres_dump(postgres):
    url = postgres.create_database()
    command = [postgres.bin / "psql", "--quiet", "--set", "ON_ERROR_STOP=1", url]
    subprocess.run(command, input=read_fixture("postgres.sql"), check=True, stdout=subprocess.DEVNULL)
    return url


def assert_contains(actual, expected):
    """Assert that `actual` equals `expected`, apart from fields that were added to its objects."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def upgraded(request):
    """The current version on a released database, and what the release reported for that database."""
    if request.param == "postgres":
        service = LongTimeoutService(database_url=restore_postgres_dump(request.getfixturevalue("postgres")))
    else:
        service = LongTimeoutService()
        service.settings["data_dir"].mkdir()
        (service.settings["data_dir"] / "banditd.sqlite3").write_bytes(read_fixture("banditd.sqlite3"))
    with service:
        yield service, json.loads(read_fixture(f"{request.param}.json"))
        assert "Traceback" not in service.log


def test_settings_and_change_log_are_unchanged(upgraded):
    service, released = upgraded
    assert_contains(service.api.request_json("GET", "/experiments")["experiments"], released["experiments"])
    assert_contains(service.api.request_json("GET", "/changes")["changes"], released["changes"])


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_counts_are_unchanged(upgraded, experiment):
    service, released = upgraded
    expected = released["stats"][experiment]
    fields = ("id", "retired", "count", "conversions", "reward_sum", "q")
    variants = [{field: variant[field] for field in fields} for variant in expected["variants"]]
    totals = {field: expected[field] for field in ("count", "outcomes", "goals", "state")}
    assert_contains(service.api.get_stats(experiment), totals | {"variants": variants})
    points = service.api.request_json("GET", f"/experiments/{experiment}/history")["points"]
    # Format 1 stored the gain over an even split, which must not be charted as the gain over the control.
    assert (points[0]["gain"], points[0]["gain_interval"]) == (None, None)


def test_stored_goals_are_analysed_from_their_reward_rows(upgraded):
    service, released = upgraded
    experiment = next(name for name, stats in released["stats"].items() if "cart" in stats["goals"])

    def get_rows():
        return service.api.get_stats(experiment)["goals"]["cart"].values()

    wait_until(lambda: any(row["interval"] for row in get_rows()))
    assert all(row["interval"][0] <= row["q"] <= row["interval"][1] for row in get_rows() if row["interval"])


def test_stored_experiments_reserve_no_traffic_and_get_new_verdicts(upgraded):
    service, _ = upgraded
    experiments = service.api.request_json("GET", "/experiments")["experiments"]
    policies = [experiment["policy"] for experiment in experiments]
    assert {policy["control_share"] for policy in policies if policy["type"] == "thompson"} == {0}
    assert "banditd_verdict" in service.api.get("/metrics").raise_for_status().text
    wait_until(lambda: not service.execute_sql("SELECT 1 FROM results WHERE brief LIKE '%being recomputed%'"))
    for experiment in experiments:
        verdict = service.api.get_stats(experiment["id"])["verdict"]
        assert verdict["safe_to_finish"] == (verdict["action"] != "wait")


def test_exports_keep_every_row_and_column(upgraded):
    service, released = upgraded
    for path, text in released["exports"].items():
        # `closed` depends on the time of the export.
        expected = [
            {column: value for column, value in row.items() if value and column != "closed"}
            for row in csv.DictReader(text.splitlines())
        ]
        assert_contains(list(csv.DictReader(service.api.get(path).text.splitlines())), expected)


def test_revenue_is_recounted_from_released_events(upgraded):
    service, released = upgraded
    export = released["exports"]["/experiments/checkout/export/rewards.csv"]
    goal = service.api.request_json("GET", "/experiments/checkout")["reward"]["goal"]
    rows = [row for row in csv.DictReader(export.splitlines()) if row["goal"] == goal]
    refunds = -sum(float(row["value"]) for row in rows if row["type"] == "refund")
    expected = [sum(row["type"] == "amount" for row in rows), refunds]
    variants = service.api.get_stats("checkout")["revenue"][goal]["variants"].values()
    assert refunds > 0
    assert [sum(variant[field] for variant in variants) for field in ("orders", "refunds")] == pytest.approx(
        expected
    )


def test_units_keep_their_decisions_and_keys_stay_valid(upgraded):
    service, released = upgraded
    api = service.create_client(released["keys"]["server"])
    for experiment in ("button", "checkout", "gradient"):
        for unit_id, decision in released["decisions"][experiment].items():
            expected = decision | {"reason": "sticky"}
            if decision["variant"] == "green":
                expected = {"variant": "blue", "reason": "retired"}
            assert_contains(api.choose(experiment, unit_id), expected)
    assert (
        service.create_client(released["keys"]["browser"]).choose("button", record=False)["variant"] == "blue"
    )
    assert service.create_client(released["keys"]["reader"]).get_stats("shipped")["state"] == "finished"


def test_new_events_add_to_released_events_and_check_passes(upgraded):
    service, _ = upgraded
    api = service.api
    total_before = api.get_total("checkout", "reward_sum")
    assert api.reward("checkout", unit_id="visitor-3", value=23, event_id="order-3") == "duplicate"
    assert (
        api.reward("checkout", unit_id="visitor-2", value=50, event_id="order-not-yet-received") == "counted"
    )
    api.request_json("POST", "/refunds", {"event_id": "order-3", "refunded_total": 12})
    assert api.get_total("checkout", "reward_sum") == total_before + (50 - 7) - (12 - 10)
    result = service.run_cli("check", "--json")
    assert result.returncode == 0, result.stdout + result.stderr
    checks = json.loads(result.stdout)["experiments"]
    assert len(checks) == len(EXPERIMENTS)
    assert checks[0] == {"experiment": "button", "decisions": 60, "mismatches": [], "repaired": False}


def test_journal_entries_are_replayed(postgres):
    journal = json.loads((FIXTURES / "journal.json").read_text())
    released = json.loads(read_fixture("postgres.json"))["stats"]
    revenue = sum(variant["reward_sum"] for variant in released["checkout"]["variants"])
    conversions = sum(variant["conversions"] for variant in released["button"]["variants"])
    with Redis() as redis:
        for event in journal["events"]:
            redis.client.xadd(journal["key"], {"event": event})
        with LongTimeoutService(database_url=restore_postgres_dump(postgres), redis_url=redis.url) as service:
            wait_until(lambda: redis.client.xlen(journal["key"]) == 0)
            assert not redis.client.exists(journal["key"] + ":aside")
            assert service.api.get_total("checkout", "reward_sum") == revenue + 80 - 30 - 4
            assert service.api.get_total("button", "conversions") == conversions + 1


def test_experiments_stay_visible_to_browser_keys(upgraded):
    service, released = upgraded
    response = service.create_client(released["keys"]["browser"]).request_json(
        "POST", "/ofrep/v1/evaluate/flags", {"context": {"targetingKey": "visitor-1"}}
    )
    assert {flag["key"] for flag in response["flags"]} == set(EXPERIMENTS)
