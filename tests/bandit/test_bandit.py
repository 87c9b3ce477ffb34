import random
import subprocess
import sys
from collections import Counter
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from banditd import Bandit
from banditd.time_units import DAY_SECONDS, HOUR_SECONDS

NOW = 1_800_000_000.0


def create_bandit_with_rewards(**options):
    """Return a bandit with 2,000 decisions per variant, in which blue converts 2% and orange 6%."""
    bandit = Bandit(["blue", "orange"], **options)
    bandit.record_decisions({"blue": 2_000, "orange": 2_000}, at=NOW)
    bandit.record_rewards("blue", [1] * 40, decided_at=NOW, at=NOW + 1)
    bandit.record_rewards("orange", [1] * 120, decided_at=NOW, at=NOW + 1)
    return bandit


def test_import_loads_no_web_framework_or_scipy():
    code = "import sys; from banditd import Bandit, evaluation; print(*sys.modules)"
    module_names = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout
    assert not {"fastapi", "starlette", "sqlalchemy", "redis", "uvicorn", "scipy"} & set(module_names.split())


def test_weights_shift_within_seconds_with_default_window():
    assert create_bandit_with_rewards().weights(at=NOW + 2)["orange"] > 0.98


def test_weights_stay_uniform_when_there_are_no_rewards():
    bandit = Bandit(["a", "b", "c", "d"])
    bandit.record_decisions({"a": 3_000, "b": 900, "c": 1_100, "d": 0}, at=NOW)
    assert list(bandit.weights(at=NOW + HOUR_SECONDS).values()) == pytest.approx([0.25] * 4)


def test_weights_shift_moderately_after_one_conversion():
    bandit = Bandit(["a", "b"])
    bandit.record_decisions({"a": 30, "b": 30}, at=NOW)
    bandit.record_rewards("b", [1], at=NOW)
    assert 0.5 < bandit.weights(at=NOW)["b"] < 0.75


def test_future_reward_counts_only_from_its_timestamp():
    bandit = create_bandit_with_rewards()
    assert bandit.weights(at=NOW + 0.5) == {"blue": 0.5, "orange": 0.5}
    later_weights = bandit.weights(at=NOW + DAY_SECONDS)
    assert bandit.report(at=NOW + 0.5).variants[1].conversions == 0
    assert bandit.report(at=NOW - 1).count == 0
    assert bandit.weights(at=NOW + DAY_SECONDS) == later_weights


@pytest.mark.parametrize("policy", ["thompson", "learn", "gradient", "ppo", "satisficing"])
def test_queries_at_other_times_do_not_change_weights(policy):
    def compute_final_weights(query_other_times):
        rng = np.random.default_rng(0)
        bandit = Bandit(["a", "b"], policy)
        for now in NOW + HOUR_SECONDS * np.arange(8):
            if query_other_times:
                bandit.weights(at=now + DAY_SECONDS)
                bandit.weights(at=now - 3 * HOUR_SECONDS)
            bandit.record_decisions({"a": 300, "b": 300}, at=now)
            for variant, count in (("a", 10), ("b", 14)):
                bandit.record_rewards(variant, [1] * count, now, now + rng.exponential(HOUR_SECONDS, count))
        return bandit.weights(at=NOW + DAY_SECONDS)

    assert compute_final_weights(query_other_times=True) == pytest.approx(
        compute_final_weights(query_other_times=False), abs=1e-6
    )


def test_datetimes_and_unix_seconds_give_equal_reports():
    start = datetime.fromtimestamp(NOW, UTC)
    bandit = Bandit(["blue", "orange"])
    bandit.record_decisions({"blue": 2_000, "orange": 2_000}, at=start)
    bandit.record_rewards("blue", np.ones(40), [start] * 40, start + timedelta(seconds=1))
    bandit.record_rewards("orange", np.ones(120), start, np.full(120, NOW + 1))
    assert bandit.report(at=start + timedelta(days=1)) == create_bandit_with_rewards().report(
        at=NOW + DAY_SECONDS
    )


def test_rewards_outside_window_are_dropped():
    bandit = Bandit(["a"], reward={"window": "PT1H"})
    bandit.record_decisions({"a": 10}, at=NOW)
    bandit.record_rewards("a", [1] * 4, NOW, [NOW - 61, NOW - 59, NOW + HOUR_SECONDS, NOW + HOUR_SECONDS + 1])
    assert bandit.report(at=NOW + DAY_SECONDS).variants[0].conversions == 2


def test_variant_changes_take_effect_at_their_timestamps():
    bandit = create_bandit_with_rewards()
    bandit.add_variant("green", at=NOW + 10)
    bandit.retire_variant("orange", at=NOW + 20)
    assert list(bandit.weights(at=NOW + 5)) == ["blue", "orange"]
    assert min(bandit.weights(at=NOW + 15).values()) > 0
    orange = bandit.report(at=NOW + 25).variants[1]
    assert (orange.weight, orange.retired, orange.conversions) == (0, True, 120)


def test_choose_converges_and_records_correct_probabilities():
    bandit = Bandit(["a", "b"], seed=1)
    rng = np.random.default_rng(1)
    decision_counts = Counter()
    for _ in range(2_000):
        variant = bandit.choose(at=NOW)
        decision_counts[variant] += 1
        bandit.record_rewards(variant, [rng.random() < {"a": 0.1, "b": 0.3}[variant]], at=NOW)
    report = bandit.report(at=NOW)
    assert decision_counts["b"] == report.variants[1].count > 1_800
    assert report.health == []


def test_batch_recorded_per_segment_uses_last_returned_weights():
    bandit = Bandit(["a", "b"], context={"device": ["phone", "desktop"]})
    bandit.weights(at=NOW)
    for context in ({"device": "phone"}, {"device": "desktop"}):
        bandit.record_decisions({"a": 1_000, "b": 1_000}, NOW + 1, context)
        bandit.record_rewards("a", [1] * 100, at=NOW + 1, context=context)
    assert bandit.report(at=NOW + 2).health == []


def test_reward_is_rejected_when_context_differs_from_decision():
    bandit = Bandit(["a"], context={"device": ["phone"]})
    bandit.choose(context={"device": "phone"})
    with pytest.raises(ValueError, match=r"more rewards than decisions.*'device': 'other'"):
        bandit.record_rewards("a", [1])


def test_rankings_update_weights_and_produce_winner():
    bandit = Bandit(["a", "b", "c"], reward={"type": "preference"})
    bandit.record_rankings([["c", "a", "b"]] * 150 + [["a", "c"]] * 20, at=NOW)
    report = bandit.report(at=NOW)
    assert bandit.weights(at=NOW)["c"] > 0.98
    assert report.verdict.winner == "c"
    assert report.variants[2].interval[0] < report.variants[2].q < report.variants[2].interval[1]


@pytest.mark.parametrize(
    ("invalid_call", "expected_message"),
    [
        (lambda bandit: Bandit([]), "one or more unique, non-empty names"),
        (lambda bandit: Bandit(["a", "a"]), "unique, non-empty names"),
        (lambda bandit: Bandit("ab"), "variants"),
        (lambda bandit: Bandit(["a"], policy={"type": "magic"}), "magic"),
        (lambda bandit: Bandit(["a"], policy={"type": "thompson", "speed": 1}), "speed"),
        (lambda bandit: Bandit(["a"], policy={"type": "thompson", "horizon": "soon"}), "ISO 8601"),
        (lambda bandit: Bandit(["a", "b"], policy={"type": "fixed", "weights": [1]}), "each variant: a, b"),
        (lambda bandit: Bandit(["a"], reward={"window": 0}), "reward.window"),
        (
            lambda bandit: Bandit(["a"], context={name: list("0123456789") for name in "xyz"}),
            "1,331 segments",
        ),
        (lambda bandit: Bandit(["a"], context={name: ["v"] for name in "abcdefg"}), "at most 6 attributes"),
        (
            lambda bandit: Bandit(
                list(map(str, range(21))), context={name: list("123456789") for name in "xyz"}
            ),
            "21,000",
        ),
        (lambda bandit: bandit.record_decisions({"blue": 1, "red": 1}), "unknown variant 'red'"),
        (lambda bandit: bandit.record_decisions({"blue": 1, "orange": -1}), "must be an integer"),
        (lambda bandit: bandit.record_decisions({"blue": 1.5}), "must be an integer"),
        (lambda bandit: bandit.record_decisions({"blue": 1}, probabilities={"blue": 0}), "above 0"),
        (lambda bandit: bandit.record_rewards("blue", [1, 2], at=NOW), "0 or 1"),
        (
            lambda bandit: bandit.record_rewards("blue", [1] * 1_961, at=NOW),
            "1,961 values for 'blue', which has 1,960",
        ),
        (lambda bandit: bandit.record_rewards("blue", 1), "list of numbers"),
        (lambda bandit: bandit.record_rewards("blue", [1, 1], at=[NOW]), "1 times for 2 values"),
        (lambda bandit: bandit.record_rankings([["blue", "orange"]]), "type preference"),
        (lambda bandit: Bandit(["a"], reward={"type": "amount"}).record_rewards("a", [-1]), "between 0"),
        (lambda bandit: Bandit(["a"], reward={"type": "score"}).record_rewards("a", [np.nan]), "nan"),
        (lambda bandit: bandit.weights(at="today"), "datetime or Unix seconds"),
        (lambda bandit: bandit.weights(at=NOW * 1_000), "datetime or Unix seconds"),
        (lambda bandit: bandit.add_variant("blue"), "unique, non-empty name"),
        (lambda bandit: bandit.retire_variant("blue"), "control"),
    ],
)
def test_invalid_call_raises_value_error_and_records_nothing(invalid_call, expected_message):
    bandit = create_bandit_with_rewards()
    with pytest.raises(ValueError, match=expected_message):
        invalid_call(bandit)
    assert [(variant.count, variant.conversions) for variant in bandit.report(at=2 * NOW).variants] == [
        (2_000, 40),
        (2_000, 120),
    ]


EXTREME_VALUES = {
    "binary": [0, 1],
    "amount": [0, 1e-300, 0.01, 20, 1e12],
    "score": [-1e12, -3, 0, 1e-300, 7, 1e12],
}


def test_report_is_finite_when_order_values_are_extreme():
    bandit = Bandit(["a", "b"], reward={"type": "amount"})
    bandit.record_decisions({"a": 2}, at=NOW)
    bandit.record_rewards("a", [1e-300, 1e12], at=NOW)
    assert bandit.report(at=NOW).variants[0].q == 5e11


def test_random_histories_give_normalized_weights_and_finite_reports():
    for seed in range(250):
        assert_random_history_is_valid(random.Random(seed))


def assert_random_history_is_valid(rng):
    def choose_one(*options):
        return rng.choice(options)

    reward_type = choose_one(*EXTREME_VALUES)
    variant_ids = list("abcde"[: choose_one(1, 2, 5)])
    policy = choose_one("thompson", "learn", {"type": "thompson", "half_life": 1, "horizon": 100})
    context = choose_one(None, {"device": ["phone"], "country": ["de", "fr"]})
    bandit = Bandit(
        variant_ids, policy, {"type": reward_type, "window": choose_one(1, 7 * DAY_SECONDS)}, context
    )
    for _ in range(choose_one(0, 1, 3, 8)):
        variant = choose_one(*variant_ids)
        at = NOW + choose_one(0, 0.3, HOUR_SECONDS, 400 * DAY_SECONDS)
        unit_context = choose_one(None, {"device": "phone"})
        count = choose_one(0, 1, 50, 10**9)
        # `decided_at` may differ from the decisions' time, so a period can have more rewards than decisions.
        bandit.record_decisions(
            {variant: count}, choose_one(at, NOW + 600 * DAY_SECONDS), unit_context, {variant: 0.5}
        )
        values = [choose_one(*EXTREME_VALUES[reward_type])] * min(choose_one(0, 1, 50), count)
        bandit.record_rewards(variant, values, at, at + choose_one(0, DAY_SECONDS), unit_context)
    at = NOW + choose_one(0, HOUR_SECONDS, 500 * DAY_SECONDS)
    weights = list(bandit.weights(at).values())
    report = bandit.report(at)
    assert min(weights) > 0
    assert sum(weights) == pytest.approx(1)
    if all(variant.served_with_control for variant in report.variants):
        assert sum(variant.probability_best for variant in report.variants) == pytest.approx(1)
    for variant in report.variants:
        assert not variant.interval or variant.interval[0] <= variant.estimate <= variant.interval[1]
