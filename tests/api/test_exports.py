import asyncio
import csv
import io
import socket
import sys
import time
from contextlib import ExitStack
from datetime import UTC, datetime

import httpx
import pyarrow.parquet as pq
import pytest

from banditd.engine.results.export_parquet import stream_parquet
from banditd.errors import NotFoundError
from tests.support.cli_runner import invoke_cli
from tests.support.process import wait_until
from tests.support.service import ADMIN_KEY

DECISION_COLUMNS = ["decision_id", "decided_at", "variant", "probability", "reward", "converted", "closed"]


def fetch_export(api, experiment, table="decisions"):
    response = api.get(f"/experiments/{experiment}/export/{table}.csv")
    assert (response.status_code, response.headers["content-type"]) == (200, "text/csv; charset=utf-8")
    return list(csv.DictReader(io.StringIO(response.text, newline="")))


def insert_decisions(service, experiment, count):
    """Insert `count` decisions, 700 with three rewards each, so that a page can end within a decision."""
    experiment_key, now = f"(SELECT experiment FROM experiments WHERE id = '{experiment}')", time.time()
    service.execute_sql(f"""
        WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count})
        INSERT INTO decisions (experiment, id, variant, segment, probability, decided_at, control_probability)
        SELECT {experiment_key}, 'd' || i, 0, 0, 0.5, {now}, 0.5 FROM n
    """)
    for entry in (1, 2, 3):
        service.execute_sql(f"""
            INSERT INTO rewards (experiment, decision_id, goal, sequence, event_id, type, value, currency,
                total, converted, occurred_at, received_at)
            SELECT experiment, id, 'conversion', {entry}, NULL, 'amount', 1, NULL, {entry}, true, {now}, {now}
            FROM decisions WHERE experiment = {experiment_key} ORDER BY id LIMIT 700
        """)


@pytest.fixture
def large_experiment(embedded):
    """An experiment whose export has 15 MB, which exceeds the socket buffers."""
    context = {name: ["v"] for name in "abcdef"}
    experiment = embedded.api.create_experiment(["😀" * 100], reward={"type": "amount"}, context=context)
    insert_decisions(embedded, experiment, 30_000)
    yield experiment
    embedded.api.delete(f"/experiments/{experiment}")


def test_decision_row_has_probability_context_and_net_reward(api):
    experiment = api.create_experiment(
        reward={"type": "amount"}, context={"device": ["mobile"], "land": ["de"]}
    )
    buyer, other = api.choose(experiment, 1, context={"device": "mobile"}), api.choose(experiment, 2)
    api.reward(experiment, unit_id=1, value=50.5, event_id=experiment, currency="eur")
    api.reward(experiment, unit_id=2, goal="signup")
    api.request_json("POST", "/refunds", {"event_id": experiment, "refunded_total": 10})

    rows = {row["decision_id"]: row for row in fetch_export(api, experiment)}
    entries = fetch_export(api, experiment, "rewards")

    buyer_row = rows[buyer["decision_id"]]
    assert list(buyer_row) == [*DECISION_COLUMNS, "context.device", "context.land"]
    assert abs((datetime.now(UTC) - datetime.fromisoformat(buyer_row["decided_at"])).total_seconds()) < 60
    assert (buyer_row["variant"], float(buyer_row["probability"])) == (buyer["variant"], buyer["probability"])
    assert list(buyer_row.values())[4:] == ["40.5", "true", "false", "mobile", "other"]
    assert list(rows[other["decision_id"]].values())[4:] == ["0", "false", "false", "other", "other"]
    fields = ("variant", "goal", "type", "event_id", "value", "currency", "total")
    assert {tuple(row[field] for field in fields) for row in entries} == {
        (buyer["variant"], "conversion", "amount", experiment, "50.5", "EUR", "50.5"),
        (buyer["variant"], "conversion", "refund", experiment, "-10", "EUR", "40.5"),
        (other["variant"], "signup", "event", "", "1", "", "1"),
    }


def test_missing_score_is_empty_and_expired_window_is_closed(embedded):
    api = embedded.api
    experiment = api.create_experiment(reward={"type": "score"})
    for unit in (1, 2):
        decision_id = api.choose(experiment, unit)["decision_id"]
    api.reward(experiment, unit_id=1, value=-2.5)
    embedded.execute_sql(f"UPDATE decisions SET decided_at = decided_at - 604800 WHERE id = '{decision_id}'")
    assert {(row["reward"], row["closed"]) for row in fetch_export(api, experiment)} == {
        ("-2.5", "false"),
        ("", "true"),
    }


def test_numbers_and_timestamps_are_exact(embedded):
    api, values = embedded.api, [100.0, 10.05, -0.5, 1e-7, 999_999_999_999.0, 0.1 + 0.2]
    experiment = api.create_experiment(reward={"type": "score"})
    for unit, value in enumerate(values):
        api.choose(experiment, unit)
        api.reward(experiment, unit_id=unit, value=value)
    experiment_key = f"(SELECT experiment FROM experiments WHERE id = '{experiment}')"
    embedded.execute_sql(
        f"UPDATE rewards SET occurred_at = 1798761599.999 WHERE experiment = {experiment_key}"
    )
    rows = fetch_export(api, experiment, "rewards")
    assert {row["value"] for row in rows} == {
        "100",
        "10.05",
        "-0.5",
        "1e-7",
        "999999999999",
        "0.30000000000000004",
    }
    assert {row["occurred_at"] for row in rows} == {"2026-12-31T23:59:59.999Z"}


def test_text_is_escaped_against_spreadsheet_formulas(embedded):
    api = embedded.api
    experiment = api.create_experiment(["=1+1"], context={"device": ["@SUM(A1)"]})
    api.choose(experiment, 1, context={"device": "@SUM(A1)"})
    formula_texts, plain_texts = ["+1", "-1", "\t=1", "\r=1", " =1", '=A1,"\n=B1'], ["a-b", "a,=b", "é\n"]
    for event_id in formula_texts + plain_texts:
        api.reward(experiment, unit_id=1, goal="-goal", event_id=event_id)

    [decision], entries = fetch_export(api, experiment), fetch_export(api, experiment, "rewards")

    for row in (decision, *entries):
        assert (row["variant"], row["context.device"]) == ("'=1+1", "'@SUM(A1)")
    assert [row["event_id"] for row in entries] == [f"'{text}" for text in formula_texts] + plain_texts
    assert entries[0]["goal"] == "'-goal"


def test_rankings_have_one_row_per_variant(api):
    experiment = api.create_experiment(["a", "b", "=c"], reward={"type": "preference"})
    api.request_json(
        "POST", f"/experiments/{experiment}/preferences", {"ranking": ["=c", "a"], "event_id": "=r"}
    )
    rows = fetch_export(api, experiment, "rankings")
    assert [(row["event_id"], row["rank"], row["variant"]) for row in rows] == [
        ("'=r", "1", "'=c"),
        ("'=r", "2", "a"),
    ]
    assert api.get(f"/experiments/{experiment}/export/decisions.csv").text.split() == [
        ",".join(DECISION_COLUMNS)
    ]


def test_pagination_neither_skips_nor_repeats_rows(service, api):
    experiment = api.create_experiment(reward={"type": "amount"})
    insert_decisions(service, experiment, 1500)
    decisions, entries = fetch_export(api, experiment), fetch_export(api, experiment, "rewards")
    api.request_json("DELETE", f"/experiments/{experiment}")

    assert [row["decision_id"] for row in decisions] == sorted(f"d{n + 1}" for n in range(1500))
    assert sum(int(row["reward"]) for row in decisions) == len(entries) == 2100
    assert len({(row["decision_id"], row["sequence"]) for row in entries}) == 2100


def test_interrupted_export_is_marked_incomplete(embedded, large_experiment):
    received = bytearray()
    with embedded.create_client(ADMIN_KEY).stream(
        "GET", f"/experiments/{large_experiment}/export/decisions.csv"
    ) as response:
        embedded.api.request_json("DELETE", f"/experiments/{large_experiment}")
        with pytest.raises(httpx.RemoteProtocolError, match="incomplete"):
            [received.extend(chunk) for chunk in response.iter_bytes()]
    assert received.endswith(b"\r\nEXPORT INCOMPLETE\r\n")


def test_ninth_concurrent_export_gets_429(embedded, large_experiment):
    path = f"/experiments/{large_experiment}/export/decisions.csv"
    small_export_path = f"/experiments/{embedded.api.create_experiment()}/export/decisions.csv"
    with ExitStack() as stack:
        for _ in range(8):
            reader = stack.enter_context(socket.create_connection(("127.0.0.1", embedded.port), timeout=20))
            reader.sendall(f"GET {path} HTTP/1.1\r\nhost: x\r\nx-api-key: {ADMIN_KEY}\r\n\r\n".encode())
            assert reader.recv(12) == b"HTTP/1.1 200"
        assert embedded.api.get(small_export_path).status_code == 429
    wait_until(lambda: embedded.api.get(small_export_path).status_code == 200)


def test_export_command_writes_a_complete_file_or_none(embedded, tmp_path):
    experiment, file = embedded.api.create_experiment(), tmp_path / "rewards.csv"
    embedded.api.choose(experiment, 1)
    embedded.api.reward(experiment, unit_id=1)

    invoke_cli(embedded, "export", experiment, "--rewards", "-o", file)
    failed = invoke_cli(embedded, "export", "absent", "-o", tmp_path / "absent.csv", exit_code=1)

    assert list(tmp_path.iterdir()) == [file]
    assert file.read_bytes() == embedded.api.get(f"/experiments/{experiment}/export/rewards.csv").content
    assert "no experiment 'absent'" in failed.stderr


@pytest.mark.parametrize("table", ["decisions", "rewards"])
def test_parquet_has_typed_values_and_unescaped_text(api, table):
    experiment = api.create_experiment(["=a"], reward={"type": "amount"}, store_unit_ids=True)
    path = f"/experiments/{experiment}/export/{table}.parquet"
    empty_table = pq.read_table(io.BytesIO(api.get(path).content))
    api.choose(experiment, -7)
    api.reward(experiment, unit_id=-7, value=2.5)

    [csv_row], parquet_table = (
        fetch_export(api, experiment, table),
        pq.read_table(io.BytesIO(api.get(path).content)),
    )

    [row] = parquet_table.to_pylist()
    assert (empty_table.num_rows, empty_table.schema) == (0, parquet_table.schema)
    assert list(row) == list(csv_row)
    assert (row["variant"], row["unit_id"], row.get("reward", row.get("value"))) == ("=a", "-7", 2.5)
    assert row["decided_at"] == datetime.fromisoformat(csv_row["decided_at"])


def test_large_parquet_export_is_streamed_in_row_groups(embedded, large_experiment, tmp_path):
    invoke_cli(embedded, "export", large_experiment, "-o", tmp_path / "decisions.parquet")
    with pq.ParquetFile(tmp_path / "decisions.parquet") as file:
        assert file.metadata.num_row_groups > 1
        assert len(set(file.read(["decision_id"])[0].to_pylist())) == file.metadata.num_rows == 30_000


def test_parquet_export_names_the_extra_when_pyarrow_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(NotFoundError, match=r"banditd\[parquet\]"):
        asyncio.run(anext(stream_parquet(None, None)))


def test_parquet_encoder_exits_when_download_is_abandoned(embedded):
    path = f"/experiments/{embedded.api.create_experiment()}/export/decisions.parquet"
    for _ in range(3):  # More than there are encoders.
        assert embedded.api.head(path).status_code == 200
    [worker] = embedded.list_workers()
    wait_until(lambda: not worker.children())
