"""Decisions for a variant whose addition the database has lost."""

import time

import pytest

from banditd.database.backends.base import DecisionRow
from banditd.domain.changes import append_variant
from banditd.domain.export_query import ExportQuery
from banditd.domain.requests import Choose, Reward
from banditd.domain.settings import NewVariant


async def create_experiment_with_lost_variant(engine):
    """Return an experiment with 6 decisions for its 3 variants, and 2 for a fifth variant."""
    experiment = await engine.create_experiment("shop", range(6))
    rows = [
        DecisionRow(experiment.key, experiment.compute_decision_id(unit), 4, 0, 0.2, 0.2) for unit in "xy"
    ]
    await engine.database.insert_decisions(rows, time.time())
    return experiment


async def aggregate(engine, experiment):
    await engine.aggregator.aggregate_experiments([experiment.key])


async def repair(engine, experiment):
    [result] = [item async for item in engine.checker.check_consistency([experiment], repair=True)]
    assert result.repaired


@pytest.mark.parametrize("recover", [aggregate, repair])
def test_decisions_of_lost_variant_count_under_a_retired_placeholder(run_with_engine, recover):
    async def test(engine):
        experiment = await create_experiment_with_lost_variant(engine)
        chunks, _ = await engine.queries.open_export(experiment, "decisions", "csv", ExportQuery())
        export = b"".join([chunk async for chunk in chunks])
        assert export.count(b",lost-2,") == 2

        await recover(engine, experiment)
        await engine.catalog.refresh()
        experiment = engine.catalog.experiments["shop"]
        [choice] = await engine.decisions.choose_variants([experiment], Choose(unit_id="x"))
        assert (choice.variant_index, choice.reason) == (0, "retired")
        assert (await engine.rewards.record_reward(experiment, Reward(unit_id="x"))).status == "counted"
        variants = (await engine.get_stats(experiment))["variants"]
        assert [(item["id"], item["count"], item["retired"]) for item in variants[2:]] == [
            ("c", 2, False),
            ("lost-1", 0, True),
            ("lost-2", 2, True),
        ]
        [result] = [item async for item in engine.checker.check_consistency([experiment], repair=False)]
        assert (result.decisions, result.mismatches) == (8, [])

    run_with_engine(test)


def test_new_variant_does_not_inherit_decisions_of_lost_variant(run_with_engine):
    async def test(engine):
        experiment = await create_experiment_with_lost_variant(engine)
        await engine.experiment_admin.update_experiment(
            "a test",
            "add_variant",
            "shop",
            lambda stored, now: append_variant(stored, NewVariant(id="d"), now),
        )
        counts = {item["id"]: item["count"] for item in (await engine.get_stats(experiment))["variants"]}
        assert (counts["lost-2"], counts["d"]) == (2, 0)

    run_with_engine(test)
