"""Dashboard and alert tests. Prometheus scrapes two instances and runs the panel queries, without Grafana."""

import json
import re
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import httpx
import pytest
import yaml

from deploy.grafana import generate
from tests.integrations.outage import set_database_available
from tests.support.process import Server, wait_until
from tests.support.programs import ROOT, find_program
from tests.support.service import LongTimeoutService

CONFIG_DIRECTORY = ROOT / "deploy/prometheus"
READER_KEY = "the-reader-key-of-the-tests"
CHOOSE_ROUTE, REWARD_ROUTE = "/experiments/{experiment_id}/choose", "/experiments/{experiment_id}/reward"
UNIT_COUNT, UNMATCHED_COUNT, DEGRADED_COUNT, QUEUED_COUNT = 200, 12, 20, 10
EXPERIMENT_ALERTS = {
    ("BanditdGuardrailBreached", "harmful"),
    ("BanditdVerdictReached", "button"),
    ("BanditdVerdictReached", "harmful"),
    ("BanditdWinnerFound", "button"),
    ("BanditdUnmatchedRewards", "miswired"),
}
SCRAPE_SECONDS = 0.5
DASHBOARDS = [json.loads(path.read_text()) for path in sorted(generate.OUTPUT_DIRECTORY.glob("*.json"))]
DOCUMENTED_QUERY = re.search(r"```promql\n(.*)", (ROOT / "docs/operations.md").read_text())[1]
PANELS = {
    panel["title"]: panel for dashboard in DASHBOARDS for panel in dashboard["panels"] if "targets" in panel
}


class Prometheus(Server):
    """Uses the Compose configuration, with local targets, a local key file and a shorter scrape interval."""

    def __init__(self, instances):
        super().__init__()
        config = yaml.safe_load((CONFIG_DIRECTORY / "prometheus.yml").read_text())
        config["global"] = dict.fromkeys(
            ("scrape_interval", "evaluation_interval"), f"{SCRAPE_SECONDS * 1000:.0f}ms"
        )
        config["rule_files"] = [str(CONFIG_DIRECTORY / name) for name in config["rule_files"]]
        [job] = config["scrape_configs"]
        job["authorization"]["credentials_file"] = "key"
        job["static_configs"] = [{"targets": [f"127.0.0.1:{instance.port}" for instance in instances]}]
        (self.directory / "key").write_text(READER_KEY)
        (self.directory / "prometheus.yml").write_text(yaml.safe_dump(config))
        self.client = httpx.Client(base_url=f"http://127.0.0.1:{self.port}", trust_env=False, verify=False)

    def build_command(self):
        return [find_program("prometheus", "prometheus"), f"--web.listen-address=127.0.0.1:{self.port}"]

    def is_ready(self):
        return super().is_ready() and self.client.get("/-/ready").is_success

    def get_data(self, path, **parameters):
        response = self.client.get(f"/api/v1/{path}", params=parameters)
        assert response.is_success, response.text
        return response.json()["data"]

    def run_query(self, expression, at):
        results = self.get_data("query", query=expression, time=at)["result"]
        return [(series["metric"], float(series["value"][1])) for series in results]

    def wait_for_scrape(self, *conditions):
        """Return a timestamp with final data at which both instances are up and meet all `conditions`.

        A sample has the start time of its scrape, so recent results can change until the next scrape ends.
        """
        combined_condition = " and on (instance) ".join(
            f"({condition})" for condition in ("up == 1", *conditions)
        )

        def matches_both_instances(expression, at):
            time.sleep(SCRAPE_SECONDS / 5)
            return len(self.run_query(expression, at)) == 2

        def get_final_timestamp():
            now = time.time()
            assert matches_both_instances(combined_condition, now), combined_condition
            wait_until(
                lambda: matches_both_instances(f"timestamp(up) > {now}", time.time()), timeout_seconds=60
            )
            return matches_both_instances(combined_condition, now) and now

        return wait_until(get_final_timestamp, timeout_seconds=60)

    def query_panels(self, experiment, since, until):
        """Return, by panel title, the values of each query at `until`, keyed by legend."""
        variables = {"$experiment": experiment, "$__rate_interval": f"{(until - since) * 1000:.0f}ms"}

        def query_target(target):
            results = self.run_query(re.sub(r"\$\w+", lambda name: variables[name[0]], target["expr"]), until)
            legend = "{{variant}}" if target.get("format") == "table" else target["legendFormat"]
            values = {format_legend(legend, labels): value for labels, value in results}
            assert len(values) == len(results), f"two series have one legend: {target['expr']}"
            return values

        return {
            title: [query_target(target) for target in panel["targets"]] for title, panel in PANELS.items()
        }

    def get_alerts(self):
        """Return firing and pending alerts. alerts.test.yml tests their `for` durations."""
        return {
            (alert["labels"]["alertname"], alert["labels"].get("experiment"))
            for alert in self.get_data("alerts")["alerts"]
        }

    def __exit__(self, *_):
        self.client.close()
        super().__exit__()


def format_legend(legend, labels):
    return re.sub(r"{{(\w+)}}", lambda name: labels.get(name[1], ""), legend)


def choose_variant(api, unit):
    """Return the variant, or None if the response is degraded because the machine is overloaded."""
    decision = api.choose("button", unit)
    return decision["decision_id"] and decision["variant"]


def run_normal_traffic(prometheus, apis):
    """Convert 90% of orange and 10% of blue units, and send unknown unit ids to a second experiment."""
    policy = {"type": "epsilon_decreasing", "decay": 0.999}
    reward = {"type": "amount", "window": 1, "other_goals": [{"id": "cart", "window": 1, "guardrail": 0.5}]}
    apis[0].create_experiment(id="button", policy=policy, reward=reward)
    error_goal = {"id": "error", "direction": "minimize", "window": 1, "guardrail": 0.1}
    apis[0].create_experiment(id="harmful", policy={"type": "fixed"}, reward={"other_goals": [error_goal]})
    for unit in range(60):
        now = time.time()
        if apis[0].choose("harmful", unit)["variant"] == "orange":
            apis[0].reward("harmful", unit_id=unit, goal="error", occurred_at=now)
    apis[0].create_experiment(id="miswired")
    since = time.time()
    prometheus.wait_for_scrape(f'timestamp(banditd_decisions_total{{experiment="button"}}) > {since}')
    for unit in range(UNIT_COUNT):
        now = time.time()  # Keeps the purchase within the reward window even if the machine stalls.
        variant = wait_until(partial(choose_variant, apis[unit % 2], unit))
        if (unit % 10 > 0) == (variant == "orange"):
            apis[unit % 3 % 2].reward("button", unit_id=unit, value=20 + unit % 3, occurred_at=now)
            apis[0].reward("button", unit_id=unit, goal="cart", occurred_at=now)
    for unknown_unit in range(UNMATCHED_COUNT):
        apis[unknown_unit % 2].reward("miswired", unit_id=unknown_unit)
    for api in apis:
        assert api.post("/experiments/unknown/choose").status_code == 404
    until = prometheus.wait_for_scrape(
        'banditd_requests_total{status="404"}',
        f'banditd_rewards_total{{experiment="miswired", status="unmatched"}} == {UNMATCHED_COUNT}',
        'banditd_pending_decisions{experiment="button"} == 0',
        'banditd_verdict{state="winner"}',
        "max by (instance) (banditd_weights_staleness_seconds) == 0",
        "banditd_journal_depth == 0",
        "min by (instance) (banditd_store_up) == 1",
    )
    stats = apis[0].get_stats("button")
    wait_until(lambda: prometheus.get_alerts() >= EXPERIMENT_ALERTS)
    return SimpleNamespace(
        stats=stats,
        seconds=until - since,
        panels=prometheus.query_panels("button", since, until),
        miswired=prometheus.query_panels("miswired", since, until),
        alerts=prometheus.get_alerts(),
    )


def run_outage(prometheus, apis, start_outage):
    since = time.time()
    prometheus.wait_for_scrape(f"timestamp(banditd_queued_total) > {since}")
    start_outage()
    for unit in range(DEGRADED_COUNT):
        assert apis[unit % 2].choose("button")["reason"] == "degraded"
    for unit in range(QUEUED_COUNT):
        assert apis[unit % 2].reward("button", unit_id=unit, value=1, event_id=unit) == "queued"
    for api in apis:
        assert api.post("/experiments/unknown/choose").status_code == 503
    until = prometheus.wait_for_scrape(
        f"banditd_journal_depth == {QUEUED_COUNT}",
        f"timestamp(banditd_queued_total) > {time.time()}",
        f'banditd_requests_total{{route="{CHOOSE_ROUTE}", status="503"}} > 0',
        'banditd_store_up{store="ledger"} == 0',
        'banditd_store_up{store="cache"} == 1',
    )
    wait_until(lambda: ("BanditdJournalGrowing", None) in prometheus.get_alerts())
    return SimpleNamespace(
        seconds=until - since,
        panels=prometheus.query_panels("button", since, until),
        alerts=prometheus.get_alerts(),
    )


@pytest.fixture(scope="module")
def observations(postgres, redis):
    with ExitStack() as stack:
        settings = {
            "database_url": postgres.create_database(),
            "redis_url": redis.url,
            "reader_key": READER_KEY,
        }
        instances = [stack.enter_context(LongTimeoutService(**settings).launch()) for _ in range(2)]
        prometheus = stack.enter_context(Prometheus(instances))
        apis = [instance.wait_until_ready().api for instance in instances]
        return SimpleNamespace(
            normal=run_normal_traffic(prometheus, apis),
            experiments=prometheus.get_data(
                "label/experiment/values", **{"match[]": "banditd_experiment_info"}
            ),
            documented_query=prometheus.run_query(DOCUMENTED_QUERY, time.time()),
            outage=run_outage(
                prometheus, apis, partial(set_database_available, postgres, settings["database_url"], False)
            ),
            rules=[rule for group in prometheus.get_data("rules")["groups"] for rule in group["rules"]],
            metrics=set(prometheus.get_data("label/__name__/values")),
        )


def approximate_total(total):
    """Allow for the extrapolation in `rate`, but reject a total that is halved or doubled."""
    return pytest.approx(total * 1.2, rel=0.4)


def convert_rates_to_totals(seconds, rates):
    return {name: rate * seconds for name, rate in rates.items() if rate}


def test_committed_dashboards_match_the_generator():
    committed = {path.name: path.read_text() for path in generate.OUTPUT_DIRECTORY.iterdir()}
    assert committed == generate.render_dashboards(), "run python -m deploy.grafana.generate"


def test_panels_have_unique_titles_and_fill_the_grid():
    assert len(PANELS) == sum("targets" in panel for dashboard in DASHBOARDS for panel in dashboard["panels"])
    for dashboard in DASHBOARDS:
        positions = [panel["gridPos"] for panel in dashboard["panels"]]
        cells = Counter(
            (position["x"] + x, position["y"] + y)
            for position in positions
            for x in range(position["w"])
            for y in range(position["h"])
        )
        assert set(cells.values()) == {1}
        assert len(cells) == 24 * max(position["y"] + position["h"] for position in positions)


def test_every_panel_query_returns_data(observations):
    empty = [title for title, queries in observations.normal.panels.items() if not all(queries)]
    assert empty == ["Time remaining"]
    assert observations.normal.miswired["Advice"] == [{"fix the warning first ": 1}]
    assert observations.normal.panels["Health warnings"] == [{"none": 0}]
    assert observations.normal.miswired["Health warnings"] == [{"unmatched_rewards": 1}]
    assert observations.experiments == ["button", "harmful", "miswired"]


def test_experiment_panels_match_stats(observations):
    stats, panels = observations.normal.stats, observations.normal.panels

    def get_expected_values(field, bound_index=None):
        values = {
            variant["id"]: variant[field] for variant in stats["variants"] if variant[field] is not None
        }
        return pytest.approx(
            {k: v if bound_index is None else v[bound_index] for k, v in values.items()}, rel=0.01, abs=1e-3
        )

    def get_expected_range(legend, value, interval):
        pairs = zip((legend, "from", "to"), (value, *interval), strict=True)
        return [pytest.approx(dict([pair]), rel=0.01) for pair in pairs]

    orange = stats["variants"][1]
    columns = "count conversions reward_sum q estimate lift probability_best expected_loss weight"
    expected = {
        "Advice": [{"ship orange": 1}],
        "Beats the control": [{"orange": 1}],
        "Lift, with its 95% interval": get_expected_range("orange ", orange["lift"], orange["lift_interval"]),
        "State": [{"running, epsilon_decreasing": 1}],
        "Decisions": [{"": UNIT_COUNT}],
        "Gain over the control": get_expected_range("gain", stats["gain"], stats["gain_interval"]),
        "Variants": [get_expected_values(field) for field in columns.split()],
        "Suspended variants": [{"none": 0}],
        "Guardrails": [{"cart, orange: ok": 1}],
        "Weights": [get_expected_values("weight")],
        "Exploration (ε)": [{"ε": stats["epsilon"]}],
        "Q": [get_expected_values("q")],
        "Estimates": [
            get_expected_values("estimate"),
            get_expected_values("interval", 0),
            get_expected_values("interval", 1),
        ],
        "Lift over the control": [
            get_expected_values("lift"),
            get_expected_values("lift_interval", 0),
            get_expected_values("lift_interval", 1),
        ],
        "Probability of being best": [get_expected_values("probability_best")],
        "Expected loss": [get_expected_values("expected_loss")],
        "Conversions": [get_expected_values("conversions")],
        "Revenue": [get_expected_values("reward_sum")],
    }
    assert {title: panels[title] for title in expected} == expected


def test_database_rates_count_once_with_two_replicas(observations):
    stats, panels = observations.normal.stats, observations.normal.panels
    shares = {variant["id"]: variant["count"] / UNIT_COUNT for variant in stats["variants"]}
    assert panels["Traffic share"] == [pytest.approx(shares, abs=0.02)]
    assert {tuple(labels) for labels, _ in observations.documented_query} == {("experiment", "variant")}
    assert convert_rates_to_totals(observations.normal.seconds, *panels["Reward outcomes"]) == {
        status: approximate_total(count) for status, count in stats["outcomes"].items() if count
    }


def test_service_panels_sum_the_instances(observations):
    panels, seconds = observations.normal.panels, observations.normal.seconds
    requests = convert_rates_to_totals(seconds, *panels["Requests"])
    assert requests[CHOOSE_ROUTE] == approximate_total(UNIT_COUNT)
    assert requests[REWARD_ROUTE] == approximate_total(
        observations.normal.stats["outcomes"]["counted"] + UNMATCHED_COUNT
    )
    assert convert_rates_to_totals(seconds, *panels["Request rate"]) == {
        "": pytest.approx(sum(requests.values()))
    }
    [median], [p99] = panels["Median latency"], panels["99th percentile latency"]
    assert median.keys() == {CHOOSE_ROUTE, REWARD_ROUTE}
    assert 0 < median[CHOOSE_ROUTE] < p99[CHOOSE_ROUTE]
    assert (panels["Instances up"], panels["Running experiments"]) == ([{"": 2}], [{"": 3}])
    for title in ("Failing", "Instances without a store", "Rewards waiting"):
        assert panels[title] == [{"": 0}]
    assert panels["Staleness of weights"] == [{"worst experiment": 0}]


def test_service_panels_show_an_outage(observations):
    panels, seconds = observations.outage.panels, observations.outage.seconds
    degraded, queued = (convert_rates_to_totals(seconds, rates) for rates in panels["Degraded answers"])
    assert degraded["control served"] / queued["rewards queued"] == pytest.approx(
        DEGRADED_COUNT / QUEUED_COUNT, rel=0.1
    )
    assert panels["Journal depth"] == [{"waiting": QUEUED_COUNT}, {"set aside": 0}]
    assert panels["Rewards waiting"] == [{"": QUEUED_COUNT}]
    assert panels["Stores reached"] == [{"ledger": 0, "cache": 1}]
    assert panels["Instances without a store"] == [{"": 2}]
    assert panels["Failing"][0][""] > 0
    assert "503" in convert_rates_to_totals(seconds, *panels["Errors"])
    assert "ledger" in convert_rates_to_totals(seconds, *panels["Faults by kind"])


def test_alerts_fire_on_real_events(observations):
    experiment_alerts = {alert for alert in observations.normal.alerts if alert[1]}
    assert experiment_alerts == EXPERIMENT_ALERTS
    alert_names = {name for name, _ in observations.outage.alerts}
    assert alert_names >= {"BanditdDegradedAnswers", "BanditdStoreDown", "BanditdJournalGrowing"}
    for rule in observations.rules:
        assert rule["health"] == "ok"
        assert set(re.findall(r"banditd_\w+", rule["query"])) <= observations.metrics


def test_every_alert_is_documented_and_has_firing_and_silent_cases(observations):
    tests = yaml.safe_load((CONFIG_DIRECTORY / "alerts.test.yml").read_text())["tests"]
    assert {test["interval"] for test in tests} == {"1m"}, (
        "every alert must fire at the default scrape interval"
    )
    cases = {(case["alertname"], "exp_alerts" in case) for test in tests for case in test["alert_rule_test"]}
    names = [rule["name"] for rule in observations.rules]
    assert cases == {(name, fires) for name in names for fires in (True, False)}
    assert [name for name in names if f"`{name}`" not in (ROOT / "docs/operations.md").read_text()] == []
