"""The experiments' results in the Prometheus text format.

A scrape can have tens of thousands of samples. prometheus-client would hold the GIL for about 0.1 seconds to
format them, even on another thread. This module formats them itself, and yields to the event loop every
millisecond.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import orjson

from banditd.runtime.clock import get_time

TIME_SLICE_SECONDS = 0.001
PAUSE_SECONDS = 0.001

_HELP_BY_FAMILY = {
    "decisions_total": "Decisions.",
    "conversions_total": "Decisions with a positive reward.",
    "net_reward": "The sum of rewards, less refunds.",
    "q_value": "The unadjusted mean reward.",
    "weight": "The share of new units that the variant gets now.",
    "estimate": "The mean reward, corrected for delay and drift.",
    "estimate_low": "The lower end of the estimate's 95% interval.",
    "estimate_high": "The upper end of the estimate's 95% interval.",
    "lift": "The estimate relative to the control's: 0.1 is 10% higher.",
    "lift_low": "The lower end of the lift's 95% interval.",
    "lift_high": "The upper end of the lift's 95% interval.",
    "probability_best": "The posterior probability that the variant is the best.",
    "expected_loss": "The reward per decision risked by serving only this variant.",
    "variant_suspended": "1 for each variant that a guardrail has suspended.",
    "goal_conversions": "Decisions with a positive reward for a secondary goal.",
    "goal_estimate": "The mean reward for a secondary goal, corrected for delay and drift.",
    "goal_estimate_low": "The lower end of that estimate's 95% interval.",
    "goal_estimate_high": "The upper end of that estimate's 95% interval.",
    "goal_lift": "That estimate relative to the control's: 0.1 is 10% higher.",
    "goal_lift_low": "The lower end of that lift's 95% interval.",
    "goal_lift_high": "The upper end of that lift's 95% interval.",
    "guardrail": "1, labelled with a guardrail's status for the variant.",
    "epsilon": "The share of traffic that explores.",
    "gain": "The estimated reward gained over serving only the control.",
    "gain_low": "The lower end of the gain's 95% interval.",
    "gain_high": "The upper end of the gain's 95% interval.",
    "pending_decisions": "Decisions still inside their reward window.",
    "weights_staleness_seconds": "The age of the weights if newer evidence is waiting, or else 0.",
    "experiment_info": "1, labelled with the state and the policy.",
    "verdict": "1, labelled with the verdict.",
    "advice": "1, labelled with the verdict's action and its variant.",
    "days_remaining": "The estimated days until a verdict. Absent if none is awaited or in sight.",
    "challenger": "1 for the variant whose lift the verdict states.",
    "beats_control": "1 for each variant that is proven better than the control.",
    "health_warning": "1 for each check that fails.",
    "health_affects_result": "1 for each failing check that could change the result.",
    "rewards_total": "Rewards processed, by outcome.",
}

type Sample = tuple[str, str, float | None]
"""The family name, the formatted labels that follow `experiment`, and the value. None omits the sample."""


async def format_experiment_metrics(reports: Sequence[Any], variant_stats: Sequence[Any]) -> bytes:
    """Format the two row sets that `ResultQueries.get_overview` returns."""
    now = get_time()
    rows_by_experiment: dict[int, list[Any]] = defaultdict(list)
    for row in variant_stats:
        rows_by_experiment[row.experiment].append(row)
    lines = {family: [_format_header(family)] for family in _HELP_BY_FAMILY}
    pause_at = 0.0
    for experiment_key, report, reported_at, has_newer_evidence in reports:
        if time.perf_counter() > pause_at:
            await asyncio.sleep(PAUSE_SECONDS)
            pause_at = time.perf_counter() + TIME_SLICE_SECONDS
        stats = orjson.loads(report)
        experiment = _quote_label_value(stats["experiment"])
        staleness_seconds = abs(now - reported_at) if has_newer_evidence else 0.0
        samples = (
            *_build_count_samples(rows_by_experiment[experiment_key]),
            *_build_estimate_samples(stats),
            *_build_goal_samples(stats),
            *_build_advice_samples(stats),
            *_build_experiment_samples(stats, staleness_seconds),
        )
        for family, labels, value in samples:
            if value is not None:
                lines[family].append(f"banditd_{family}{{experiment={experiment}{labels}}} {value}\n")
    return b"".join("".join(family).encode() for family in lines.values())


def _build_count_samples(rows: Sequence[Any]) -> Iterator[Sample]:
    """Counts and Q values come from `variant_stats`, which is updated sooner than the model's report."""
    for *_, variant, count, conversions, reward_sum, q in rows:
        labels = f",variant={_quote_label_value(variant)}"
        yield "decisions_total", labels, count
        yield "conversions_total", labels, conversions
        yield "net_reward", labels, reward_sum
        yield "q_value", labels, q


def _build_estimate_samples(stats: Mapping[str, Any]) -> Iterator[Sample]:
    for variant in stats["variants"]:
        labels = f",variant={_quote_label_value(variant['id'])}"
        for family in ("weight", "estimate", "lift", "probability_best", "expected_loss"):
            yield family, labels, variant[family]
        yield from _build_interval_samples("", labels, variant)
        if variant.get("suspended") and not variant["retired"]:
            yield "variant_suspended", labels, 1


def _build_goal_samples(stats: Mapping[str, Any]) -> Iterator[Sample]:
    """A summary has only declared goals, so no reward can add a series."""
    for goal, by_variant in stats["goals"].items():
        for index, (variant_id, row) in enumerate(by_variant.items()):
            labels = f",goal={_quote_label_value(goal)},variant={_quote_label_value(variant_id)}"
            for field in ("conversions", "estimate", "lift"):
                yield f"goal_{field}", labels, row[field]
            yield from _build_interval_samples("goal_", labels, row)
            if row["guardrail"] and index:
                yield "guardrail", f'{labels},status="{row["guardrail"]}"', 1


def _build_interval_samples(prefix: str, labels: str, row: Mapping[str, Any]) -> Iterator[Sample]:
    for family, interval in (("estimate", row["interval"]), ("lift", row["lift_interval"])):
        if interval:
            yield f"{prefix}{family}_low", labels, interval[0]
            yield f"{prefix}{family}_high", labels, interval[1]


def _build_advice_samples(stats: Mapping[str, Any]) -> Iterator[Sample]:
    verdict = stats["verdict"]
    if "action" not in verdict:  # A worker of format 1 wrote this report during an upgrade.
        return
    yield "advice", f',action="{verdict["action"]}",variant={_quote_label_value(verdict["variant"] or "")}', 1
    yield "days_remaining", "", verdict["days_remaining"]
    for variant_id in verdict["beats_control"]:
        yield "beats_control", f",variant={_quote_label_value(variant_id)}", 1
    for variant in stats["variants"]:
        if variant["id"] == verdict.get("challenger"):
            lift_label = "provisional" if variant["lift_provisional"] else ""
            yield "challenger", f',variant={_quote_label_value(variant["id"])},lift="{lift_label}"', 1


def _build_experiment_samples(stats: Mapping[str, Any], staleness_seconds: float) -> Iterator[Sample]:
    verdict = stats["verdict"]
    yield "epsilon", "", stats["epsilon"]
    if gain_interval := stats.get("gain_interval"):  # A report of format 1 has another gain, and no interval.
        yield "gain", "", stats["gain"]
        yield "gain_low", "", gain_interval[0]
        yield "gain_high", "", gain_interval[1]
    yield "pending_decisions", "", stats["pending"]
    yield "weights_staleness_seconds", "", staleness_seconds
    yield "experiment_info", f',state="{stats["state"]}",policy="{stats["policy"]}"', 1
    yield "verdict", f',state="{verdict["state"]}",winner={_quote_label_value(verdict["winner"] or "")}', 1
    for code in {check["code"] for check in stats["health"]}:
        yield "health_warning", f',check="{code}"', 1
    for code in {check["code"] for check in stats["health"] if check.get("affects_result", True)}:
        yield "health_affects_result", f',check="{code}"', 1
    for status, count in stats["outcomes"].items():
        yield "rewards_total", f',status="{status}"', count


def _format_header(family: str) -> str:
    metric_type = "counter" if family.endswith("_total") else "gauge"
    return f"# HELP banditd_{family} {_HELP_BY_FAMILY[family]}\n# TYPE banditd_{family} {metric_type}\n"


def _quote_label_value(name: str) -> str:
    """JSON quoting equals Prometheus quoting here, because names contain no control characters."""
    return orjson.dumps(name).decode()
