import json

import pytest
from click.testing import CliRunner

from banditd.cli.commands.evaluate import evaluate_targets
from tests.support.service import ADMIN_KEY

# Of every 40 decisions, blue gets 30 and converts 3; orange gets 10 and converts 2, both on mobile.
ROWS = [("blue", 0.75, int(index < 3), index % 2) for index in range(30)] + [
    ("orange", 0.25, int(index in (1, 3)), index % 2) for index in range(10)
]
LOG_CSV = "variant,probability,reward,context.device\n" + "".join(
    f"{variant},{probability},{reward},{'mobile' if is_mobile else 'desktop'}\n"
    for variant, probability, reward, is_mobile in ROWS * 10
)


def invoke_evaluate(*arguments):
    unset_keys = {"BANDITD_KEY": None, "BANDITD_ADMIN_KEY": None}
    return CliRunner().invoke(
        evaluate_targets, list(map(str, arguments)), env=unset_keys, catch_exceptions=False
    )


def parse_estimates(result):
    targets = json.loads(result.stdout)["targets"]
    return {target["target"]: target["self_normalized"]["value"] for target in targets}


@pytest.fixture
def log_path(tmp_path):
    (tmp_path / "log.csv").write_text(LOG_CSV)
    return tmp_path / "log.csv"


def test_evaluate_defaults_to_even_split_and_each_variant(log_path):
    assert parse_estimates(invoke_evaluate(log_path, "--json")) == pytest.approx(
        {"even split": 0.15, "blue": 0.1, "orange": 0.2}
    )


def test_evaluate_accepts_target_with_variant_per_segment(log_path):
    target = "device=mobile:orange,blue"
    assert parse_estimates(invoke_evaluate(log_path, "--json", "--target", target)) == pytest.approx(
        {target: (2 / 5 + 2 / 15) / 2}
    )


def test_evaluate_reads_custom_column_names(log_path):
    expected = invoke_evaluate(log_path, "--json").stdout
    log_path.write_text(
        LOG_CSV.replace("variant,probability,reward", "Item,Propensity,Click").replace(",", ";")
    )
    assert "no column 'variant'; its columns are: Item, Propensity, Click" in invoke_evaluate(log_path).stderr
    column_options = (
        "--variant-column",
        "item",
        "--probability-column",
        "propensity",
        "--reward-column",
        "click",
    )
    assert invoke_evaluate(log_path, "--json", *column_options).stdout == expected


def test_evaluate_prints_reason_when_target_is_unsupported(log_path):
    output = invoke_evaluate(log_path, "--target", "orange", "--target", "[green]").stdout
    assert "400 decisions, with a mean reward of 0.125" in output
    assert "No estimate for [green]. The log never shows" in output


@pytest.mark.parametrize(("source", "expected_error"), [("gone.csv", "no such file"), ("button", "--key")])
def test_evaluate_fails_when_source_is_missing(source, expected_error):
    result = invoke_evaluate(source)
    assert result.exit_code == 1
    assert expected_error in result.stderr


def test_evaluate_downloads_log_when_source_is_an_experiment(embedded):
    api = embedded.api
    experiment = api.create_experiment(
        ["blue", "orange"], policy={"type": "fixed"}, context={"device": ["mobile"]}
    )
    for unit in range(160):
        decision = api.choose(experiment, unit, context={"device": "mobile"} if unit % 2 else {})
        if decision["variant"] == "orange":
            api.reward(experiment, unit_id=unit)
    connection_options = "--url", embedded.url, "--key", ADMIN_KEY
    assert "is still open" in " ".join(invoke_evaluate(experiment, *connection_options).stdout.split())
    targets = "--target", "blue", "--target", "device=other:orange,orange"
    result = invoke_evaluate(experiment, *connection_options, "--include-open", "--json", *targets)
    assert list(parse_estimates(result).values()) == [0, 1]
    assert "no-such-test" in invoke_evaluate("no-such-test", *connection_options).stderr


def test_evaluate_reads_experiment_when_its_id_has_a_colon(embedded):
    experiment = embedded.api.create_experiment(id="shop:button")
    embedded.api.choose(experiment, "visitor-1")
    result = invoke_evaluate(
        experiment, "--url", embedded.url, "--key", ADMIN_KEY, "--include-open", "--json"
    )
    assert json.loads(result.stdout)["decisions"] == 1
