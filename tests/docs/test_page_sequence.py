"""Run several pages in order with one service and one shell, as a new user would, to detect conflicts."""

import csv

import pytest
from click.testing import CliRunner

from banditd.cli import main
from tests.support.service import LongTimeoutService
from tests.support.snippets import DocExampleRunner, extract_code_blocks, get_code_block


@pytest.fixture(scope="module")
def dedicated_service():
    """Start a dedicated service, because the examples use fixed experiment ids."""
    with LongTimeoutService() as service:
        yield service


def test_examples_succeed_when_pages_are_run_in_order(dedicated_service):
    with DocExampleRunner(dedicated_service) as runner:
        api = dedicated_service.api
        runner.run_page("README.md")
        runner.run_page("docs/api.md")
        runner.run_page("docs/operations.md")
        assert api.get_total("button", "conversions") == 1
        assert api.get_total("checkout", "reward_sum") == pytest.approx(59.9 + 100 + 12.5 - 15)

        for section in ("context", "factors", "who-takes-part"):
            runner.run_page(f"docs/experiments.md#{section}")
        [segment] = api.get_stats("layout")["context"]["segments"]
        assert segment["context"] == {"device": "mobile", "country": "de"}
        runner.run_page("docs/offline-tools.md#offline-evaluation")

        (runner.directory / "experiments.yaml").write_text(get_code_block("docs/cli.md", "yaml"))
        runner.run_page("docs/cli.md")
        assert "https://shop.example" in runner.printed
        assert api.choose("banner")["payload"] == {"color": "#f60"}
        assert api.request_json("GET", "/experiments/price")["traffic"] == 0.5

        ids = {api.choose("button", unit)["decision_id"] for unit in ("visitor-42", "visitor-43")}
        for block in extract_code_blocks("docs/data.md"):
            if not block.code.startswith("pg_"):  # tests/engine/maintenance/test_check.py runs these.
                runner.run_block(block)
        with (runner.directory / "decisions.csv").open() as exported:
            assert {row["decision_id"] for row in csv.DictReader(exported)} == ids
        assert (runner.directory / "restored/banditd.sqlite3").stat().st_size
        assert '{"experiments":["button"],"rewards":0}' in runner.printed
        assert api.choose("button", "visitor-42", record=False)["decision_id"] is None
        assert (api.get_total("button", "count"), api.get_total("button", "conversions")) == (2, 1)


def test_apply_prints_the_documented_error_when_a_field_is_misspelled(
    dedicated_service, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "experiments.yaml").write_text(
        get_code_block("docs/cli.md", "yaml").replace("traffic", "trafic")
    )
    environment = dedicated_service.environment | {"BANDITD_URL": dedicated_service.url}
    result = CliRunner().invoke(main, ["apply", "experiments.yaml"], env=environment)
    assert result.output == get_code_block("docs/cli.md", "text")
