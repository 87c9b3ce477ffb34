"""Find the decision of a reward's UUID in an experiment that hashed each id as it was spelled."""

from collections.abc import Sequence

from banditd.database.backends.base import Database
from banditd.database.decisions import find_decisions
from banditd.domain.orders import OrderEvent
from banditd.domain.reward_batch import RewardEvent
from banditd.domain.reward_rules import RewardCandidate


async def select_stored_spellings(database: Database, events: Sequence[RewardEvent]) -> Sequence[RewardEvent]:
    """Return the events, with each candidate pointed at the first of its decision ids that exists."""
    keys = [
        (candidate.experiment_key, decision_id)
        for event in events
        if not isinstance(event, OrderEvent)
        for candidate in event
        if candidate.other_decision_ids
        for decision_id in (candidate.decision_id or "", *candidate.other_decision_ids)
    ]
    if not keys:
        return events
    stored = await find_decisions(database, keys)
    stored_keys = {key for key, decision in zip(keys, stored, strict=True) if decision}

    def redirect_candidate(candidate: RewardCandidate) -> RewardCandidate:
        for decision_id in (candidate.decision_id, *candidate.other_decision_ids):
            if (candidate.experiment_key, decision_id) in stored_keys:
                return candidate._replace(decision_id=decision_id)
        return candidate

    return [
        event if isinstance(event, OrderEvent) else list(map(redirect_candidate, event)) for event in events
    ]
