"""The tables. Times are Unix seconds, and the column `experiment` is an experiment's random internal key.

The event tables have no foreign keys, which would cost a row lock per insert and prevent sharding. A few
tables and columns have names that differ from the code's terms, and their docstrings give the mapping.
On SQLite, the event tables also have the column `write_epoch`, which `database.write_positions` describes.
"""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    SmallInteger,
    Table,
    Text,
    text,
)

metadata = MetaData()
Id = Text().with_variant(Text(collation="C"), "postgresql")
"""Text with bytewise collation, which compares several times faster than a locale does."""
_IS_UNCONVERTED = "original_currency IS NOT NULL AND exchange_rate IS NULL"
HAS_DECISION_ID = "decision_id <> ''"
"""True of every row of `decision_links`. Only a query that states it can use the index by experiment, which
keeps the planners from scanning an experiment's rows for one person's."""


def _create_experiment_column() -> Column[int]:
    return Column("experiment", BigInteger, primary_key=True, autoincrement=False)


installation = Table(
    "ledger",
    metadata,
    Column("id", Text, primary_key=True),
    Column("revision", BigInteger, nullable=False),
    Column("cache_epoch", Text, nullable=False),
    Column("format_version", Integer, nullable=False),
    Column("identity", Text, nullable=False),
    Column("incarnation", Text, nullable=False),
    Column("previous_ids", Text, nullable=False),
)
"""One row that describes the installation.

`revision` is incremented by every change to keys or experiments. A new `cache_epoch` invalidates everything
in Redis except the journal. A worker writes nothing while `format_version` is later than its own.
`database/identity.py` explains the other columns. `previous_ids` is separated by spaces.
"""

keys = Table(
    "keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("digest", Text, nullable=False),
    Column("definition", Text, nullable=False),
)

sign_outs = Table(
    "sign_outs",
    metadata,
    Column("session_id", Text, primary_key=True),
    Column("until", Double, nullable=False),
)
"""Console sessions that were signed out. A row is needed `until` its session would have expired."""

form_submissions = Table(
    "form_submissions",
    metadata,
    Column("id", Text, primary_key=True),
    Column("response", Text),
    Column("expires_at", Double, nullable=False),
)
"""The console's recent form submissions. `response` is encrypted, and null while the request is running."""

experiments = Table(
    "experiments",
    metadata,
    _create_experiment_column(),
    Column("id", Text, unique=True),
    Column("definition", Text, nullable=False),
    Column("salt", Text, nullable=False),
    Column("revision", BigInteger, nullable=False),
    Column("erasures", BigInteger, nullable=False),
    Column("deleted_at", Double),
)
"""A deleted experiment loses its `id` at once, and keeps its row until its events are purged.

Each earlier run of an experiment has a row of its own (`domain.runs`).

`erasures` is part of the experiment's cache keys, so incrementing it invalidates its cached decisions.
"""

changes = Table(
    "changes",
    metadata,
    Column("revision", BigInteger, primary_key=True, autoincrement=False),
    Column("at", Double, nullable=False),
    Column("actor", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("experiment_id", Text, index=True),
    Column("detail_json", Text, nullable=False),
)

decisions = Table(
    "decisions",
    metadata,
    _create_experiment_column(),
    Column("id", Id, primary_key=True),
    Column("variant", SmallInteger, nullable=False),
    Column("segment", SmallInteger, nullable=False),
    Column("probability", Double, nullable=False),
    Column("decided_at", Double, nullable=False),
    Column("control_probability", Double),
    Column("claims", Id),
    Column("exclusion_key", BigInteger),
    Column("unit_id", Text),
    Index(
        "ix_decisions_with_unit_id",
        "experiment",
        "id",
        postgresql_where=text("unit_id IS NOT NULL"),
        sqlite_where=text("unit_id IS NOT NULL"),
    ),
    Index(
        "ix_decisions_exclusion_key",
        "exclusion_key",
        unique=True,
        postgresql_where=text("exclusion_key IS NOT NULL"),
        sqlite_where=text("exclusion_key IS NOT NULL"),
    ),
    sqlite_with_rowid=False,
)
"""If retention kept only the assignment, `decided_at` is minus infinity, so that every reward is expired.

`control_probability` is the probability that the unit had of getting the control, or null if it is unknown.
`claims` is described in `domain.claims`, and `exclusion_key` in `domain.exclusion`.
`unit_id` is null unless the experiment has `store_unit_ids`.
"""

unit_links = Table(
    "unit_links",
    metadata,
    Column("digest", Id, primary_key=True),
    Column("person", Id, nullable=False, index=True),
    Column("is_alias", Boolean, nullable=False),
    sqlite_with_rowid=False,
)
"""The keyed hash of each linked unit id, with its person. See `domain.links`."""

decision_links = Table(
    "decision_links",
    metadata,
    Column("person", Id, primary_key=True),
    _create_experiment_column(),
    Column("decision_id", Id, primary_key=True),
    Column("is_provisional", Boolean, nullable=False),
    Column("variant", SmallInteger),
    Column("decided_at", Double),
    Column("unit_hash", Text),
    Column("exclusion_key", BigInteger),
    Index(
        "ix_decision_links_decision",
        "experiment",
        "decision_id",
        "person",
        postgresql_where=text(HAS_DECISION_ID),
        sqlite_where=text(HAS_DECISION_ID),
    ),
    sqlite_with_rowid=False,
)
"""The decision ids under which a person has, or may have, a decision or a cache key.

A provisional row is deleted unless a decision comes for it. `variant` and `decided_at` are copied from the
decision when the results count it as linked, so the order of a person's decisions outlasts retention.
`unit_hash` and `exclusion_key` are the draws of the person's first alias, where only a share is enrolled.
"""

pending_links = Table(
    "pending_links",
    metadata,
    Column("person", Id, primary_key=True),
    Column("due_at", Double, nullable=False, index=True),
    Column("is_final", Boolean, nullable=False),
)
"""The persons whose latest link is yet to be reviewed. See `engine.links.review`."""

unmatched_rewards = Table(
    "unmatched_rewards",
    metadata,
    Column("digest", Id, primary_key=True),
    Column("id", Id, primary_key=True),
    Column("received_at", Double, nullable=False, index=True),
    Column("candidates_json", Text, nullable=False),
)
"""The candidates of each recent reward that matched no decision, by the digest of its unit id."""

claim_watermarks = Table(
    "claim_watermarks",
    metadata,
    Column("writer", Id, primary_key=True),
    Column("watermark", Id, nullable=False),
    sqlite_with_rowid=False,
)
"""One row for each worker process that has made a decision."""

rewards = Table(
    "rewards",
    metadata,
    _create_experiment_column(),
    Column("decision_id", Id, primary_key=True),
    Column("goal", Id, primary_key=True),
    Column("sequence", Integer, primary_key=True),
    Column("event_id", Id),
    Column("type", Text, nullable=False),
    Column("value", Double, nullable=False),
    Column("currency", Text),
    Column("total", Double, nullable=False),
    Column("converted", Boolean, nullable=False),
    Column("occurred_at", Double, nullable=False),
    Column("received_at", Double, nullable=False),
    Column("order_id", Text),
    Column("original_value", Double),
    Column("original_currency", Text),
    Column("exchange_rate", Double),
    Index(
        "ix_rewards_unconverted",
        "experiment",
        "goal",
        "original_currency",
        postgresql_where=text(_IS_UNCONVERTED),
        sqlite_where=text(_IS_UNCONVERTED),
    ),
    Index(
        "ix_rewards_event_id",
        "event_id",
        "experiment",
        "goal",
        unique=True,
        postgresql_where=text("event_id IS NOT NULL"),
        sqlite_where=text("event_id IS NOT NULL"),
    ),
    sqlite_with_rowid=False,
)
"""The entries of each account, which is one decision and one goal.

`value` is in the goal's `currency`. An amount that was sent in another has `original_value`,
`original_currency` and `exchange_rate`, and counts as 0 while that rate is null. An entry of type `refund`,
`adjustment` or `void` changes the order `order_id`.

`total` and `converted` are the balance after the entry. Two writers that read the same balance conflict on
`sequence`, and a trigger raises a conflict for a writer whose decision was erased in the meantime.
"""

orders = Table(
    "orders",
    metadata,
    Column("event_id", Id, primary_key=True),
    Column("sequence", Integer, primary_key=True),
    Column("refund_id", Text),
    Column("refunded", Double, nullable=False),
    Column("received_at", Double, nullable=False),
    Column("currency", Text),
    Column("kind", Text),
    Column("reported_at", Double),
    Column("created_at", Double),
    sqlite_with_rowid=False,
)
"""A row for each `domain.orders.OrderEvent`: `refund_id` is its reference, and `refunded` its amount.

A null `kind` is a refund. Counting an order adds a row too, so that a concurrent refund conflicts on
`sequence`.
"""

currencies = Table(
    "currencies",
    metadata,
    _create_experiment_column(),
    Column("goal", Id, primary_key=True),
    Column("currency", Text, nullable=False),
    Column("revalue_at", Double),
)
"""The currency in which each goal counts. From `revalue_at`, its entries are due to be converted again."""

exchange_rates = Table(
    "exchange_rates",
    metadata,
    Column("currency", Text, primary_key=True),
    Column("units_per_euro", Double, nullable=False),
    Column("updated_at", Double, nullable=False),
)
"""The rates that operators have set."""

payment_links = Table(
    "payment_links",
    metadata,
    Column("reference_digest", Id, primary_key=True),
    Column("name", Id, primary_key=True),
    Column("ciphertext", Text, nullable=False),
    Column("unit_digest", Id, index=True),
    Column("expires_at", Double, nullable=False, index=True),
)
"""Encrypted `UnitLink` and `UnattributedPayment` records. See `engine.rewards.payment_links`."""

webhook_deliveries = Table(
    "webhook_deliveries",
    metadata,
    Column("id", Text, primary_key=True),
    Column("received_at", Double, nullable=False),
    Column("source", Text, nullable=False),
    Column("event_type", Text),
    Column("event_id", Text),
    Column("status", Text, nullable=False),
    Column("detail", Text),
)

notifications = Table(
    "notifications",
    metadata,
    Column("id", Text, primary_key=True),
    Column("experiment_id", Text),
    Column("body_json", Text, nullable=False),
    Column("created_at", Double, nullable=False, index=True),
    Column("attempt_count", Integer, nullable=False),
    Column("due_at", Double, index=True),
    Column("leased_at", Double),
    Column("delivered_at", Double),
    Column("error", Text),
)
"""The outbox. `due_at` is the time of the next attempt, or null if none follows. `leased_at` is set while a
worker makes an attempt, and `error` says why the latest one failed."""

properties = Table(
    "properties",
    metadata,
    Column("name", Text, primary_key=True),
    Column("value", Text, nullable=False),
)

rankings = Table(
    "preferences",
    metadata,
    _create_experiment_column(),
    Column("event_id", Id, primary_key=True),
    Column("ranking", Text, nullable=False),
    Column("received_at", Double, nullable=False),
)

deltas = Table(
    "additions",
    metadata,
    Column("experiment", BigInteger, nullable=False),
    Column("addition", Text, nullable=False),
    Column("format_version", SmallInteger, nullable=False),
    Index("ix_additions_experiment", "experiment").ddl_if(dialect="postgresql"),
)
"""The deltas that have not been aggregated yet. `addition` is the JSON of a `domain.deltas.ResultDelta`.

SQLite needs no index: the table holds about a second of rows and no dead ones, and an index would write one
more page for each experiment in a batch.
"""

results = Table(
    "results",
    metadata,
    _create_experiment_column(),
    Column("version", BigInteger, nullable=False),
    Column("evidence", LargeBinary),
    Column("tally", Text, nullable=False),
    Column("folded_at", Double, nullable=False),
    Column("stale_at", Double),
    Column("weights", Text, nullable=False),
    Column("report", Text, nullable=False),
    Column("brief", Text, nullable=False),
    Column("report_version", BigInteger, nullable=False),
    Column("computed_at", Double, nullable=False),
    Column("held_until", Double),
    Column("weights_version", BigInteger, nullable=False, server_default="0"),
    Column("weights_due_at", Double, nullable=False, server_default="0"),
    Column("report_due_at", Double, nullable=False, server_default="0"),
    Column("conclusion", Text),
    Column("announcements_json", Text),
)
"""The aggregates and the latest model update of each experiment.

`version` is incremented by every write. The report is current while `report_version` equals it, until
`stale_at`. `tally` holds the reward counters, `folded_at` is the time of the last aggregation, and `brief` is
the report's summary. Until `held_until`, a repair is recounting the events and deltas are not consumed.
`weights_version` is the version that the weights were computed from. The background job stores no new
weights before `weights_due_at`, and no new report before `report_due_at`.
`conclusion` is the advice that the report gives, which the next report holds to.
`announcements_json` records the verdict and the warnings for which a notification has been queued.
"""

evidence_log = Table(
    "evidence_log",
    metadata,
    _create_experiment_column(),
    Column("version", BigInteger, primary_key=True, autoincrement=False),
    Column("entry_json", Text, nullable=False),
)
"""The deltas that `variant_stats` and `results.tally` include, but `results.evidence` does not."""

variant_stats = Table(
    "variant_stats",
    metadata,
    _create_experiment_column(),
    Column("position", SmallInteger, primary_key=True),
    Column("experiment_id", Text, nullable=False),
    Column("variant", Text, nullable=False),
    Column("count", BigInteger, nullable=False),
    Column("conversions", BigInteger, nullable=False),
    Column("reward_sum", Double, nullable=False),
    Column("q", Double, nullable=False),
)

history = Table(
    "history",
    metadata,
    _create_experiment_column(),
    Column("step", Integer, primary_key=True),
    Column("at", Double, nullable=False),
    Column("point_json", Text, nullable=False),
)

baselines = Table(
    "baselines",
    metadata,
    _create_experiment_column(),
    Column("evidence", LargeBinary),
    Column("tally", Text, nullable=False),
    Column("retained_to", Text),
    Column("retain_at", Double),
)
"""The aggregates of deleted events. `retained_to` and `retain_at` are a `baselines.RetentionProgress`."""
