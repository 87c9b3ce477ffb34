"""Find a UUID's decision in an experiment from banditd 0.1, which hashed each id as it was spelled."""

from collections.abc import Sequence

from banditd.database.backends.base import Database
from banditd.database.decisions import find_decisions
from banditd.domain.assignment import get_decision_id
from banditd.engine.decisions.choice import Choice


async def select_stored_spellings(database: Database, choices: Sequence[Choice]) -> None:
    """Point each choice at the first of its unit's possible decisions that exists, or else at the normal id.

    New decisions are inserted only under the normal id, so no concurrent request can outdate the answer.
    """
    lookups: list[tuple[Choice, str]] = []
    for choice in choices:
        if choice.experiment.has_case_sensitive_ids:
            row_ids = choice.experiment.list_decision_ids(choice.visit.unit_id)
            if len(row_ids) > 1 and choice.row_id in row_ids:
                lookups += ((choice, row_id) for row_id in reversed(row_ids))
    if lookups:
        stored = await find_decisions(
            database, [(choice.experiment.key, row_id) for choice, row_id in lookups]
        )
        for choice, _ in lookups:
            choice.set_row_id(get_decision_id(choice.unit_hash))
        for (choice, row_id), decision in zip(lookups, stored, strict=True):
            if decision:
                choice.set_row_id(row_id)
