"""Linking withholds only the advice that it could explain."""

import pytest

from tests.learning.histories import DAY, START, add_traffic, build_learner


def build_report(conversions, moves=(), two_variant_people=0):
    """`moves` has (credited variant, later variant, conversion count)."""
    learner = add_traffic(build_learner(), [50_000, 50_000], conversions)
    links = learner.activity.links
    links.two_variant_people = links.later_decisions = two_variant_people
    for credited, later, count in moves:
        for _ in range(count):
            links.add_conversion(credited, later)
    report = learner.build_report(START + DAY)
    assert (learner.conclusion is None) == (report.verdict.action == "wait")
    return report.verdict.action, [(check.code, check.affects_result) for check in report.health]


@pytest.mark.parametrize(
    ("conversions", "moves", "expected"),
    [
        ([2_350, 2_650], [], ("ship", [])),
        ([2_350, 2_650], [(1, 0, 200), (0, 1, 200), (1, 1, 900)], ("ship", [])),
        ([2_350, 2_650], [(1, 0, 250), (0, 1, 100)], ("wait", [("linking_bias", True)])),
        ([2_350, 2_650], [(1, None, 500), (0, None, 200)], ("wait", [("linking_bias", True)])),
        ([2_000, 3_000], [(1, 0, 250), (0, 1, 100)], ("ship", [("linking_bias", False)])),
        ([2_650, 2_350], [(0, 1, 400), (1, 0, 100)], ("keep_control", [("linking_bias", True)])),
    ],
)
def test_advice_depends_on_the_net_conversions_from_other_devices(conversions, moves, expected):
    assert build_report(conversions, moves) == expected


@pytest.mark.parametrize(("people", "expected"), [(5_000, []), (30_000, [("mixed_exposure", True)])])
def test_keeping_the_control_is_in_doubt_when_many_people_saw_two_variants(people, expected):
    assert build_report([10_000, 10_000], two_variant_people=people) == ("keep_control", expected)
