import csv
import json
import subprocess
import sys

import pytest
from click.testing import CliRunner
from PIL import Image

from banditd.cli.commands.simulate import simulate_policies

FAST_OPTIONS = ["--runs", "3", "--steps", "10", "--jobs", "1", "--looks", "2"]
AB_TEST_CSV = "variant,visitors,conversions\nblue,12000,360\norange,11500,460\n"


def invoke_simulate(*arguments):
    return CliRunner().invoke(
        simulate_policies, [*FAST_OPTIONS, *map(str, arguments)], catch_exceptions=False
    )


def simulate_from_csv(tmp_path, text, *arguments):
    (tmp_path / "past.csv").write_bytes(text.encode())
    return invoke_simulate("--from", tmp_path / "past.csv", "--policy", "ucb", "--json", *arguments)


def test_simulate_prints_row_per_policy_with_parameters():
    result = invoke_simulate(
        "--rates", "25%,0.6", "--policy", "epsilon_greedy:epsilon=0", "--policy", '{"type": "ucb"}'
    )
    assert "The best possible reward is 6,000" in result.stdout
    assert "epsilon_greedy" in result.stdout
    assert "epsilon=0" in result.stdout
    assert "ucb" in result.stdout


def test_simulate_is_deterministic_for_a_seed():
    first, repeated, other = (
        invoke_simulate("--rates", "0.2,0.3", "--seed", seed, "--json").stdout for seed in (7, 7, 8)
    )
    assert first == repeated
    assert json.loads(first)["policies"] != json.loads(other)["policies"]


def test_simulate_expands_all_to_compatible_policies():
    result = invoke_simulate(
        "--rates", "120,90", "--noise", 20, "--minimize", "--policy", "all", "--runs", 1, "--json"
    )
    policies = {summary["policy"]: summary for summary in json.loads(result.stdout)["policies"]}
    assert "probability_matching" not in policies
    assert policies["ucb"]["share_on_best"] > 0.7


def test_simulate_applies_world_options():
    world_options = "--orders", "50,20", "--delay", 6, "--joins", "0,14", "--visitors", 1_000
    result = json.loads(
        invoke_simulate("--rates", "0.1,0.5", *world_options, "--policy", "even", "--json").stdout
    )
    assert result["variants"] == pytest.approx({"A": 5, "B": 10})
    assert result["best_possible"] == pytest.approx(500 * 5 + 500 * 10)


def test_simulate_writes_csv_plots_and_animation(tmp_path):
    csv_text = "variant,visitors,conversions\n$5 off $50,900,30\n=1+1,900,40\n"
    result = simulate_from_csv(tmp_path, csv_text, "--out", tmp_path / "out")
    with (tmp_path / "out" / "steps.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 10
    assert float(rows[-1]["regret"]) == pytest.approx(json.loads(result.stdout)["policies"][0]["regret"])
    assert "q.=1+1" in rows[0]
    for file_name in ("reward.png", "regret.png", "traffic.png", "learning.gif"):
        with Image.open(tmp_path / "out" / file_name) as image:
            assert image.width > 400
            assert image.is_animated == file_name.endswith(".gif")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffMarch test\r\n\r\nVariant;Visitors;Conversions;Rate\r\nblue;12.000;360;3,0%\r\n"
        "orange;11.500;460;4,0%\r\nTotal;23.500;820;\r\n;;;\r\n",
        'day,variant,visitors,conversions\n1,blue,"10,000",300\n1,orange,11500,460\n2,blue,2000,60\n',
    ],
)
def test_simulate_reads_spreadsheet_formats_of_ab_test(tmp_path, text):
    expected = simulate_from_csv(tmp_path, AB_TEST_CSV).stdout
    assert json.loads(expected)["variants"] == pytest.approx({"blue": 0.03, "orange": 0.04})
    assert simulate_from_csv(tmp_path, text).stdout == expected


def test_simulate_escapes_variant_ids_from_csv(tmp_path):
    (tmp_path / "past.csv").write_text(AB_TEST_CSV.replace("blue", "\x1b]0;[bold]blue"))
    assert (
        "\\x1b]0;[bold]blue 0.03"
        in invoke_simulate("--from", tmp_path / "past.csv", "--policy", "even").stdout
    )


@pytest.mark.parametrize(
    ("row", "expected_error"),
    [
        ("green,100,101", "row 4, column 'conversions': '101' is more than"),
        ("green,0,0", "'green' had no visitors"),
        (",100,1", "row 4, column 'variant'"),
    ],
)
def test_simulate_rejects_invalid_ab_test(tmp_path, row, expected_error):
    result = simulate_from_csv(tmp_path, AB_TEST_CSV + row)
    assert result.exit_code == 1
    assert expected_error in result.stderr


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ("", "exactly one of"),
        ("--rates 0.2", "2 to 100 variants"),
        ("--rates 0.2,3", "between 0 and 1"),
        ("--rates 0.2,nan", "between 0 and 1"),
        ("--rates 0.2;0.3", "not a list of numbers"),
        ("--rates 0.2,0.3 --orders 5", "one entry for each of 2 variants"),
        ("--rates 0.2,0.3 --joins 0,99", "must join"),
        ("--rates 0.2,0.3 --policy best", "no policy 'best'"),
        ("--rates 0.2,0.3 --policy ucb:alpha=1", "ucb alpha"),
        ("--rates 0.2,0.3 --steps 10000 --runs 100000", "fewer runs or steps"),
        ("--preset restaurants --policy probability_matching", "cannot serve a reward of type score"),
        ("--preset casino", "no preset 'casino'"),
    ],
)
def test_simulate_rejects_invalid_options(arguments, expected_error):
    result = invoke_simulate(*arguments.split())
    assert result.exit_code != 0
    assert expected_error in result.stderr


def test_simulate_imports_numpy_lazily_and_names_missing_extra():
    script = (
        "import sys; sys.modules['joblib'] = None;"
        "from banditd.cli.commands.simulate import simulate_policies;"
        "assert 'numpy' not in sys.modules; simulate_policies(['--rates', '0.1,0.2'])"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert "pip install 'banditd[simulate]'" in result.stderr
    assert "Traceback" not in result.stderr


def test_simulate_reads_named_columns_of_selected_rows(tmp_path):
    text = "test,page,kept\nmay,old,1\nmay,old,0\nmay,new,1\nmay,new,1\njune,new,0\njune,old,0\n"
    assert "--variant-column" in simulate_from_csv(tmp_path, text).stderr
    column_options = "--variant-column", "page", "--reward-column", "kept", "--steps", 2
    assert "--where 'test=may'" in simulate_from_csv(tmp_path, text, *column_options).stderr
    result = simulate_from_csv(tmp_path, text, *column_options, "--where", "test=may")
    assert json.loads(result.stdout)["variants"] == {"new": 1, "old": 0.5}
