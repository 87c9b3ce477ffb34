"""Secondary goals: their settings, their analysis, and their rebuild from the stored events."""

import csv
import secrets
import time

import pytest

from tests.support.guardrails import ERROR_GUARDRAIL, enroll_units, send_rewards


def get_goal_fields(api, experiment, goal, field):
    return [row[field] for row in api.get_stats(experiment)["goals"][goal].values()]


def assert_consistent(service, experiment):
    result = service.run_cli("check", experiment)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("other_goals", "expected_text"),
    [
        ([{"id": "slow", "guardrail": 0.1}], "'slow': a guardrail must state its own window"),
        ([{"id": "sales", "type": "amount", "source": "browser"}], "'sales': source 'browser' requires"),
        ([{"id": "returns", "type": "refund", "direction": "maximize"}], "'returns': type refund requires"),
        ([{"id": "cart", "window": 60, "guardrail": 10}], "'cart': guardrail must be below 1"),
        ([{"id": "conversion"}], "'conversion' is the primary goal"),
        (["cart", {"id": "cart"}], "'cart' is listed twice"),
        ([{"id": "cart", "window": 60, "guardrail": -1}], "reward.other_goals.0.guardrail: "),
        ([{"id": "cart", "type": "preference"}], "reward.other_goals.0.type: "),
        ([7], "reward.other_goals.0: "),
    ],
)
def test_contradictory_goal_is_refused_by_name(embedded, other_goals, expected_text):
    body = {"id": "refused", "variants": ["a", "b"], "reward": {"other_goals": other_goals}}
    response = embedded.api.post("/experiments", json=body)
    assert response.status_code == 422
    assert expected_text in response.json()["detail"]


def test_goal_is_analysed_like_the_primary_one_in_declared_order(embedded):
    api = embedded.api
    goals = ["view", {"id": "copy"}, {"id": "rating", "type": "score"}]
    experiment = api.create_experiment(policy={"type": "fixed"}, reward={"other_goals": goals})
    units = enroll_units(api, experiment, 100)
    converted = units["blue"][:10] + units["orange"][:30]
    for goal in (None, "copy", "view", "another"):
        send_rewards(api, experiment, converted, goal=goal)
    send_rewards(api, experiment, converted, goal="rating", value=-2)

    stats = api.get_stats(experiment)
    assert list(stats["goals"]) == ["view", "copy", "rating", "another"]
    assert api.request_json("GET", f"/experiments/{experiment}")["reward"]["other_goals"][0] == "view"
    orange = stats["variants"][1]
    for field in ("conversions", "q", "estimate", "interval", "lift", "lift_interval"):
        assert stats["goals"]["copy"]["orange"][field] == pytest.approx(orange[field])
    for goal in ("view", "another"):
        assert stats["goals"][goal]["orange"]["lift"] == pytest.approx(orange["lift"], rel=0.3)
    assert stats["goals"]["rating"]["orange"]["q"] == -2
    assert api.reward(experiment, unit_id=converted[0], goal="copy", event_id="again") == "duplicate"
    metrics = api.get("/metrics").text
    assert f'banditd_goal_lift{{experiment="{experiment}",goal="copy",variant="orange"}}' in metrics
    assert 'goal="another"' not in metrics


def test_goal_is_rebuilt_when_it_is_added_or_changed(service, api):
    experiment = api.create_experiment(policy={"type": "fixed"})
    units = enroll_units(api, experiment, 20, age_seconds=7_200)
    for number, unit in enumerate(units["orange"][:6]):
        occurred_at = time.time() - (7_000 if number < 4 else 0)
        api.reward(experiment, unit_id=unit, goal="late", value=5, occurred_at=occurred_at)

    for goal, expected_sum in (({"type": "amount"}, 30), ({}, 6), ({"window": 3_600, "guardrail": 0.5}, 4)):
        body = {"reward": {"other_goals": [{"id": "late", **goal}]}}
        api.request_json("PATCH", f"/experiments/{experiment}", body)
        row = api.get_stats(experiment)["goals"]["late"]["orange"]
        assert row["reward_sum"] == expected_sum
        assert row["interval"][0] < expected_sum / 20 < row["interval"][1]
    assert api.reward(experiment, unit_id=units["orange"][-1], goal="late") == "expired"
    changes = api.request_json("GET", f"/experiments/{experiment}/changes")["changes"]
    assert {change["action"] for change in changes} == {"create", "change"}
    api.request_json("DELETE", f"/units/{units['orange'][0]}")
    assert get_goal_fields(api, experiment, "late", "conversions") == [0, 4]
    assert_consistent(service, experiment)


@pytest.mark.parametrize("reward_type", ["amount", "binary"])
def test_refund_goal_counts_each_refunded_unit_once(service, api, reward_type):
    goal, prefix = secrets.token_hex(4), secrets.token_hex(4)
    other_goals = [{"id": "refunded", "type": "refund"}]
    experiment = api.create_experiment(reward={"type": reward_type, "goal": goal, "other_goals": other_goals})
    first, second, third, fourth = enroll_units(api, experiment, 4)["orange"]

    def send_refund(order, **fields):
        api.request_json("POST", "/refunds", {"event_id": f"{prefix}-{order}", **fields})

    send_refund(2, refunded_total=5)  # It arrives before its order.
    for order, unit in enumerate((first, first, second, third, fourth)):
        body = {
            "unit_id": unit,
            "goal": goal,
            "value": 50,
            "currency": "EUR",
            "event_id": f"{prefix}-{order}",
        }
        api.request_json("POST", "/rewards", body)
    send_refund(0, refunded_total=10)
    send_refund(0, refunded_total=20)
    send_refund(1, refunded_total=50)
    send_refund(3, refund_id="failed", amount=50)
    send_refund(3, refund_id="failed", amount=50, reversed=True)

    assert list(api.get_stats(experiment)["goals"]) == ["refunded"]
    assert get_goal_fields(api, experiment, "refunded", "conversions") == [0, 2]
    rows = csv.DictReader(api.get(f"/experiments/{experiment}/export/decisions.csv").text.splitlines())
    assert sum(float(row["goal.refunded"]) for row in rows) == 2
    response = api.post(f"/experiments/{experiment}/reward", json={"unit_id": first, "goal": "refunded"})
    assert "send refunds to /refunds" in response.json()["detail"]
    body = {"reward": {"other_goals": [other_goals[0] | {"window": 86_400}]}}
    api.request_json("PATCH", f"/experiments/{experiment}", body)
    assert get_goal_fields(api, experiment, "refunded", "conversions") == [0, 2]
    assert_consistent(service, experiment)


def test_browser_key_reports_only_browser_goals_of_a_hidden_experiment(embedded):
    api = embedded.api
    reward = {
        "type": "amount",
        "other_goals": [ERROR_GUARDRAIL | {"source": "browser", "window": 60}, "cart"],
    }
    experiment = api.create_experiment(visibility="server", reward=reward)
    api.choose(experiment, "visitor")
    browser = embedded.create_client(api.create_key("browser"))
    assert browser.reward(experiment, unit_id="visitor", goal="error") == "counted"
    for goal in (None, "cart", "unknown"):
        response = browser.post(
            f"/experiments/{experiment}/reward", json={"unit_id": "visitor", "goal": goal}
        )
        assert response.status_code == 404
