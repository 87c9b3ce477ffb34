"""`banditd import` and `banditd link`."""

from datetime import UTC, datetime, timedelta

import pytest

from banditd.cli.imports import import_file, sender
from tests.support.audit import select_rows
from tests.support.cli_runner import invoke_cli

HEADER = "unit_id,variant,decided_at,probability,converted\n"
ROW = "u1,orange,2024-03-01T09:30:00Z,0.5,1\n"


@pytest.fixture
def run_import(embedded, tmp_path):
    def run(text, *arguments, exit_code=0):
        (path := tmp_path / "test.csv").write_text(text)
        return invoke_cli(embedded, "import", *arguments, path, exit_code=exit_code).output

    return run


def list_decisions(service, experiment):
    return sorted(select_rows(service, experiment, "decisions", "variant, decided_at, probability"))


def get_column(service, experiment, field):
    return [variant[field] for variant in service.api.get_stats(experiment)["variants"]]


@pytest.mark.parametrize(
    "text",
    [
        HEADER + ROW + "u2,blue,2024-03-13T00:00:00Z,0.5,0\n",
        "Checkout test\n\nUser ID;Variation;Timestamp;Converted\n"
        "u1;Orange;01.03.2024 09:30;yes\n;;;\nu2;BLUE;13.03.2024;no\n",
        "userId\tgroup\tassigned at\tconverted_at\n"
        "u1\torange\t3/1/2024 9:30 AM\t2024-03-01\nu2\tblue\t3/13/2024\t\n",
    ],
)
def test_import_gives_the_same_result_for_usual_formats(embedded, run_import, monkeypatch, text):
    monkeypatch.setattr(import_file, "ROWS_PER_CHUNK", 1)  # The second chunk settles the order of the date.
    experiment = embedded.api.create_experiment()
    assert "Decisions: 2 recorded.\nRewards: 1 counted." in run_import(text, experiment)
    assert "Decisions: 2 duplicate.\nRewards: 1 duplicate." in run_import(text, experiment)
    assert list_decisions(embedded, experiment) == [(0, 1710288000, 0.5), (1, 1709285400, 0.5)]
    assert embedded.api.choose(experiment, "u1")["variant"] == "orange"
    assert get_column(embedded, experiment, "conversions") == [0, 1]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("u2,green,2024-03-01,0.5,0", "column 'variant': 'green' is not one of the variants blue, orange"),
        (",blue,2024-03-01,0.5,0", "column 'unit_id': an empty cell"),
        ("1.23457E+11,blue,2024-03-01,0.5,0", "reformatted as a number"),
        ("u2,blue,soon,0.5,0", "column 'decided_at': 'soon' is not a time"),
        ("u2,blue,,0.5,0", "column 'decided_at': an empty cell"),
        ("u2,blue,2999-01-01,0.5,0", "is not between the year 2000 and now"),
        ("u2,blue,01/02/2024,0.5,0", "with the day or the month first"),
        ("u2,blue,2024-03-01,50,0", "column 'probability': '50'"),
        ("u2,blue,2024-03-01,0.5,-1", "column 'converted': '-1' is negative"),
    ],
)
def test_import_changes_nothing_when_a_row_is_invalid(embedded, run_import, monkeypatch, row, expected):
    monkeypatch.setattr(import_file, "ROWS_PER_CHUNK", 1)
    experiment = embedded.api.create_experiment()
    output = run_import(HEADER + ROW + row, experiment, exit_code=1)
    assert "row 3" in output
    assert expected in output
    assert not list_decisions(embedded, experiment)


def test_import_keeps_the_earliest_variant_when_a_unit_has_two(embedded, run_import):
    experiment = embedded.api.create_experiment()
    output = run_import(HEADER + "u1,blue,2024-03-02,0.5,0\n" + ROW, experiment)
    assert "The first conflict is row 2: the unit already has the variant 'orange'" in output


def test_import_dates_all_decisions_alike_when_the_file_has_no_times(embedded, run_import, monkeypatch):
    monkeypatch.setattr(sender, "ROWS_PER_REQUEST", 1)
    experiment, text = (
        embedded.api.create_experiment(),
        "user,variant,converted_at\nu1,blue,\nu2,orange,2024-03-01",
    )
    assert "--column decided_at=NAME" in run_import(text, experiment, exit_code=1)
    run_import(text, experiment, "--column", "occurred_at=")
    [(_, first_time, _), (_, second_time, _)] = list_decisions(embedded, experiment)
    assert first_time == second_time


def test_import_selects_experiments_columns_and_variants(embedded, run_import):
    first, second = (embedded.api.create_experiment(context={"device": ["phone"]}) for _ in range(2))
    text = f"experiment,login,variant,Device\n{first},u1,1,phone\n{second},u1,0,\n"
    options = "--column", "unit_id=login", "--variant", "0=blue", "--variant", "1=orange"
    assert "--column FIELD=NAME" in run_import(text, exit_code=1)
    assert "Checked 2 rows" in run_import(text, "--dry-run", *options)
    assert "Skipped 1 row of other experiments.\nDecisions: 1 recorded." in run_import(text, first, *options)
    assert "1 duplicate, 1 recorded" in run_import(text, *options)
    assert select_rows(embedded, first, "decisions", "variant, segment") == [(1, 1)]
    assert select_rows(embedded, second, "decisions", "variant, segment") == [(0, 0)]


def test_import_adds_up_past_orders_only_when_they_have_ids(embedded, run_import):
    experiment = embedded.api.create_experiment(reward={"type": "amount"})
    day = (datetime.now(UTC) - timedelta(days=30)).date()
    run_import(f"user,variant,date\nu1,orange,{day}\n", experiment)
    rows = [f"u1;{day + timedelta(days=days)};{value}" for days, value in ((1, "19,50"), (2, "5"), (9, "7"))]
    text = "\n".join(["Customer ID;Date;Revenue", *rows])
    assert "rows 2 and 4 are orders of one unit" in run_import(text, experiment, "--rewards", exit_code=1)
    text = "\n".join(
        ["Customer ID;Date;Revenue;Order ID", *(f"{row};{experiment}{row[3:13]}" for row in rows)]
    )
    assert "Rewards: 2 counted, 1 expired." in run_import(text, experiment, "--rewards")
    assert get_column(embedded, experiment, "reward_sum") == [0, 24.5]


def test_link_command_reports_a_repeat_and_a_conflict(embedded):
    assert "Linked" in invoke_cli(embedded, "link", "cli-user", "cli-visitor").output
    assert "already" in invoke_cli(embedded, "link", "cli-user", "cli-visitor").output
    assert "another unit" in invoke_cli(embedded, "link", "cli-other", "cli-visitor", exit_code=1).output
