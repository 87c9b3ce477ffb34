import csv
import io
import secrets
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

from tests.integrations.outage import set_database_available
from tests.support.cli_runner import invoke_cli
from tests.support.process import wait_until
from tests.support.replication import PostgresReplica
from tests.support.service import LongTimeoutService
from tests.support.stores import Postgres


class Loader:
    """Fetches one export again and again, each time from the cursor of the previous one."""

    def __init__(self, api, experiment, table="decisions"):
        self.api, self.path, self.cursor = api, f"/experiments/{experiment}/export/{table}.csv", ""

    def load_rows(self, **parameters):
        response = self.api.get(self.path, params={"cursor": self.cursor, **parameters}).raise_for_status()
        self.cursor = response.headers["x-next-cursor"]
        return list(csv.DictReader(io.StringIO(response.text)))

    def load_column(self, name, **parameters):
        return sorted(row[name] for row in self.load_rows(**parameters))


def import_decision(api, experiment, unit_id, age):
    decided_at = (datetime.now(UTC) - age).isoformat()
    decision = {"experiment": experiment, "unit_id": unit_id, "variant": "blue", "probability": 0.5}
    response = api.request_json(
        "POST", "/decisions/batch", {"decisions": [decision | {"decided_at": decided_at}]}
    )
    assert response["results"][0]["status"] == "recorded"


def test_cursor_returns_only_added_and_changed_rows(api):
    experiment = api.create_experiment(reward={"type": "amount"}, store_unit_ids=True)
    decisions, rewards = Loader(api, experiment), Loader(api, experiment, "rewards")
    for unit in "abc":
        api.choose(experiment, unit)
    api.reward(experiment, unit_id="a", value=5, event_id=experiment)
    assert (decisions.load_column("unit_id"), rewards.load_column("value")) == (["a", "b", "c"], ["5"])
    assert (decisions.load_rows(), rewards.load_rows()) == ([], [])

    import_decision(api, experiment, "imported", timedelta(days=3))
    api.request_json("POST", "/refunds", {"event_id": experiment, "refunded_total": 2})

    assert {row["unit_id"]: row["reward"] for row in decisions.load_rows()} == {"a": "3", "imported": "0"}
    assert rewards.load_column("value") == ["-2"]


def test_cursor_returns_decision_again_when_its_window_has_closed(embedded):
    experiment = embedded.api.create_experiment(reward={"window": 1})
    loader, closed_values = Loader(embedded.api, experiment), []
    embedded.api.choose(experiment, 1)
    wait_until(lambda: closed_values.extend(loader.load_column("closed")) or "true" in closed_values)
    assert loader.load_rows() == []


def test_cursor_returns_reward_again_when_it_has_been_converted(service, api):
    experiment, currency = api.create_experiment(reward={"type": "amount", "currency": "EUR"}), "XQD"
    loader = Loader(api, experiment, "rewards")
    api.choose(experiment, 1)
    assert api.reward(experiment, unit_id=1, value=8, currency=currency) == "unconverted"
    assert loader.load_column("value") == ["0"]
    api.request_json("PUT", "/exchange-rates", {"base": "EUR", "rates": {currency: 2}})
    wait_until(lambda: "4" in loader.load_column("value"))


def test_cursor_returns_row_whose_transaction_overlapped_the_export(production):
    api = production.api
    experiment = api.create_experiment(store_unit_ids=True)
    loader = Loader(api, experiment)
    with psycopg.connect(production.settings["database_url"]) as connection:
        connection.execute(
            "INSERT INTO decisions (experiment, id, variant, segment, probability, decided_at, unit_id)"
            " VALUES (%s, 'late', 0, 0, 0.5, 1e9, 'late')",
            [production.get_experiment_key(experiment)],
        )
        api.choose(experiment, "early")
        assert loader.load_column("unit_id") == ["early"]
    assert loader.load_column("unit_id") == ["late"]
    api.delete(f"/experiments/{experiment}")


def test_cursor_misses_no_row_during_concurrent_writes(api):
    experiment = api.create_experiment(store_unit_ids=True)
    loader, rewards_by_unit = Loader(api, experiment), {}

    def convert_unit(unit):
        api.choose(experiment, unit)
        api.reward(experiment, unit_id=unit)

    with ThreadPoolExecutor(8) as executor:
        futures = [executor.submit(convert_unit, unit) for unit in range(150)]
        is_done = False
        while not is_done:
            is_done = all(future.done() for future in futures)
            rewards_by_unit |= {row["unit_id"]: row["reward"] for row in loader.load_rows()}
    assert rewards_by_unit == {str(unit): "1" for unit in range(150)}


def test_cursor_is_refused_when_it_is_from_another_run(embedded):
    api = embedded.api
    experiment = api.create_experiment(store_unit_ids=True)
    loader = Loader(api, experiment)
    loader.load_rows()
    api.choose(experiment, "first")
    api.request_json("POST", f"/experiments/{experiment}/restart")
    api.choose(experiment, "second")
    response = api.get(loader.path, params={"cursor": loader.cursor})
    assert (response.status_code, "pass run=1" in response.json()["detail"]) == (422, True)
    assert loader.load_column("unit_id", run=1) == ["first"]
    assert loader.load_column("unit_id", cursor="") == ["second"]


def test_cursor_and_since_select_rankings(api):
    experiment = api.create_experiment(reward={"type": "preference"})
    loader = Loader(api, experiment, "rankings")
    for event_id in "ba":
        body = {"ranking": ["blue", "orange"], "event_id": event_id}
        api.request_json("POST", f"/experiments/{experiment}/preferences", body)
        assert loader.load_column("event_id") == [event_id] * 2
    assert loader.load_rows(cursor="", since="2999-01-01") == []


def test_since_includes_its_own_time_and_nothing_earlier(api):
    experiment = api.create_experiment(store_unit_ids=True)
    import_decision(api, experiment, "old", timedelta(days=1))
    api.reward(experiment, unit_id="old")
    for table, column in (("decisions", "decided_at"), ("rewards", "received_at")):
        loader = Loader(api, experiment, table)
        [time] = map(datetime.fromisoformat, loader.load_column(column))
        for since, expected in ((time, ["old"]), (time + timedelta(milliseconds=1), [])):
            assert loader.load_column("unit_id", cursor="", since=since.isoformat()) == expected
        assert "old" in api.get(f"{loader.path}?since={time.isoformat()}").text  # The + is not encoded.


@pytest.mark.parametrize(
    ("query", "expected_detail"),
    [
        ("from=2026-01-01", "from: unknown"),
        ("since=yesterday", "since: 'yesterday' is not an ISO 8601 time"),
        ("cursor=%C3%A9", "cursor: must be"),
        ("cursor=WzEsMl0", "cursor: must be"),
    ],
)
def test_invalid_query_is_refused_by_name(embedded, query, expected_detail):
    response = embedded.api.get(
        f"/experiments/{embedded.api.create_experiment()}/export/decisions.csv?{query}"
    )
    assert response.status_code == 422
    assert response.json()["detail"].startswith(expected_detail)


def test_unit_ids_are_stored_only_while_setting_is_on_and_unit_is_not_erased(service, api):
    experiment, prefix = api.create_experiment(), secrets.token_hex(4)

    def list_stored_ids():
        rows = service.execute_sql(f"SELECT unit_id FROM decisions WHERE unit_id LIKE '{prefix}%'")
        return [unit_id.removeprefix(prefix) for (unit_id,) in rows]

    api.choose(experiment, f"{prefix}before")
    assert "unit_id" not in Loader(api, experiment).load_rows()[0]
    assert "unit ids" in invoke_cli(service, "update", experiment, "--store-unit-ids").output
    for unit_id in (f"{prefix}kept", f"{prefix}erased", None):
        api.choose(experiment, unit_id)
    api.request_json("POST", "/units/erase", {"unit_id": f"{prefix}erased"})
    assert list_stored_ids() == ["kept"]
    assert Loader(api, experiment).load_column("unit_id") == ["", "", f"{prefix}kept"]

    manifest = f"id: {experiment}\nvariants: [blue, orange]\n"
    assert "unchanged" in invoke_cli(service, "apply", "-", stdin=manifest).output
    invoke_cli(service, "apply", "-", stdin=f"{manifest}store_unit_ids: false\n")
    wait_until(lambda: not list_stored_ids())


def test_export_command_advances_cursor_file_only_after_success(embedded, tmp_path):
    experiment = embedded.api.create_experiment(store_unit_ids=True)
    arguments = "export", experiment, "--cursor-file", tmp_path / "cursor"
    for unit in ("first", "second"):
        embedded.api.choose(experiment, unit)
        invoke_cli(embedded, *arguments, "-o", tmp_path / "absent" / "out.csv", exit_code=1)
        rows = csv.DictReader(invoke_cli(embedded, *arguments).stdout.splitlines())
        assert [row["unit_id"] for row in rows] == [unit]


def test_cursor_returns_replayed_reward(postgres, redis):
    url = postgres.create_database()
    with LongTimeoutService(database_url=url, redis_url=redis.url) as service:
        api = service.api
        experiment = api.create_experiment(store_unit_ids=True)
        loader = Loader(api, experiment, "rewards")
        api.choose(experiment, "queued")
        assert loader.load_rows() == []
        set_database_available(postgres, url, False)
        assert api.reward(experiment, unit_id="queued") == "queued"
        assert api.get(loader.path).status_code == 503
        set_database_available(postgres, url, True)
        wait_until(lambda: "queued" in api.get(loader.path).text)
        assert (loader.load_column("unit_id"), loader.load_rows()) == (["queued"], [])


def test_cursor_survives_a_restart_and_returns_everything_after_a_lossy_failover():
    with (
        Postgres("fsync=off") as primary,
        LongTimeoutService(database_url=primary.create_database()) as service,
    ):
        api = service.api
        experiment = api.create_experiment(store_unit_ids=True)
        loader = Loader(api, experiment)

        def enrol_and_load(unit_id):
            wait_until(
                lambda: api.choose(experiment, unit_id)["decision_id"] and api.get(loader.path).is_success
            )
            return loader.load_column("unit_id")

        assert enrol_and_load("a") == ["a"]
        primary.stop()
        primary.start()
        assert enrol_and_load("b") == ["b"]

        with PostgresReplica(primary) as replica:
            replica.stop_replication()
            assert enrol_and_load("lost") == ["lost"]
            primary.stop()
            replica.promote()
            service.stop()
            url = service.settings["database_url"]
            service.settings["database_url"] = replica.get_url(url.rpartition("/")[2])
            service.start()
            api.choose(experiment, "c")
            for _ in range(50):  # Moves the transaction ids past the cursor's.
                service.execute_sql("SELECT pg_current_xact_id()")
            assert enrol_and_load("d") == ["a", "b", "c", "d"]


def test_unit_id_is_the_one_that_was_sent_when_unit_is_linked(embedded):
    api, (user, visitor) = embedded.api, (secrets.token_hex(4) for _ in range(2))
    api.request_json("POST", "/units/link", {"unit_id": user, "alias": visitor})
    for unit_id in (user, visitor):
        experiment = api.create_experiment(store_unit_ids=True)
        api.choose(experiment, unit_id)
        assert Loader(api, experiment).load_column("unit_id") == [unit_id]
