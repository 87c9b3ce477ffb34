"""Convert stored amounts again when an experiment declares its currency, or a missing rate is set."""

from functools import partial
from itertools import batched, groupby
from typing import Any

from sqlalchemy import Connection

from banditd.database import baselines, experiments, revaluation, revisions
from banditd.database.backends.base import Database
from banditd.database.deletion import lock_rewards_table
from banditd.database.exchange_rates import get_euro_rates
from banditd.database.rewards import commit_reward_events
from banditd.domain.currency import EuroRates, build_conversion, find_rate
from banditd.domain.orders import OrderEvent
from banditd.domain.reward_rules import RewardBalance
from banditd.engine.catalog.catalog import Catalog
from banditd.engine.catalog.snapshot_sync import SnapshotSync
from banditd.engine.maintenance.baseline import try_load_aggregates
from banditd.engine.maintenance.recount import recount_experiment
from banditd.engine.maintenance.repair import repair_experiment
from banditd.runtime.clock import get_time

ACTOR = "currency conversion"
ENTRIES_PER_TRANSACTION = 500
TIMEOUT_SECONDS = 30.0
LEASE_SECONDS = 60.0
"""The time after which another worker takes over a revaluation."""
RECHECK_SECONDS = 5.0
"""The delay before a second pass, which finds the amounts that were being committed during the first."""

type _GoalKey = tuple[int, str]
"""(experiment key, goal)"""


class RevaluationJob:
    """Rewrites a goal's entries from their original amounts, and then recounts the experiment.

    `currencies.revalue_at` stays set until a pass finds nothing to do, so an interrupted pass is repeated.
    """

    def __init__(self, database: Database, catalog: Catalog, snapshot_sync: SnapshotSync) -> None:
        self._database = database
        self._catalog = catalog
        self._snapshot_sync = snapshot_sync

    async def revalue_due_goals(self, *, ignore_lease: bool = False) -> None:
        """`ignore_lease` is for a request that has changed a rate or a currency, and awaits the result."""
        declared_currencies = {
            experiment.key: experiment.definition.reward.currency
            for experiment in self._catalog.experiments_by_key.values()
            if not experiment.unreadable_reason
        }
        for experiment_key, goal in await self._database.read(partial(_list_due_goals, declared_currencies)):
            if await self._database.write(
                partial(_begin_pass, experiment_key, goal, ignore_lease), timeout_seconds=TIMEOUT_SECONDS
            ):
                await self._revalue_goal(experiment_key, goal)

    async def apply_declared_currencies(self) -> None:
        await self.revalue_due_goals(ignore_lease=True)

    async def apply_new_rates(self) -> None:
        """Count the orders, and then the refunds, that are in a currency that had no rate."""
        await self.revalue_due_goals(ignore_lease=True)
        for experiment_key in await self._database.write(
            _clear_unconverted_baselines, timeout_seconds=TIMEOUT_SECONDS
        ):
            await self._rebuild_results(experiment_key)
        keys = await self._database.read(
            revaluation.list_unconverted_order_rows, timeout_seconds=TIMEOUT_SECONDS
        )
        for chunk in batched(keys, ENTRIES_PER_TRANSACTION, strict=False):
            event_ids = {event_id for event_id, _ in chunk}
            events = [OrderEvent(event_id, None, 0.0, get_time(), None, "recheck") for event_id in event_ids]
            await commit_reward_events(self._database, events)  # It marks what still has no rate again.
            await self._database.write(partial(revaluation.delete_order_rows, keys=chunk))

    async def _rebuild_results(self, experiment_key: int) -> None:
        await repair_experiment(self._database, experiment_key, ACTOR)
        await self._snapshot_sync.publish_snapshots([experiment_key])

    async def _revalue_goal(self, experiment_key: int, goal: str) -> None:
        cursor: str | None = ""
        has_changed = False
        while cursor is not None:
            cursor, has_page_changed = await self._database.write(
                partial(_revalue_page, experiment_key, goal, cursor), timeout_seconds=TIMEOUT_SECONDS
            )
            has_changed |= has_page_changed
        if has_changed or (await recount_experiment(self._database, experiment_key)).mismatches:
            await self._rebuild_results(experiment_key)
        revalue_at = get_time() + RECHECK_SECONDS if has_changed else None
        await self._database.write(
            lambda connection: revaluation.update_goal(
                connection, experiment_key, goal, revalue_at=revalue_at
            )
        )


def _clear_unconverted_baselines(connection: Connection) -> set[int]:
    """Stop reporting deleted orders as unconverted once they have a rate. Return the experiments' keys.

    They still count as 0, because a baseline keeps no original amounts.
    """
    revisions.lock_catalog(connection)
    euro_rates, changed_keys = get_euro_rates(connection), set()
    for row in revaluation.list_goal_currencies(connection):
        evidence, counters_json = baselines.get_baseline(connection, row.experiment)
        experiment = experiments.find_experiment(connection, row.experiment) if evidence else None
        baseline = experiment and try_load_aggregates(experiment, evidence, counters_json)
        if not (baseline and (counters := baseline.counters.revenue.get(row.goal))):
            continue
        convertible = [
            source for source in counters.unconverted if find_rate(euro_rates, source, row.currency)
        ]
        for source in convertible:
            del counters.unconverted[source]
        if convertible:
            baselines.save_baseline(connection, row.experiment, evidence, baseline.serialize_counters())
            changed_keys.add(row.experiment)
    return changed_keys


def _list_due_goals(declared_currencies: dict[int, str | None], connection: Connection) -> list[_GoalKey]:
    now, euro_rates = get_time(), get_euro_rates(connection)
    rows = [
        row for row in revaluation.list_goal_currencies(connection) if row.experiment in declared_currencies
    ]
    currencies = {(row.experiment, row.goal): row.currency for row in rows}
    due_goals = {
        (row.experiment, row.goal)
        for row in rows
        if declared_currencies[row.experiment] not in (None, row.currency)
        or (row.revalue_at is not None and row.revalue_at <= now)
    }
    for experiment_key, goal, sent_currency in revaluation.list_unconverted_goals(connection):
        currency = currencies.get((experiment_key, goal))
        if currency and find_rate(euro_rates, sent_currency, currency):
            due_goals.add((experiment_key, goal))
    return sorted(due_goals)


def _begin_pass(experiment_key: int, goal: str, ignore_lease: bool, connection: Connection) -> bool:
    """Take the lease, and switch the goal to the declared currency. Return False if the pass cannot run."""
    revisions.lock_catalog(connection)  # Erasure and retention, which also write the baseline, take it too.
    now = get_time()
    experiment = experiments.find_experiment(connection, experiment_key)
    currency = revaluation.find_goal_currency(connection, experiment_key, goal)
    if not (experiment and currency):
        return False
    declared_currency = experiment.reward.currency or currency
    baseline = try_load_aggregates(experiment, *baselines.get_baseline(connection, experiment_key))
    # Deleted amounts remain only as sums, so they cannot be left unconverted until there is a rate.
    must_convert_baseline = declared_currency != currency and baseline and goal in baseline.counters.revenue
    rate = find_rate(get_euro_rates(connection), currency, declared_currency)
    if must_convert_baseline and rate is None:
        return False
    lease_expiry = now + LEASE_SECONDS
    if not revaluation.claim_goal(
        connection, experiment_key, goal, float("inf") if ignore_lease else now, lease_expiry
    ):
        return False
    revaluation.update_goal(connection, experiment_key, goal, currency=declared_currency)
    if must_convert_baseline and baseline and rate:
        baseline.convert_goal(goal, declared_currency, rate)
        baselines.save_baseline(
            connection, experiment_key, baseline.serialize_evidence(), baseline.serialize_counters()
        )
    return True


def _revalue_page(
    experiment_key: int, goal: str, cursor: str, connection: Connection
) -> tuple[str | None, bool]:
    """Rewrite the next accounts. Return the next cursor, or None at the end, and whether any changed."""
    lock_rewards_table(connection)
    currency = revaluation.find_goal_currency(connection, experiment_key, goal)
    rows = revaluation.list_account_entries(connection, experiment_key, goal, cursor, ENTRIES_PER_TRANSACTION)
    if not (rows and currency):
        return None, False
    euro_rates = get_euro_rates(connection)
    entries = [
        entry
        for _, account_rows in groupby(rows, lambda row: row.decision_id)
        for entry in _revalue_account(list(account_rows), currency, euro_rates)
    ]
    if entries:
        revaluation.replace_entries(connection, entries)
    return rows[-1].decision_id, bool(entries)


def _revalue_account(rows: list[Any], currency: str, euro_rates: EuroRates) -> list[dict[str, Any]]:
    """Return the new columns of all of an account's entries, or nothing if it needs no change."""
    entries, balance, has_changed = [], RewardBalance(), False
    for row in rows:
        value, row_currency = row.value, row.currency
        original_columns = row.original_value, row.original_currency, row.exchange_rate
        is_unconverted = row.original_currency is not None and row.exchange_rate is None
        if is_unconverted or row.currency not in (None, currency):
            sent_value = row.value if row.original_value is None else row.original_value
            conversion = build_conversion(euro_rates, row.original_currency or row.currency, currency)
            value, row_currency = conversion.convert_amount(sent_value), currency
            original_columns = conversion.build_columns(sent_value)
            has_changed |= row.currency != currency or conversion.rate is not None
        balance = balance.add_value(value)
        entries.append(
            {
                "experiment_key": row.experiment,
                "account_id": row.decision_id,
                "account_goal": row.goal,
                "previous_sequence": row.sequence,
                # The last entry takes the next number, so that a writer that read the old balance conflicts.
                "sequence": row.sequence + (row is rows[-1]),
                "value": value,
                "currency": row_currency,
                "total": balance.total,
                "converted": balance.converted,
                **dict(
                    zip(
                        ("original_value", "original_currency", "exchange_rate"),
                        original_columns,
                        strict=True,
                    )
                ),
            }
        )
    return entries if has_changed else []
