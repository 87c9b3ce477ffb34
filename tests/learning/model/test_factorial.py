from itertools import product

import numpy as np
import pytest

from banditd import Bandit
from banditd.simulation import World, simulate

FACTORS = {"headline": ["a", "b", "c"], "image": ["x", "y", "z"]}
COMBINATIONS = ["|".join(levels) for levels in product(*FACTORS.values())]
LATER = 30 * 86_400


def record_rates(bandit, rates, decision_count=5000):
    bandit.record_decisions(dict.fromkeys(rates, decision_count), at=0)
    for variant, rate in rates.items():
        bandit.record_rewards(variant, [1] * round(rate * decision_count), at=1, decided_at=0)


def compute_additive_rate(variant):
    return 0.05 * {"b": 1.4}.get(variant[0], 1) * {"y": 1.3}.get(variant[2], 1)


@pytest.mark.parametrize("reward_type", ["binary", "score", "preference"])
def test_combinations_get_equal_weights_without_data(reward_type):
    weights = Bandit(factors=FACTORS, reward={"type": reward_type}).weights(at=0)
    assert list(weights.values()) == pytest.approx([1 / 9] * 9, rel=1e-3)


def test_untried_combination_of_the_best_levels_gets_most_traffic():
    bandit = Bandit(factors=FACTORS, policy={"type": "thompson", "control_share": 0})
    record_rates(
        bandit, {name: compute_additive_rate(name) for name in COMBINATIONS if name not in ("b|y", "c|z")}
    )

    weights = bandit.weights(at=LATER)

    assert weights["b|y"] > 0.8
    assert weights["c|z"] < 0.01
    assert bandit.get_levels("b|y") == {"headline": "b", "image": "y"}


def test_outstanding_combination_leads_when_its_levels_are_otherwise_poor():
    bandit = Bandit(factors=FACTORS, policy={"type": "thompson", "control_share": 0})
    record_rates(
        bandit, {name: 0.03 if "c" in name or "z" in name else 0.05 for name in COMBINATIONS} | {"c|z": 0.07}
    )

    assert bandit.report(at=LATER).verdict.leader == "c|z"
    assert bandit.weights(at=LATER)["c|z"] > 0.9


@pytest.mark.parametrize(("direction", "leader"), [("maximize", "b"), ("minimize", "c")])
def test_report_gives_each_level_its_lift(direction, leader):
    bandit = Bandit(factors=FACTORS, reward={"direction": direction})
    record_rates(bandit, {name: 0.05 * {"a": 1, "b": 1.4, "c": 0.7}[name[0]] for name in COMBINATIONS})

    headline, image = bandit.report(at=LATER).factors.values()

    assert (headline.leader, headline.matters, image.matters) == (leader, True, False)
    assert [headline.levels[name].lift for name in "bc"] == pytest.approx([0.4, -0.3], abs=0.02)
    assert headline.levels["b"].lift_interval == pytest.approx((0.2, 0.63), abs=0.04)
    assert headline.levels[leader].probability_best > 0.99


def test_rankings_give_each_level_its_lift():
    bandit = Bandit(factors=FACTORS, reward={"type": "preference"})
    for first_image, second_image in list(product("xyz", repeat=2)) * 5:
        bandit.record_rankings([[f"b|{first_image}", f"a|{second_image}"]], at=0)

    headline, image = bandit.report(at=1).factors.values()

    assert (headline.leader, headline.matters, image.matters) == ("b", True, False)
    assert headline.levels["c"].lift is None


def test_added_level_is_explored_with_the_best_other_levels():
    bandit = Bandit(factors=FACTORS, policy={"type": "thompson", "control_share": 0})
    record_rates(bandit, {name: compute_additive_rate(name) for name in COMBINATIONS})

    bandit.add_level("headline", "d", at=LATER)

    weights = bandit.weights(at=LATER)
    assert weights["d|y"] > 0.2 > weights["d|x"] + weights["d|z"]
    assert bandit.report(at=LATER).factors["headline"].levels["d"].lift is None


def test_factors_lower_the_regret_when_effects_are_additive():
    factors = {name: ["a", "b", "c", "d"] for name in ("headline", "image")}
    rates = (0.03 * np.outer([1, 1.3, 0.8, 1.1], [1, 0.8, 1.3, 1.1])).ravel().tolist()

    [shared], [plain] = (
        simulate(World(rates, visitors=60_000, steps=20, factors=levels), ["thompson"], 8, jobs=1)
        for levels in (factors, {})
    )

    assert shared.summary().regret < 0.9 * plain.summary().regret
