"""Replace an experiment's stored aggregates with a recount, while it keeps serving requests."""

import asyncio
from functools import partial

import orjson
from sqlalchemy import Connection

from banditd.database import change_log, consistency, deltas, experiments, results
from banditd.database.backends.base import Database
from banditd.database.revisions import increment_revision
from banditd.engine.maintenance.recount import Recount, recount_experiment, try_parse_counters
from banditd.engine.results.aggregates import Aggregates
from banditd.engine.results.aggregator import aggregate_and_update_model
from banditd.engine.results.evidence_log import read_stored_aggregates
from banditd.engine.results.lost_variants import store_lost_variants
from banditd.errors import ConflictError
from banditd.runtime.clock import get_time
from banditd.runtime.periodic import run_periodically

ACTOR = "banditd check"
SUSPENSION_SECONDS = 10.0
"""How long aggregation stays suspended after a repair has died."""
MAX_ATTEMPTS = 5


async def repair_experiment(database: Database, experiment_key: int, actor: str | None = ACTOR) -> None:
    """Recount without a lock, and with aggregation suspended, so that new deltas can be added afterwards.

    Without an `actor`, the change log records it only if something was damaged.
    """

    async def renew_suspension() -> None:
        await database.write(
            lambda connection: consistency.suspend_aggregation(
                connection, experiment_key, get_time() + SUSPENSION_SECONDS
            ),
            timeout_seconds=8,
        )

    await database.write(partial(store_lost_variants, experiment_key=experiment_key), timeout_seconds=30)
    for _ in range(MAX_ATTEMPTS):
        await renew_suspension()
        renewal = asyncio.create_task(run_periodically(renew_suspension, SUSPENSION_SECONDS / 4))
        try:
            recount = await recount_experiment(database, experiment_key)
        finally:
            renewal.cancel()
            await asyncio.wait([renewal])
        if await database.write(
            partial(_replace_aggregates, database, experiment_key, recount, actor), timeout_seconds=30
        ):
            return
    raise ConflictError("its results kept changing during the repair; run it again")


def _replace_aggregates(
    database: Database, experiment_key: int, recount: Recount, actor: str | None, connection: Connection
) -> bool:
    """Return False if an aggregation has consumed deltas since the recount, which then no longer applies."""
    revision = increment_revision(connection)
    results.lock_results(connection, [experiment_key], wait=True)
    experiment = experiments.get_experiment(connection, experiment_key)
    evidence, counters_json = read_stored_aggregates(connection, experiment_key, experiment)
    has_same_counters = try_parse_counters(counters_json) == try_parse_counters(recount.stored_counters_json)
    if evidence != recount.stored_evidence or not has_same_counters:
        return False

    consistency.delete_variant_stats(connection, experiment_key)
    consistency.suspend_aggregation(connection, experiment_key, None)
    delta_texts = deltas.consume_deltas(connection, experiment_key)
    repaired = Aggregates(
        experiment, recount.expected.serialize_evidence(), recount.expected.serialize_counters()
    )
    for text in delta_texts:
        if recount.pending_delta_hashes[hash(text)]:  # The recount already includes this delta's events.
            recount.pending_delta_hashes[hash(text)] -= 1
        else:
            repaired.add_deltas([orjson.loads(text)])

    damaged_stores = sorted({mismatch.store for mismatch in recount.mismatches})
    is_evidence_intact = not {"evidence", "additions"} & set(damaged_stores)
    evidence_source = repaired
    if is_evidence_intact:  # Keep it, because it holds the policy's memory, which a recount cannot rebuild.
        evidence_source = Aggregates(experiment, evidence)
        evidence_source.add_deltas([orjson.loads(text) for text in delta_texts])
        evidence_source.learner.replace_goals(repaired.learner)
    row = results.AggregatesRow(
        experiment_key,
        experiment.id,
        evidence_source.serialize_evidence(),
        repaired.serialize_counters(),
        repaired.build_variant_rows(),
    )
    now = get_time()
    results.save_aggregates(connection, [row], now, stale_at=now)
    aggregate_and_update_model(database, connection, experiment_key)
    if not is_evidence_intact:  # The database may have lost decisions that Redis still has.
        experiments.invalidate_cached_decisions(connection, experiment_key, revision)
    if actor or damaged_stores:
        detail = {"mended": damaged_stores}
        change_log.record_change(connection, actor or ACTOR, "repair", experiment.id, detail)
    return True
