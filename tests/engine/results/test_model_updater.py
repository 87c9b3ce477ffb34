"""Model updates that are out of order, expensive, or abandoned by their worker."""

import asyncio
import json
import time

from banditd.database import results
from banditd.engine.results import model_updater


async def get_report_state(engine, experiment):
    """Return the decision count in the stored report, and whether that report is current."""
    report_json, is_current = await engine.database.read(
        lambda connection: results.find_report(connection, experiment.key, time.time())
    )
    return json.loads(report_json)["count"], is_current


def test_report_is_current_only_for_the_latest_aggregation_and_never_regresses(run_with_engine):
    async def test(engine):
        experiment, versions = await engine.create_experiment("shop"), []
        for unit in range(3):
            await engine.insert_decisions(experiment, [unit])
            versions += await engine.aggregate_once(experiment)
        for outdated in (versions[1], versions[0]):
            await engine.model_updater.update_now(outdated)
            assert await get_report_state(engine, experiment) == (2, False)
        for complete in (*await engine.aggregate_once(experiment), versions[2]):
            await engine.model_updater.update_now(complete)
            assert await get_report_state(engine, experiment) == (3, True)
        await engine.insert_decisions(experiment, [3])
        assert await get_report_state(engine, experiment) == (3, False)

    run_with_engine(test)


def test_another_worker_completes_the_update_when_a_worker_has_died(run_with_engine):
    async def test(dead_engine, engine):
        experiment = await dead_engine.create_experiment("shop", range(4))
        await dead_engine.aggregate_once(experiment)
        due_keys = await engine.database.read(
            lambda connection: results.list_stale_experiments(connection, time.time() + 5)
        )
        assert due_keys == [experiment.key]
        await dead_engine.insert_decisions(experiment, [4])

        await engine.catalog.refresh()
        async with asyncio.timeout(30):
            while engine.catalog.experiments_by_key[experiment.key].decision_count < 5:
                await engine.aggregator.aggregate_due_experiments()
            await engine.model_updater.process_queue()
        assert await get_report_state(engine, experiment) == (5, True)

    run_with_engine(test, worker_count=2)


def test_cooldown_of_an_expensive_experiment_delays_no_other(run_with_engine, monkeypatch):
    # With these limits every fit is expensive, and its cooldown lasts for hours.
    for name in ("MAX_CHARGED_SECONDS", "IDLE_CPU_SHARE", "BUSY_CPU_SHARE"):
        monkeypatch.setattr(model_updater, name, 1e-8)
    monkeypatch.setattr(model_updater, "MAX_BUDGET_SECONDS", 1e-6)

    async def test(engine):
        expensive = await engine.create_experiment("expensive")
        other = await engine.create_experiment("other")
        for unit, experiments in enumerate([[expensive], [expensive, other]]):
            for experiment in experiments:
                await engine.insert_decisions(experiment, [unit])
                engine.model_updater.enqueue_update(*await engine.aggregate_once(experiment))
            await asyncio.wait_for(engine.model_updater.process_queue(), 30)
        assert await get_report_state(engine, expensive) == (1, False)
        assert await get_report_state(engine, other) == (1, True)

    run_with_engine(test)


def test_old_weights_are_fitted_without_a_report_when_the_budget_is_spent(run_with_engine, monkeypatch):
    monkeypatch.setattr(model_updater, "MAX_BUDGET_SECONDS", 0)
    monkeypatch.setattr(model_updater, "MAX_WEIGHTS_AGE_SECONDS", 0)

    async def test(engine):
        experiment = await engine.create_experiment("shop", range(4))
        [versioned] = await engine.aggregate_once(experiment)
        engine.model_updater.enqueue_update(versioned)
        await asyncio.wait_for(engine.model_updater.process_queue(), 30)
        assert engine.catalog.experiments["shop"].snapshot_version == versioned.version + 1
        assert await get_report_state(engine, experiment) == (0, False)

    run_with_engine(test)
