"""Find the decisions of linked ids, in the batches of `choose` and of rewards."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from banditd.database.backends.base import Database, KeyQuery
from banditd.database.tables import HAS_DECISION_ID
from banditd.domain.claims import WRITER_LENGTH, is_settled
from banditd.domain.links import LinkedAccount, Member
from banditd.domain.reward_rules import RewardBalance, RewardCandidate

_JOIN_PATTERN = re.compile(r"LEFT JOIN (\w+) AS (\w+)\s+ON (.*?)(?=LEFT JOIN|\Z)", re.DOTALL)


def _build_person_query(key_columns: tuple[tuple[str, type], ...], sql: str) -> KeyQuery:
    """Return the query for `sql`, which ends with its joins. On Postgres, each becomes a lateral subquery.

    While the tables are small, Postgres plans these joins as scans of an experiment, and keeps the plan.
    """
    lateral_join = r"LEFT JOIN LATERAL (SELECT * FROM \1 AS \2 WHERE \3 OFFSET 0) AS \2 ON true "
    return KeyQuery(key_columns, sql, _JOIN_PATTERN.sub(lateral_join, sql))


_FIND_MEMBERS = KeyQuery(
    (("digest", str),),
    """
    SELECT unit_links.digest, person, is_alias
    FROM {requested} LEFT JOIN unit_links ON unit_links.digest = requested.digest
    """,
)
FIND_PERSON_DECISIONS = _build_person_query(
    (("experiment", int), ("id", str), ("digest", str)),
    f"""
    SELECT requested.position, units.person, links.decision_id, links.is_provisional,
           links.unit_hash, links.exclusion_key, coalesce(links.decided_at, decisions.decided_at),
           decisions.variant, decisions.probability, decisions.claims,
           (SELECT watermark FROM claim_watermarks WHERE writer = substr(claims, 1, {WRITER_LENGTH})),
           (SELECT 1 FROM decisions AS own
            WHERE own.experiment = requested.experiment AND own.id = requested.id)
    FROM {{requested}}
    LEFT JOIN unit_links AS units ON units.digest = requested.digest
    LEFT JOIN decision_links AS links
        ON links.person = units.person AND links.experiment = requested.experiment
    LEFT JOIN decisions AS decisions
        ON decisions.experiment = requested.experiment
        AND decisions.id = coalesce(links.decision_id, requested.id)
    """,
)
FIND_STANDING_DECISIONS = _build_person_query(
    (("experiment", int), ("id", str)),
    f"""
    SELECT requested.position, standing.id, standing.variant, standing.probability, standing.claims,
           (SELECT watermark FROM claim_watermarks WHERE writer = substr(claims, 1, {WRITER_LENGTH}))
    FROM {{requested}}
    LEFT JOIN decisions AS standing ON standing.experiment = requested.experiment AND standing.id = coalesce((
        SELECT links.decision_id FROM decision_links AS links
        WHERE links.experiment = requested.experiment AND links.person = (
            SELECT person FROM decision_links
            WHERE experiment = requested.experiment AND decision_id = requested.id AND {HAS_DECISION_ID}
            LIMIT 1
        )
        ORDER BY coalesce(links.decided_at, (
            SELECT decided_at FROM decisions
            WHERE experiment = links.experiment AND id = links.decision_id AND coalesce(claims <> '', true)
        )) NULLS LAST, links.decision_id LIMIT 1
    ), requested.id)
    """,
)
"""Like `FIND_DECISIONS_WITH_CLAIMS`, but an id that has a link gets its person's earliest decision."""
_REGISTER_DECISION_IDS = KeyQuery(
    (("experiment", int), ("id", str), ("person", str)),
    """
    INSERT INTO decision_links (experiment, decision_id, person, is_provisional)
    SELECT experiment, id, person, false FROM {requested} WHERE true
    ON CONFLICT (person, experiment, decision_id) DO UPDATE SET is_provisional = false
    """,
)
_FROM_LATEST_ENTRY = """
FROM rewards WHERE experiment = decisions.experiment AND decision_id = decisions.id AND goal = requested.goal
ORDER BY sequence DESC LIMIT 1
"""
# A person is named by one of its digests.
FIND_PERSON_ACCOUNTS = _build_person_query(
    (("experiment", int), ("id", str), ("digest", str), ("goal", str)),
    f"""
    SELECT requested.position, decisions.decided_at, decisions.id, decisions.variant,
           (SELECT sequence {_FROM_LATEST_ENTRY}), (SELECT converted {_FROM_LATEST_ENTRY}),
           (SELECT count(*) FROM unit_links AS ids WHERE ids.person = links.person)
    FROM {{requested}}
    LEFT JOIN unit_links AS units ON units.digest = coalesce(requested.digest, (
        SELECT person FROM decision_links
        WHERE experiment = requested.experiment AND decision_id = requested.id AND {HAS_DECISION_ID} LIMIT 1
    ))
    LEFT JOIN decision_links AS links
        ON links.person = units.person AND links.experiment = requested.experiment
    LEFT JOIN decisions AS decisions
        ON decisions.experiment = requested.experiment AND decisions.id = links.decision_id
        AND coalesce(decisions.claims <> '', true)
    """,
)


class PersonRow(NamedTuple):
    """A link of the requested id's person, with its decision if it has one.

    Without a link in the experiment, `decision_id` is None and the decision is the requested id's own.
    """

    position: int
    person: str | None
    decision_id: str | None
    is_provisional: bool | None
    unit_hash: str | None
    exclusion_key: int | None
    decided_at: float
    variant_index: int | None
    probability: float
    claims: str | None
    published_watermark: str | None
    has_own_decision: int | None


class PersonAccounts(NamedTuple):
    accounts: list[LinkedAccount]
    id_count: int


async def find_members(database: Database, digests: Collection[str]) -> dict[str, Member]:
    rows = await database.fetch_by_keys(_FIND_MEMBERS, [(digest,) for digest in digests])
    return {digest: Member(person, bool(is_alias)) for digest, person, is_alias in rows if digest}


async def find_person_rows(database: Database, keys: Sequence[tuple[int, str, str]]) -> list[list[PersonRow]]:
    """Return at least one row for each (experiment key, decision id, unit digest)."""
    rows_by_key: list[list[PersonRow]] = [[] for _ in keys]
    for row in await database.fetch_by_keys(FIND_PERSON_DECISIONS, keys):
        rows_by_key[row[0]].append(PersonRow._make(row))
    return rows_by_key


async def find_standing_decisions(
    database: Database, keys: Sequence[tuple[int, str]], own_watermark: str
) -> dict[int, tuple[str, int, float]]:
    """Return the id, variant index and probability of each settled standing decision, by its key's index."""
    rows = await database.fetch_by_keys(FIND_STANDING_DECISIONS, keys)
    return {
        index: (decision_id, variant_index, probability)
        for index, decision_id, variant_index, probability, claims, published_watermark in rows
        if decision_id and is_settled(claims, published_watermark, own_watermark)
    }


async def register_decision_ids(database: Database, links: Collection[tuple[int, str, str]]) -> None:
    """Store each (experiment key, decision id, person) permanently."""
    await database.write_by_keys(_REGISTER_DECISION_IDS, sorted(set(links)))


async def find_person_accounts(
    database: Database, candidates: Sequence[RewardCandidate]
) -> dict[int, PersonAccounts]:
    """Return the accounts of each candidate's person, by the candidate's index, if that person has any."""
    keys = [(item.experiment_key, item.decision_id, item.unit_digest, item.goal) for item in candidates]
    accounts, id_counts = defaultdict(list), {}
    for index, decided_at, decision_id, variant_index, entry_count, converted, id_count in (
        await database.fetch_by_keys(FIND_PERSON_ACCOUNTS, keys) if keys else ()
    ):
        if decision_id:
            balance = RewardBalance(entry_count or 0, None, bool(converted))
            accounts[index].append(LinkedAccount(decided_at, decision_id, variant_index, balance))
            id_counts[index] = id_count
    return {index: PersonAccounts(accounts[index], id_count) for index, id_count in id_counts.items()}
