"""The test of guardrails and its effect on weights and verdicts, through `Bandit` and the simulator."""

from dataclasses import replace

import numpy as np
import pytest

from banditd import Bandit
from banditd.learning.goals.clients import ClientCounts
from banditd.learning.goals.guardrail import assess_guardrail
from banditd.simulation import PRESETS, World, WorldGoal, play

START, HOUR = 1_800_000_000.0, 3_600


def build_bandit(policy="fixed", **goal):
    guardrail = {"id": "harm", "direction": "minimize", "window": HOUR, "guardrail": 0.1} | goal
    bandit = Bandit(["a", "b"], policy, {"window": 60, "other_goals": [guardrail]})
    bandit.record_decisions({"a": 2_000, "b": 2_000}, START, probabilities={"a": 0.5, "b": 0.5})
    for variant, count in (("a", 100), ("b", 400)):
        bandit.record_rewards(variant, [1] * count, at=START)
    return bandit


def record_harm(bandit, control_values, variant_values):
    for variant, values in (("a", control_values), ("b", variant_values)):
        bandit.record_rewards(variant, values, at=START, goal="harm")


SCORES = np.random.default_rng(0).normal(100, 20, 500)


@pytest.mark.parametrize(
    ("goal", "control_values", "harmless_values", "harmful_values"),
    [
        ({}, [1] * 40, [1] * 43, [1] * 120),
        ({"type": "refund"}, [1], [1], [1] * 42),
        ({"direction": "maximize"}, [1] * 300, [1] * 280, [1] * 150),
        ({"type": "amount", "direction": "maximize"}, [30] * 300, [60] * 150, [12] * 300),
        ({"type": "score"}, SCORES, SCORES + 8, SCORES + 20),
        ({"type": "score", "direction": "maximize"}, -SCORES, -SCORES - 8, -SCORES - 20),
    ],
)
def test_guardrail_suspends_only_harm_above_the_tolerance(
    goal, control_values, harmless_values, harmful_values
):
    for values, expected in (
        (harmless_values, ("ok", "ship")),
        (harmful_values, ("breached", "keep_control")),
    ):
        bandit = build_bandit(**goal)
        record_harm(bandit, control_values, values)
        report = bandit.report(START + HOUR)
        assert (report.goals["harm"]["b"].guardrail, report.verdict.action) == expected
        assert (
            report.variants[1].suspended
            == (bandit.weights(START + HOUR)["b"] == 0)
            == (values is harmful_values)
        )


def test_verdict_names_the_guardrail_whose_window_is_open():
    bandit = build_bandit()
    record_harm(bandit, [], [1] * 200)  # The control's events may only be slower.
    report = bandit.report(START + HOUR / 2)
    assert not report.variants[1].suspended
    assert (report.verdict.action, report.verdict.waiting_for_guardrails) == ("wait", ["harm"])
    assert report.verdict.days_remaining == pytest.approx(1 / 48, rel=0.01)
    assert "the guardrail harm is waiting for its window to close" in report.verdict.summary


def test_advice_to_ship_is_withdrawn_when_the_estimated_harm_exceeds_the_tolerance():
    bandit = build_bandit("thompson")
    record_harm(bandit, [1] * 40, [1] * 40)
    assert bandit.report(START + HOUR).verdict.action == "ship"
    assert bandit.weights(START + HOUR)["a"] < 0.05
    record_harm(bandit, [], [1] * 15)
    verdict = bandit.report(START + HOUR).verdict
    assert (verdict.action, verdict.days_remaining) == ("wait", None)
    assert bandit.weights(START + HOUR)["a"] == pytest.approx(0.25)


def test_suspension_follows_the_window_within_seconds_while_traffic_continues():
    bandit = build_bandit()
    incident_at = START + 20 * 24 * HOUR + 1_000
    for at in np.arange(incident_at, incident_at + HOUR, 60):
        bandit.record_decisions({"a": 100, "b": 100}, at, probabilities={"a": 0.5, "b": 0.5})
    bandit.record_rewards("b", [1] * 100, at=incident_at, goal="harm")
    assert bandit.weights(incident_at + HOUR - 1)["b"] == 0.5
    assert bandit.weights(incident_at + HOUR + 10)["b"] == 0
    bandit.resume_variant("b", incident_at + HOUR + 20)
    assert bandit.weights(incident_at + 2 * HOUR)["b"] == 0.5


def test_guardrail_ignores_a_higher_rate_while_a_variant_had_more_traffic():
    bandit = build_bandit()
    for day, counts, rate in ((1, {"a": 9_000, "b": 1_000}, 0.01), (2, {"a": 1_000, "b": 9_000}, 0.1)):
        at = START + day * 24 * HOUR
        bandit.record_decisions(counts, at, probabilities={name: n / 10_000 for name, n in counts.items()})
        for variant, count in counts.items():
            bandit.record_rewards(variant, [1] * round(count * rate), at=at, goal="harm")
    row = bandit.report(START + 3 * 24 * HOUR).goals["harm"]["b"]
    assert row.guardrail == "ok"
    assert row.lift == pytest.approx(0, abs=0.03)


def test_simulator_suspends_the_best_converter_when_it_is_harmful():
    run = play(replace(PRESETS["guardrail"].world, steps=20, visitors=20_000), "thompson", looks=2)
    assert [(item.variant, item.wrong) for item in run.suspensions] == [("D", False)]
    assert run.decisions[-1, 3] == 0
    assert run.looks[-1].goals_covered == 1
    with pytest.raises(ValueError, match="'errors' must have a rate for each of 2 variants"):
        World((0.1, 0.2), goals=[WorldGoal("errors", (0.1,))])


MINIMIZED_WORLD = World((0.3, 0.1, 0.4), direction="minimize", visitors=6_000, steps=15, window=60)


@pytest.mark.parametrize(
    "policy", ["thompson", "learn", "epsilon_adaptive", "ucb", "probability_matching", "ppo"]
)
def test_policy_prefers_the_lowest_rate_when_conversions_are_minimized(policy):
    run = play(MINIMIZED_WORLD, policy, looks=1)
    assert run.decisions[-3:].sum(axis=0).argmax() == 1
    [look] = run.looks
    assert not look.wrong
    if policy == "thompson":
        assert (look.action, look.variant) == ("ship", "B")
        assert look.lifts[1] < -0.4
        assert 0 < look.gain_interval[0] < look.true_gain < look.gain_interval[1]


def test_silence_is_no_fault_when_the_minimized_event_has_been_eliminated():
    bandit = Bandit(["a", "b"], reward={"direction": "minimize", "window": 60})
    bandit.record_decisions({"a": 1_000, "b": 1_000}, START)
    bandit.record_rewards("a", [1] * 200, at=START)
    bandit.record_decisions({"a": 10, "b": 2_000}, START + HOUR, probabilities={"a": 0.005, "b": 0.995})
    report = bandit.report(START + 2 * HOUR)
    assert (report.health, report.verdict.variant) == ([], "b")


def test_guardrail_time_is_the_close_of_the_next_period_when_the_window_is_long():
    window = 7 * 24 * HOUR
    bandit = build_bandit(window=window)
    for offset in (10, 600):
        bandit.record_decisions({"a": 10, "b": 10}, START + offset, probabilities={"a": 0.5, "b": 0.5})
    now = START + window + 5
    assert bandit._history.get_learner(now).compute_next_guardrail_time(now) - now <= 10


def test_suspension_follows_the_window_within_seconds_when_there_are_segments():
    guardrail = {"id": "harm", "direction": "minimize", "window": HOUR, "guardrail": 0.1}
    bandit = Bandit(["a", "b"], "fixed", {"other_goals": [guardrail]}, {"country": list("stuvwxy")})
    incident_at = START + 20 * 24 * HOUR
    for at in (START, *np.arange(incident_at, incident_at + HOUR, 60)):
        bandit.record_decisions({"a": 100, "b": 100}, at, probabilities={"a": 0.5, "b": 0.5})
    bandit.record_rewards("b", [1] * 100, at=incident_at, goal="harm")
    assert bandit.weights(incident_at + HOUR + 10)["b"] == 0


def test_verdict_names_the_guardrail_that_closes_after_the_primary_window():
    guardrail = {"id": "harm", "direction": "minimize", "window": 30 * 24 * HOUR, "guardrail": 0.1}
    bandit = Bandit(["a", "b"], "fixed", {"window": 24 * HOUR, "other_goals": [guardrail]})
    bandit.record_decisions({"a": 2_000, "b": 2_000}, START)
    for variant, count in (("a", 100), ("b", 400)):
        bandit.record_rewards(variant, [1] * count, at=START)
    verdict = bandit.report(START + HOUR).verdict
    assert (verdict.waiting_for_guardrails, round(verdict.days_remaining)) == (["harm"], 30)
    assert "b leads, but the guardrail harm is waiting" in verdict.summary


def test_summary_advises_an_action_when_a_resumed_leader_breaches_a_guardrail():
    bandit = build_bandit()
    record_harm(bandit, [1] * 40, [1] * 120)
    bandit.resume_variant("b", START + HOUR)
    summary = bandit.report(START + HOUR).verdict.summary
    assert "it breaches the guardrail harm; retire b, or raise the tolerance" in summary


@pytest.mark.parametrize(
    ("other_bucket_count", "other_event_count", "flood_variant", "is_flood_open", "expected_status"),
    [
        (20, 40, "b", False, "ok"),
        (20, 52, "b", False, "undecided"),
        (20, 52, "b", True, "undecided"),
        (20, 120, "b", False, "breached"),
        (1, 40, "b", False, "undecided"),
        (20, 120, "a", False, "undecided"),
        (20, 40, "a", True, "ok"),
    ],
)
def test_guardrail_discounts_a_dominant_client_only_when_other_clients_report(
    other_bucket_count, other_event_count, flood_variant, is_flood_open, expected_status
):
    bandit, now = build_bandit(source="browser"), START + 2 * HOUR
    design = bandit._history.design  # `Bandit` has no clients, so its own design gains a suspension.
    bandit.record_decisions({"a": 500, "b": 500}, now, probabilities={"a": 0.5, "b": 0.5})
    record_harm(bandit, [1] * 40, [1] * other_event_count)
    bandit.record_rewards(flood_variant, [1] * 200, at=now if is_flood_open else START, goal="harm")
    clients = ClientCounts()
    clients.add_events("harm", "ab".index(flood_variant), bucket=63, count=200)
    for index in range(other_event_count):
        clients.add_events("harm", 1, index % other_bucket_count)
    evidence = bandit._history.get_learner(now).goals.find_evidence("harm")
    periods = evidence.load_evidence().compute_period_statistics()
    result = assess_guardrail(design, evidence.goal, periods, clients, now)
    assert result.variants[1].status == expected_status


def test_refund_goal_is_refused_when_no_goal_takes_orders():
    refund_goal = {"id": "returns", "type": "refund"}
    with pytest.raises(ValueError, match="'returns': type refund requires a goal of type amount or binary"):
        Bandit(["a", "b"], reward={"type": "score", "other_goals": [refund_goal]})
    bandit = Bandit(["a", "b"], reward={"type": "score", "other_goals": [refund_goal, "sales"]})
    assert bandit.reward.has_refund_goal
