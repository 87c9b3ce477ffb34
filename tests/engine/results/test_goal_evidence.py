"""The results of secondary goals do not depend on how their evidence was batched, stored or retracted."""

import random
from datetime import UTC, datetime

import pytest

from banditd.domain.changes import append_variant
from banditd.domain.experiment import Experiment
from banditd.domain.settings import NewExperiment, NewVariant
from banditd.engine.results.aggregates import Aggregates

START, HOUR = 1_800_000_000.0, 3_600
GOALS = [
    "cart",
    {"id": "rating", "type": "score"},
    {"id": "refunded", "type": "refund", "window": 9 * HOUR, "guardrail": 0.5},
    {"id": "error", "direction": "minimize", "window": HOUR, "guardrail": 0.1},
]


def generate_delta(rng, at, variant_count):
    delta = {"decisions": [], "rewards": {}, "refunds": []}
    for _ in range(20):
        decided_at, variant, segment = (
            at + HOUR * rng.random(),
            rng.randrange(variant_count),
            rng.randrange(2),
        )
        delta["decisions"].append((decided_at, variant, segment, 0.5, 1, 0.5))
        for goal in rng.sample(["cart", "rating", "error", "undeclared", None], 2):
            value = rng.uniform(1, 5) if goal in ("cart", "rating") else 1.0
            changes = delta["rewards"].setdefault(goal, []) if goal else delta["refunds"]
            changes.append((decided_at, decided_at + 60, variant, segment, None, value, True, 0.5, None))
    return delta


@pytest.mark.parametrize("reward_type", ["binary", "preference"])
def test_goals_equal_a_recount_after_checkpoints_a_new_variant_and_a_retraction(reward_type):
    rng, reward = random.Random(0), {"type": reward_type, "other_goals": GOALS}
    settings = NewExperiment(id="shop", variants=["a", "b"], reward=reward, context={"device": ["phone"]})
    experiment = Experiment.from_settings(settings, datetime.fromtimestamp(START, UTC))
    stored, deltas = Aggregates(experiment), []
    for hour in range(12):
        at = START + hour * HOUR
        if hour == 6:
            experiment = append_variant(experiment, NewVariant(id="c"), datetime.fromtimestamp(at, UTC))
        stored = Aggregates(experiment, stored.serialize_evidence(), stored.serialize_counters())
        deltas.append(generate_delta(rng, at, len(experiment.variants)))
        stored.add_deltas(deltas[-1:])
    stored.add_deltas([{"retracted": [deltas.pop(8)]}])
    stored = Aggregates(experiment, stored.serialize_evidence(), stored.serialize_counters())
    recounted = Aggregates(experiment)
    recounted.add_deltas(deltas)
    recounted.serialize_evidence()

    actual, expected = (side.build_stats(START + 13 * HOUR).goals for side in (stored, recounted))
    assert list(actual) == ["cart", "rating", "refunded", "error", "undeclared"]
    for goal, by_variant in expected.items():
        for variant, row in by_variant.items():
            assert row.interval is not None
            for field, value in row:
                assert getattr(actual[goal][variant], field) == pytest.approx(value), (goal, variant, field)
