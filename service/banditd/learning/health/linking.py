"""Detect that linking could change a verdict, and withhold advice to ship that it could explain.

A linked person's conversion counts for their earliest decision, whereas that of an unlinked person counts for
the decision of the device that it came from. A variant that gets more people to sign in can therefore collect
conversions that it did not cause. Which device a conversion came from is unknown, so the bound used here
assumes that it was always the later one.
"""

from typing import NamedTuple

import numpy as np

from banditd.learning.analysis.report import HealthCheck, LinkingReport, Report, Verdict
from banditd.learning.analysis.summary import SummaryWriter
from banditd.learning.health.impact import can_adjustment_change_leader
from banditd.learning.health.link_activity import LinkActivity
from banditd.learning.knowledge import Knowledge
from banditd.learning.totals import Floats

MIN_HELD_LIFT_SHARE = 0.1
"""Advice is withheld only if linking could explain at least this share of the lift."""
HOLD_INTERVAL_SCALE = 1.5
"""Widens the lift's interval, since the corrected lift is tested again at every report."""
HOLD_Z_SCORE = 0.5
WARNING_Z_SCORE = 3.0
"""It is higher, because a warning is tested at every report, and advice only when it is about to be given."""
MIN_MIXED_SHARE = 0.2
MIN_MIXED_PEOPLE = 20
"""From this share of the decisions, and this number, the people who saw two variants raise a warning."""


class _Bias(NamedTuple):
    """Each field is by variant."""

    net_conversions: Floats
    """The conversions gained from other devices, less those lost."""
    z_scores: Floats
    """How clearly that favours the variant over the control."""
    corrections: Floats
    """The factor that removes it from the ratio of the variant's mean to the control's."""


def apply_linking(report: Report, knowledge: Knowledge, links: LinkActivity, is_new_advice: bool) -> Report:
    """Return `report` with its counts of linked people, and with any warnings about them."""
    if not (links.later_decisions or links.gained_conversions):
        return report
    verdict, checks = report.verdict, _check_mixed_exposure(report, knowledge, links)
    bias = _estimate_bias(knowledge, links)
    if (index := _find_doubtful_winner(report, knowledge, bias)) is not None:
        checks.append(_describe_bias(report, bias, index, affects_result=True))
        summary = SummaryWriter(knowledge, np.zeros(len(report.variants))).explain_linking(index)
        verdict = _build_waiting_verdict(verdict, summary) if is_new_advice else verdict
    elif (z_scores := np.abs(bias.z_scores) * knowledge.active).max() > WARNING_Z_SCORE:
        index = int(z_scores.argmax())
        if verdict.action == "wait":
            affects_result = can_adjustment_change_leader(knowledge, -bias.net_conversions)
        else:
            affects_result = _could_beat_margin(report, knowledge, bias.corrections, 1)
        checks.append(_describe_bias(report, bias, index, affects_result=affects_result))
    linking = LinkingReport(
        two_variant_people=links.two_variant_people, later_decisions=links.later_decisions
    )
    health = sorted([*report.health, *checks], key=lambda check: not check.affects_result)
    return report.model_copy(update={"linking": linking, "health": health, "verdict": verdict})


def _estimate_bias(knowledge: Knowledge, links: LinkActivity) -> _Bias:
    indexes = range(len(knowledge.active))
    gained = np.array([links.gained_conversions[index] for index in indexes], float)
    lost = np.array([links.lost_conversions[index] for index in indexes], float)
    conversions = np.maximum(knowledge.totals.conversions, gained) + 1
    net_shares = (gained - lost) / conversions
    # The standard errors add up, since one conversion can be a gain of one variant and a loss of the other.
    errors = np.sqrt(gained + lost + 1) / conversions
    z_scores = knowledge.reward_sign * (net_shares - net_shares[0]) / (errors + errors[0])
    return _Bias(gained - lost, z_scores, (1 - net_shares) / (1 - net_shares[0]))


def _find_doubtful_winner(report: Report, knowledge: Knowledge, bias: _Bias) -> int | None:
    """Return the index of the variant to ship, if its corrected interval includes no lift."""
    if report.verdict.action != "ship":
        return None
    index = [variant.id for variant in report.variants].index(report.verdict.variant or "")
    variant, correction = report.variants[index], bias.corrections[index]
    if bias.z_scores[index] <= HOLD_Z_SCORE or abs(correction - 1) < MIN_HELD_LIFT_SHARE * abs(
        variant.lift or 0
    ):
        return None
    limits = np.array(variant.lift_interval or (0, 0))
    interval = (1 + limits.mean() + HOLD_INTERVAL_SCALE * (limits - limits.mean())) * correction - 1
    return index if (knowledge.reward_sign * interval).min() <= 0 else None


def _could_beat_margin(report: Report, knowledge: Knowledge, corrections: Floats, lift_scale: float) -> bool:
    """Return whether the advice is to keep the control, and an adjusted interval exceeds the margin."""
    if report.verdict.action != "keep_control":
        return False
    for variant, correction, is_active in zip(report.variants, corrections, knowledge.active, strict=True):
        if is_active and variant.lift_interval:
            interval = np.array(variant.lift_interval)
            adjusted = (knowledge.reward_sign * ((1 + interval * lift_scale) * correction - 1)).max()
            if adjusted > max(report.verdict.margin, (knowledge.reward_sign * interval).max() + 0.01):
                return True
    return False


def _check_mixed_exposure(report: Report, knowledge: Knowledge, links: LinkActivity) -> list[HealthCheck]:
    """A person who saw two variants makes them look more alike. That can hide a lift, but not invent one."""
    share = min(2 * links.two_variant_people / max(report.count, 1), 1)
    if share < MIN_MIXED_SHARE or links.two_variant_people < MIN_MIXED_PEOPLE:
        return []
    message = (
        f"{links.two_variant_people:,} people, with {share:.0%} of the decisions, saw two variants before "
        "their ids were linked, so a true lift may be larger than it looks. Link the ids before you call "
        "choose, or enrol only signed-in users."
    )
    lift_scale = 1 / max(1 - share, 0.01)
    affects_result = _could_beat_margin(report, knowledge, np.ones(len(report.variants)), lift_scale)
    return [HealthCheck(code="mixed_exposure", message=message, affects_result=affects_result)]


def _describe_bias(report: Report, bias: _Bias, index: int, *, affects_result: bool) -> HealthCheck:
    control, variant = report.variants[0].id, report.variants[index].id
    favoured, other = (variant, control) if bias.z_scores[index] > 0 else (control, variant)
    net_counts = (
        f"{bias.net_conversions[index]:+,.0f} for {variant} and {bias.net_conversions[0]:+,.0f} for {control}"
    )
    message = (
        f"Linked people favour {favoured} over {other}. Their conversions count for the variant that they "
        f"saw first, and those from other devices net up to {net_counts}. This happens when a variant "
        "changes how many people sign in. To rule it out, enrol only signed-in users."
    )
    return HealthCheck(code="linking_bias", message=message, affects_result=affects_result)


def _build_waiting_verdict(verdict: Verdict, summary: str) -> Verdict:
    return Verdict(
        state="collecting",
        leader=verdict.leader,
        challenger=verdict.challenger,
        beats_control=[variant for variant in verdict.beats_control if variant != verdict.variant],
        margin=verdict.margin,
        summary=summary,
    )
