"""The explanations of estimates that differ from the plain mean."""

import pytest

from banditd.learning.policies import Thompson
from tests.learning.histories import DAY, HOUR, START, add_traffic, build_learner

END = START + 100 * DAY


def get_note_codes(learner, at=END):
    return [[note.code for note in variant.notes] for variant in learner.build_report(at).variants]


def test_estimate_near_plain_mean_has_no_note():
    assert get_note_codes(add_traffic(build_learner(), (50_000, 50_000), (1_500, 3_000))) == [[], []]


def test_note_names_shrinkage_when_difference_could_be_chance():
    assert get_note_codes(add_traffic(build_learner(), (1_000, 1_000), (30, 40))) == [["shrinkage"]] * 2


def test_note_names_pending_rewards():
    learner = add_traffic(build_learner(window=7 * DAY), (50_000, 50_000), (1_500, 3_000), lag=2 * DAY)
    add_traffic(learner, (50_000, 50_000), (0, 0), at=START + 10 * DAY)
    assert get_note_codes(learner, START + 10.5 * DAY) == [["rewards_pending"]] * 2


def test_note_names_drift_when_weights_moved_during_sale():
    learner = add_traffic(build_learner(), (90_000, 10_000), (1_800, 400))
    add_traffic(learner, (10_000, 90_000), (600, 10_800), at=START + DAY)
    assert get_note_codes(learner) == [["drift"]] * 2


def test_note_names_capped_orders_first():
    learner = add_traffic(build_learner(type="amount"), (2_000, 2_000), ([30] * 100, [30] * 50 + [5_000]))
    control_codes, challenger_codes = get_note_codes(learner)
    assert "capped_orders" not in control_codes
    assert challenger_codes[0] == "capped_orders"


def test_variant_has_no_lift_when_never_served_with_control():
    learner = add_traffic(build_learner(), (5_000, 0), (250, 0))
    add_traffic(learner, (0, 5_000), (0, 600), at=START + DAY)
    challenger = learner.build_report(END).variants[1]
    assert (challenger.lift, challenger.lift_interval, challenger.probability_best) == (None, None, None)
    assert challenger.notes[0].code == "no_overlap"


@pytest.mark.parametrize("conversions", [(250, 0), (0, 250), (250, 600)])
@pytest.mark.parametrize("policy", [None, Thompson(half_life=DAY)])
def test_estimate_is_own_mean_when_never_served_with_control(conversions, policy):
    learner = add_traffic(build_learner(2, policy), (5_000, 0), (conversions[0], 0))
    add_traffic(learner, (0, 5_000), (0, conversions[1]), at=START + 90 * DAY)
    for variant in learner.build_report(END).variants:
        assert variant.estimate == pytest.approx(variant.q, rel=0.01)
        assert 0.001 < variant.interval[1] - variant.interval[0] < 0.05


@pytest.mark.parametrize("immediate_count", [0, 1])
def test_estimate_is_plain_mean_when_delay_model_censors_most_conversions(immediate_count):
    learner = add_traffic(build_learner(window=7 * DAY), (300, 300), (0, 30), lag=3 * HOUR)
    add_traffic(learner, (300, 300), (0, immediate_count))
    control, challenger = learner.build_report(START + 3 * HOUR + 1).variants
    assert (challenger.estimate, challenger.interval) == (pytest.approx(challenger.q), None)
    assert control.interval[1] > 0.001


def test_lift_is_provisional_until_first_window_closes():
    learner = add_traffic(build_learner(window=7 * DAY), (1_000, 1_000), (30, 40))
    for day, expected in ((6, [False, True]), (8, [False, False])):
        variants = learner.build_report(START + day * DAY).variants
        assert [variant.lift_provisional for variant in variants] == expected
