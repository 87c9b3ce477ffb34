"""Store the reward candidates that matched no decision, since a later link can give their unit one."""

import secrets
from collections.abc import Collection, Sequence

import orjson
from sqlalchemy import Connection, delete, select, tuple_

from banditd.database.tables import unit_links, unmatched_rewards
from banditd.domain.links import list_unmatched_candidates
from banditd.domain.reward_batch import RewardEvent
from banditd.domain.reward_rules import RewardCandidate, RewardOutcome

type UnmatchedRow = tuple[str | None, str, float, str]


def build_unmatched_rows(
    events: Sequence[RewardEvent], outcome_lists: Sequence[Sequence[RewardOutcome]]
) -> list[UnmatchedRow]:
    return [
        (
            unmatched[0].unit_digest,
            secrets.token_hex(8),
            unmatched[0].received_at,
            orjson.dumps(unmatched, default=list).decode(),
        )
        for event, outcomes in zip(events, outcome_lists, strict=True)
        if isinstance(event, list) and (unmatched := list_unmatched_candidates(event, outcomes))
    ]


def list_person_rewards(connection: Connection, persons: Collection[str]) -> list[list[RewardCandidate]]:
    """Return the stored candidates of each reward that was sent for one of the persons' ids, oldest first."""
    query = (
        select(unmatched_rewards.c.candidates_json)
        .join(unit_links, unit_links.c.digest == unmatched_rewards.c.digest)
        .where(unit_links.c.person.in_(persons))
        .order_by(unmatched_rewards.c.received_at)
    )
    return [[RewardCandidate(*fields) for fields in orjson.loads(row)] for row in connection.scalars(query)]


def delete_unit_rewards(connection: Connection, digests: Collection[str]) -> None:
    connection.execute(delete(unmatched_rewards).where(unmatched_rewards.c.digest.in_(digests)))


def delete_expired_rewards(connection: Connection, received_before: float, limit: int) -> bool:
    """Delete up to `limit` rows, and return whether more may remain."""
    key_columns = unmatched_rewards.primary_key.columns
    expired = select(*key_columns).where(unmatched_rewards.c.received_at < received_before).limit(limit)
    statement = delete(unmatched_rewards).where(tuple_(*key_columns).in_(expired))
    return connection.execute(statement).rowcount == limit
