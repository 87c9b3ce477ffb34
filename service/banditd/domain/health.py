"""Extract the input of the health checks from deltas."""

from collections import defaultdict
from collections.abc import Sequence
from operator import itemgetter

import numpy as np

from banditd.domain.deltas import ResultDelta
from banditd.domain.experiment import Experiment
from banditd.domain.goals import ORDERS_GOAL
from banditd.learning.health.activity import Activity, SignalCode, SignalRecord


def add_deltas_to_activity(activity: Activity, experiment: Experiment, deltas: Sequence[ResultDelta]) -> None:
    settings = experiment.reward
    signals: list[SignalRecord] = []
    rewards: list[tuple[float, float, float]] = []
    expired: list[tuple[float, int, float]] = []
    times_by_goal: dict[str, list[float]] = defaultdict(list)
    for delta in deltas:
        signals += delta.get("signals", ())
        activity.imported_at = max(activity.imported_at, delta.get("imported_at", 0))
        for two_variant_count, later_count in delta.get("linked_people", ()):
            activity.links.two_variant_people += two_variant_count
            activity.links.later_decisions += later_count
        for conversion in delta.get("cross_device", ()):
            activity.links.add_conversion(*conversion)
        expired += (entry[1:] for entry in delta.get("expired", ()) if entry[0] == settings.goal)
        rewards += ((at, at, 1.0) for at, _ in delta.get("rankings", ()))
        for goal, changes in delta.get("rewards", {}).items():
            if goal == settings.goal:
                rewards += (
                    (decided_at, received_at, after - (before or 0))
                    for decided_at, received_at, _, _, before, after, *_ in changes
                    if before is None or after >= before
                )
            elif changes and goal != ORDERS_GOAL:
                times_by_goal[goal] += map(itemgetter(1), changes)
    for goal, times in times_by_goal.items():
        code: SignalCode = "declared_goal" if settings.has_goal(goal) else "undeclared_goal"
        signals.append((code, goal, len(times), min(times), max(times)))
    if rewards:
        activity.add_rewards(*np.array(rewards, np.float64).T)
    # After the last decision, an ever larger share of the rewards is late, and most match no decision.
    if experiment.state != "running":
        signals = [signal for signal in signals if not signal[0].startswith("unmatched")]
    elif expired:
        activity.add_expired_rewards(*np.array(expired, np.float64).T)
    activity.add_signals(signals)
    if experiment.visibility == "browser":
        activity.signals.pop("hidden_experiment", None)
