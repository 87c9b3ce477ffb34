"""Count the rewards that were sent for an id shortly before a link gave it a decision."""

import math
from collections.abc import Collection
from functools import partial
from itertools import batched, chain

from banditd.database import unmatched_rewards
from banditd.database.backends.base import Database
from banditd.database.linked_decisions import find_person_accounts
from banditd.database.rewards import commit_reward_events
from banditd.runtime.clock import get_time

RETENTION_SECONDS = 3600
REWARDS_PER_COMMIT = 50
ROWS_PER_DELETION = 1_000


async def replay_unmatched_rewards(database: Database, persons: Collection[str]) -> None:
    """Commit the persons' unmatched rewards again, where a decision preceded them. It is idempotent."""
    rewards = await database.read(partial(unmatched_rewards.list_person_rewards, persons=persons))
    for chunk in batched(rewards, REWARDS_PER_COMMIT, strict=False):
        candidates = [*chain(*chunk)]
        first_decision_times = {
            (candidates[index].experiment_key, candidates[index].unit_digest): min(person.accounts).decided_at
            for index, person in (await find_person_accounts(database, candidates)).items()
        }
        events = [
            [
                candidate
                for candidate in reward
                if first_decision_times.get((candidate.experiment_key, candidate.unit_digest), math.inf)
                <= candidate.received_at
            ]
            for reward in chunk
        ]
        await commit_reward_events(database, [event for event in events if event], has_links=True)


async def delete_expired_rewards(database: Database) -> None:
    delete_chunk = partial(
        unmatched_rewards.delete_expired_rewards,
        received_before=get_time() - RETENTION_SECONDS,
        limit=ROWS_PER_DELETION,
    )
    while await database.write(delete_chunk):
        pass
