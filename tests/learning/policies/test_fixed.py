import pytest

from banditd import Bandit


@pytest.mark.parametrize("weights", [[1, 3], {"b": 0.75, "a": 0.25}])
def test_weights_ignore_rewards(weights):
    bandit = Bandit(["a", "b"], {"type": "fixed", "weights": weights})
    bandit.record_decisions({"a": 100, "b": 300}, at=0)
    bandit.record_rewards("a", [1] * 90, at=0)
    assert bandit.weights(at=1) == {"a": 0.25, "b": 0.75}


def test_added_variant_gets_mean_share():
    bandit = Bandit(["a", "b"], {"type": "fixed", "weights": [1, 3]})
    bandit.add_variant("c", at=0)
    assert bandit.weights(at=1) == pytest.approx({"a": 1 / 6, "b": 1 / 2, "c": 1 / 3})


def test_control_gets_all_weight_when_only_weighted_variant_is_retired():
    bandit = Bandit(["a", "b", "c"], {"type": "fixed", "weights": [0, 1, 0]})
    bandit.retire_variant("b", at=0)
    assert bandit.weights(at=1) == {"a": 1, "b": 0, "c": 0}
