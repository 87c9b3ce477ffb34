"""SQL that is specific to Postgres. A batch sends each column as an array, so one plan serves every size."""

from functools import cache

from sqlalchemy import Table
from sqlalchemy.dialects import postgresql

from banditd.database.backends.base import (
    CALL_TIMEOUT_SECONDS,
    NO_CANDIDATE,
    DecisionRow,
    InputRows,
    KeyQuery,
)
from banditd.database.claims import UPDATE_CLAIMS
from banditd.database.decisions import FIND_DECISIONS_WITH_CLAIMS
from banditd.domain.claims import CLAIM_LENGTH, WRITER_LENGTH
from banditd.domain.storage_format import FORMAT_VERSION

FORCE_INDEX_PLANS = """
SET enable_seqscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off; SET jit = off;
SET enable_bitmapscan = off; SET enable_material = off; SET plan_cache_mode = force_generic_plan
"""
"""Every query selects by key. A prepared statement keeps its plan, so a sequential scan that was planned
while a table was small would still be used when the table is large."""

IS_COMMIT_ASYNCHRONOUS = "current_setting('synchronous_commit') = 'off'"

# The server does not notice that the client timed out or stopped reading, so it gets timeouts of its own.
# An acknowledged commit must be on disk whatever the server's default is, and a stricter setting is kept.
CONFIGURE_SESSION = f"""
{FORCE_INDEX_PLANS};
SET lock_timeout = {CALL_TIMEOUT_SECONDS * 750:.0f}; SET tcp_user_timeout = {CALL_TIMEOUT_SECONDS * 5000:.0f};
SELECT set_config('synchronous_commit', 'on', false) WHERE {IS_COMMIT_ASYNCHRONOUS}
"""

SET_TRANSACTION_TIMEOUTS = """
SELECT set_config('lock_timeout', $1, true), set_config('idle_in_transaction_session_timeout', $2, true)
"""
"""Bounds how long a worker waits for a lock, and how long a frozen worker can hold one."""

END_ABANDONED_TRANSACTIONS = """
SELECT pid, pg_terminate_backend(pid) FROM pg_stat_activity
WHERE application_name = 'banditd' AND usename = current_user AND datname = current_database()
    AND backend_xid IS NOT NULL AND state = 'active' AND wait_event = 'ClientRead'
    AND state_change < now() - interval '2 seconds'
"""
"""No server timeout applies to a worker that froze between preparing a statement and executing it."""

SELECT_IF_READ_ONLY = "SELECT WHERE current_setting('transaction_read_only') = 'on'"

SELECT_ARRAY_TYPES = "SELECT NULL::int2[], NULL::int4[], NULL::int8[], NULL::float8[], NULL::bool[]"

# The statements below take the columns of `DecisionRow` as $1 to $8, the time as $9 and the claim as $10.

_IS_CLAIM_OPEN = f"""(
    SELECT watermark >= $10::text FROM claim_watermarks WHERE writer = substr($10::text, 1, {WRITER_LENGTH})
) IS NOT TRUE"""
"""False for a statement that the network delivers after its worker has given up on it."""

# The delta's JSON is concatenated as text, because the JSON functions make the statement 5% slower.
_INSERT_DELTAS = f"""
    INSERT INTO additions
    SELECT experiment,
        '{{"decisions":[['
            || string_agg(concat_ws(',', $9, variant, segment, probability, n, control_probability), '],[')
            || ']]}}',
        {FORMAT_VERSION}
    FROM (
        SELECT experiment, variant, segment, probability, control_probability, count(*) AS n
        FROM inserted GROUP BY 1, 2, 3, 4, 5
    ) AS decision_groups
    GROUP BY experiment
"""

INSERT_DECISIONS = f"""
WITH inserted AS (
    INSERT INTO decisions
    SELECT unnest($1::int8[]), unnest($2::text[]), unnest($3::int2[]), unnest($4::int2[]),
           unnest($5::float8[]), $9::float8, unnest($6::float8[]), $10::text, unnest($7::int8[]),
           unnest($8::text[])
    WHERE {_IS_CLAIM_OPEN}
    ON CONFLICT DO NOTHING
    RETURNING *
), deltas AS ({_INSERT_DELTAS})
SELECT array_agg(id) FROM inserted
"""
"""Inserts the decisions that do not exist yet, with their deltas, and returns the inserted ids."""

# `is_settled` is the function of that name in `domain.claims`, with the worker's own watermark as $11.
# A lateral subquery is always planned as a lookup by key. A row that is being retracted is skipped, so that
# it does not delay the rest of the batch. $12 and $13 are decision ids and their units' digests.
CLAIM_DECISIONS = f"""
WITH requested AS MATERIALIZED (
    SELECT keys.*, stored.*
    FROM unnest(
        $1::int8[], $2::text[], $3::int2[], $4::int2[], $5::float8[], $6::float8[], $7::int8[], $8::text[]
    ) AS keys(experiment, id, variant, segment, probability, control_probability, exclusion_key, unit_id)
    LEFT JOIN LATERAL (
        SELECT variant AS stored_variant, probability AS stored_probability, claims,
            claims IS NULL OR claims <> '' AND substr(claims, 1, {CLAIM_LENGTH}) <= CASE
                WHEN substr(claims, 1, {WRITER_LENGTH}) = substr($11::text, 1, {WRITER_LENGTH}) THEN $11::text
                ELSE coalesce((
                    SELECT watermark FROM claim_watermarks WHERE writer = substr(claims, 1, {WRITER_LENGTH})
                ), '')
            END AS is_settled
        FROM decisions WHERE experiment = keys.experiment AND id = keys.id LIMIT 1
    ) AS stored ON true
    WHERE keys.id <> ALL (ARRAY(
        SELECT units.id FROM unnest($12::text[], $13::text[]) AS units(id, digest)
        WHERE (SELECT true FROM unit_links WHERE digest = units.digest)
    ))
), inserted AS (
    INSERT INTO decisions
    SELECT experiment, id, variant, segment, probability, $9::float8, control_probability, $10::text,
        exclusion_key, unit_id
    FROM requested WHERE stored_variant IS NULL AND variant <> {NO_CANDIDATE} AND {_IS_CLAIM_OPEN}
    ON CONFLICT DO NOTHING
    RETURNING *
), deltas AS ({_INSERT_DELTAS}), claimed AS (
    UPDATE decisions SET claims = claims || $10::text
    WHERE {_IS_CLAIM_OPEN} AND ctid = ANY (ARRAY(
        SELECT locked.ctid FROM requested, LATERAL (
            SELECT ctid FROM decisions
            WHERE experiment = requested.experiment AND id = requested.id
                AND (claims <> '' OR requested.variant <> {NO_CANDIDATE})
            FOR NO KEY UPDATE SKIP LOCKED
        ) AS locked
        WHERE NOT is_settled
    ))
    RETURNING id, variant, probability, claims
)
SELECT id, 'assigned', variant, probability FROM inserted
UNION ALL
SELECT id, CASE claims WHEN $10::text THEN 'assigned' ELSE 'claimed' END, variant, probability FROM claimed
UNION ALL
SELECT id, 'settled', stored_variant, stored_probability FROM requested WHERE is_settled
UNION ALL
SELECT id, 'absent', 0, 0 FROM requested
WHERE variant = {NO_CANDIDATE} AND (stored_variant IS NULL OR claims = '')
"""
"""Finds, claims or inserts each decision, and returns the rows of `ClaimResult`."""


def build_arrays(rows: InputRows) -> list[tuple[object, ...]]:
    """Return the columns of `rows`. One that has only nulls is left empty, since `unnest` pads it with nulls.

    The driver spends more time on inspecting an element than on encoding it.
    """
    return [
        () if index and column[0] is None and column.count(None) == len(column) else column
        for index, column in enumerate(zip(*rows, strict=True))
    ]


def list_decision_statements() -> list[tuple[str, tuple[object, ...]]]:
    """Return the statements that `choose` runs, each with parameters that select no row."""
    no_rows = ((),) * len(DecisionRow._fields)
    return [
        (INSERT_DECISIONS, (*no_rows, 0.0, "")),
        (CLAIM_DECISIONS, (*no_rows, 0.0, "", "", (), ())),
        *(
            (build_key_query(query), ((),) * len(query.key_columns))
            for query in (FIND_DECISIONS_WITH_CLAIMS, UPDATE_CLAIMS)
        ),
    ]


@cache
def build_key_query(query: KeyQuery) -> str:
    sql_types = {int: "int8", str: "text"}
    arrays = ", ".join(
        f"${number}::{sql_types[python_type]}[]"
        for number, (_, python_type) in enumerate(query.key_columns, 1)
    )
    names = ", ".join(name for name, _ in query.key_columns)
    keys = f"unnest({arrays}) WITH ORDINALITY AS keys({names}, number)"
    return (query.postgres_sql or query.sql).format(
        requested=f"(SELECT {names}, number - 1 AS position FROM {keys}) AS requested"
    )


@cache
def build_insert(tables: tuple[Table, ...]) -> str:
    """Return one statement that inserts into all `tables`, with one array parameter per column."""
    dialect = postgresql.dialect()  # type: ignore[no-untyped-call]
    inserts = []
    parameter_count = 0
    for table in tables:
        sql_types = [column.type.compile(dialect).partition(" COLLATE")[0] for column in table.columns]
        arrays = ", ".join(
            f"${number}::{sql_type}[]" for number, sql_type in enumerate(sql_types, parameter_count + 1)
        )
        inserts.append(f"new_{table.name} AS (INSERT INTO {table.name} SELECT * FROM unnest({arrays}))")
        parameter_count += len(sql_types)
    return f"WITH {', '.join(inserts)} SELECT 1"
