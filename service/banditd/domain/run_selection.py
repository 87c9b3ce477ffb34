"""Choose the one run of an experiment in which a reward is evaluated."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from banditd.domain.reward_rules import (
    BEFORE_DECISION,
    DUPLICATE_EVENT_ID,
    NO_DECISION,
    RewardCandidate,
    RewardOutcome,
)
from banditd.domain.runs import are_runs_of_one_experiment

_OUTCOME_RANKS = {DUPLICATE_EVENT_ID: 1, BEFORE_DECISION: -1, NO_DECISION: -2}


def spans_several_runs(candidates: Sequence[RewardCandidate]) -> bool:
    """The candidates of one experiment are adjacent, with its oldest run first."""
    return len(candidates) > 1 and any(
        are_runs_of_one_experiment(first.experiment_key, second.experiment_key)
        for first, second in pairwise(candidates)
    )


def select_runs(
    candidates: Sequence[RewardCandidate], evaluate: Callable[[RewardCandidate], RewardOutcome]
) -> set[int]:
    """Return the key of one run for each experiment. `evaluate` must have no side effects.

    That is the latest run that has counted the event, or else the latest that had enrolled the unit when the
    event occurred. If that run's candidate is a veto, the experiment has no key in the result.
    """
    groups: list[list[RewardCandidate]] = []
    for candidate in candidates:
        if groups and are_runs_of_one_experiment(groups[-1][0].experiment_key, candidate.experiment_key):
            groups[-1].append(candidate)
        else:
            groups.append([candidate])

    def rank_candidate(candidate: RewardCandidate) -> tuple[int, int]:
        # A rejection would hide that the event occurred before the decision, and a veto has counted no event.
        event_id = None if candidate.is_veto else candidate.event_id
        outcome = evaluate(candidate._replace(rejection_reason=None, event_id=event_id))
        return _OUTCOME_RANKS.get(outcome, 0), candidate.experiment_key

    selected = (max(group, key=rank_candidate) for group in groups)
    return {candidate.experiment_key for candidate in selected if not candidate.is_veto}
