"""Store the links between unit ids. See `domain.links`. Every write here requires the catalog's lock."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, delete, exists, func, insert, select, text

from banditd.database.deltas import build_delta_rows
from banditd.database.properties import find_property, insert_property
from banditd.database.revisions import LINKING_PROPERTY, increment_revision, lock_catalog
from banditd.database.tables import (
    HAS_DECISION_ID,
    decision_links,
    decisions,
    deltas,
    experiments,
    pending_links,
    unit_links,
)
from banditd.database.upsert import build_upsert
from banditd.domain.claims import WITHDRAWN
from banditd.domain.deltas import ResultDelta
from banditd.domain.links import Member

_JOIN_DECISION = (decisions.c.experiment == decision_links.c.experiment) & (
    decisions.c.id == decision_links.c.decision_id
)


class DecisionLink(NamedTuple):
    """A row of `decision_links`."""

    experiment: int
    decision_id: str
    person: str
    is_provisional: bool
    variant: int | None = None
    decided_at: float | None = None
    unit_hash: str | None = None
    exclusion_key: int | None = None


class Person(NamedTuple):
    id: str
    digests: list[str]
    decision_keys: list[tuple[int, str]]


def find_enabled_time(connection: Connection) -> float | None:
    enabled_at = find_property(connection, LINKING_PROPERTY)
    return float(enabled_at) if enabled_at else None


def enable_linking(connection: Connection, now: float) -> float:
    """Make every worker look links up from its next refresh, and return when that was first requested."""
    increment_revision(connection)
    if enabled_at := find_enabled_time(connection):
        return enabled_at
    insert_property(connection, LINKING_PROPERTY, repr(now))
    return now


def list_experiments_changed_since(connection: Connection, revision: int) -> list[int]:
    query = select(experiments.c.experiment).where(experiments.c.revision > revision)
    return list(connection.scalars(query.where(experiments.c.id.is_not(None))))


def get_members(connection: Connection, digests: Collection[str]) -> dict[str, Member]:
    rows = connection.execute(select(unit_links).where(unit_links.c.digest.in_(digests)))
    return {digest: Member(person, is_alias) for digest, person, is_alias in rows}


def count_ids(connection: Connection, persons: Collection[str]) -> dict[str, int]:
    query = select(unit_links.c.person, func.count()).where(unit_links.c.person.in_(persons))
    return dict(connection.execute(query.group_by(unit_links.c.person)).all())


def find_person(connection: Connection, digest: str) -> Person | None:
    """Return the person that has the id with this digest."""
    if not (member := get_members(connection, [digest]).get(digest)):
        return None
    digests = connection.scalars(select(unit_links.c.digest).where(unit_links.c.person == member.person))
    return Person(member.person, sorted(digests), sorted(list_decision_keys(connection, [member.person])))


def save_members(connection: Connection, members: Mapping[str, Member]) -> None:
    rows = [{"digest": digest, **member._asdict()} for digest, member in members.items()]
    connection.execute(build_upsert(connection, unit_links), rows)


def save_decision_links(connection: Connection, links: Collection[DecisionLink]) -> None:
    if links:
        connection.execute(
            build_upsert(connection, decision_links), [link._asdict() for link in sorted(links)]
        )


def list_decision_keys(connection: Connection, persons: Collection[str]) -> list[tuple[int, str]]:
    """Return the (experiment key, decision id) of each of the persons' possible decisions and cache keys."""
    query = select(*decision_links.c["experiment", "decision_id"]).where(decision_links.c.person.in_(persons))
    return [(experiment_key, decision_id) for experiment_key, decision_id in connection.execute(query)]


def list_decided_links(
    connection: Connection, persons: Collection[str]
) -> list[tuple[DecisionLink, DecisionLink]]:
    """Return each link that has had a decision: as stored, and with that decision's variant and time."""
    query = (
        select(*decision_links.c[DecisionLink._fields], decisions.c.variant, decisions.c.decided_at)
        .outerjoin(decisions, _JOIN_DECISION & decisions.c.claims.is_distinct_from(WITHDRAWN))
        .where(
            decision_links.c.person.in_(persons),
            func.coalesce(decision_links.c.variant, decisions.c.variant).is_not(None),
        )
    )
    pairs = []
    for *columns, variant_index, decided_at in connection.execute(query):
        stored = DecisionLink(*columns)
        updated = stored._replace(is_provisional=False, variant=variant_index, decided_at=decided_at)
        pairs.append((stored, updated if stored.variant is None else stored))
    return pairs


def insert_deltas(connection: Connection, deltas_by_experiment: Mapping[int, ResultDelta]) -> None:
    if rows := build_delta_rows(deltas_by_experiment):
        connection.execute(insert(deltas), [dict(zip(deltas.c.keys(), row, strict=True)) for row in rows])


def schedule_review(connection: Connection, persons: Collection[str], due_at: float, is_final: bool) -> None:
    if persons:
        rows = [{"person": person, "due_at": due_at, "is_final": is_final} for person in persons]
        connection.execute(build_upsert(connection, pending_links), rows)


def list_due_reviews(connection: Connection, now: float, limit: int) -> Sequence[Any]:
    query = select(pending_links).where(pending_links.c.due_at <= now).order_by(pending_links.c.due_at)
    return connection.execute(query.limit(limit)).all()


def list_reviews(connection: Connection, persons: Collection[str]) -> Sequence[Any]:
    return connection.execute(select(pending_links).where(pending_links.c.person.in_(persons))).all()


def finish_reviews(connection: Connection, persons: Collection[str]) -> None:
    """Delete the persons' provisional links that no decision has come for, and their pending reviews."""
    if persons:
        is_unused = decision_links.c.is_provisional & ~exists().where(_JOIN_DECISION)
        connection.execute(delete(decision_links).where(decision_links.c.person.in_(persons), is_unused))
        connection.execute(delete(pending_links).where(pending_links.c.person.in_(persons)))


def delete_decision_links(connection: Connection, experiment_key: int, decision_ids: Collection[str]) -> None:
    statement = delete(decision_links).where(
        decision_links.c.experiment == experiment_key, text(HAS_DECISION_ID)
    )
    connection.execute(statement.where(decision_links.c.decision_id.in_(decision_ids)))


def purge_decision_links(connection: Connection, experiment_key: int, limit: int) -> bool:
    """Delete up to `limit` links of a deleted experiment, and return whether more may remain."""
    query = select(decision_links.c.decision_id).where(decision_links.c.experiment == experiment_key)
    decision_ids = connection.scalars(query.where(text(HAS_DECISION_ID)).limit(limit)).all()
    if decision_ids:
        delete_decision_links(connection, experiment_key, decision_ids)
    return len(decision_ids) == limit


def delete_person(connection: Connection, expected: Person) -> bool:
    """Delete a person's links and return True, unless they have changed since `expected` was read."""
    lock_catalog(connection)
    if find_person(connection, expected.digests[0]) not in (expected, None):
        return False
    for table in (unit_links, decision_links, pending_links):
        connection.execute(delete(table).where(table.c.person == expected.id))
    return True
