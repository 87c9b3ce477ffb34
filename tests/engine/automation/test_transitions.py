"""Automatic transitions and their notifications. Two workers run each job at the same time."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from banditd.domain.changes import apply_change
from banditd.domain.experiment import Experiment
from banditd.domain.imports import ImportedDecision
from banditd.domain.requests import Reward
from banditd.domain.settings import Change
from banditd.errors import ConflictError
from tests.support.notification_receiver import NotificationReceiver


@pytest.fixture
def receiver():
    with NotificationReceiver() as server:
        yield server


@pytest.fixture
def run_with_workers(run_with_engine, receiver):
    return lambda test: run_with_engine(test, worker_count=2, **receiver.settings)


async def run_jobs(*engines):
    for engine in engines:
        await engine.catalog.refresh()
        await engine.snapshot_sync.pull_snapshots()
    await asyncio.gather(*(engine.scheduler.apply_due_transitions() for engine in engines))
    await asyncio.gather(*(engine.result_watcher.inspect_new_results() for engine in engines))
    await asyncio.gather(*(engine.notification_sender.deliver_due_notifications() for engine in engines))


async def update(engine, transition):
    return await engine.experiment_admin.update_experiment("Ana <!here>", "change", "shop", transition)


async def move_to_past(engine, **seconds_ago):
    times = {name: datetime.now(UTC) - timedelta(seconds=seconds) for name, seconds in seconds_ago.items()}
    await update(engine, lambda experiment, _: experiment.model_copy(update=times))


async def create_proven_experiment(engine):
    """Create `shop`, in which only the variant `b` converts, and every reward window has closed."""
    await engine.create_experiment("shop", reward={"window": 60}, policy={"type": "fixed"})
    await move_to_past(engine, created_at=3600)
    experiment = engine.catalog.experiments["shop"]
    await engine.insert_decisions(experiment, range(300), age_seconds=600)
    occurred_at = datetime.now(UTC) - timedelta(seconds=590)
    await engine.rewards.record_batch(
        engine.rewards.validate_reward(experiment, Reward(unit_id=unit, occurred_at=occurred_at))
        for unit in range(300)
        if unit % 3 == 1 or unit % 20 == 0
    )
    return experiment


async def list_automatic_changes(engine):
    changes = reversed(await engine.change_log.list_changes("shop", None, 100))
    return [(change.action, change.detail["cause"]) for change in changes if change.actor == "banditd"]


def test_schedule_starts_and_finishes_once_when_both_times_were_missed(run_with_workers, receiver):
    async def test(engine, other):
        await engine.create_experiment("shop", state="draft", owner="Growth")
        await move_to_past(engine, starts_at=20, ends_at=10)
        for _ in range(3):
            await run_jobs(engine, other)
        assert await list_automatic_changes(engine) == [("start", "starts_at"), ("finish", "ends_at")]
        started, finished = receiver.list_bodies()
        assert started["text"] == "shop has started. It reached its scheduled start. Owner: Growth."
        assert (finished["type"], finished["data"]["winner"]) == ("experiment.finished", "a")

    run_with_workers(test)


def test_scheduled_start_is_reported_and_retried_when_group_has_no_free_share(run_with_workers, receiver):
    async def test(engine, other):
        await engine.create_experiment("rival", exclusion_group="home")
        await engine.create_experiment("shop", exclusion_group="home", state="draft")
        await move_to_past(engine, starts_at=1)
        for _ in range(3):
            await run_jobs(engine, other)
        assert "exclusion group 'home'" in engine.catalog.experiments["shop"].definition.start_error
        assert [body["data"]["code"] for body in receiver.list_bodies("health.warning")] == ["start_failed"]

        await engine.experiment_admin.delete_experiment("a test", "rival")
        await run_jobs(engine, other)
        assert await list_automatic_changes(engine) == [("start_failed", "starts_at"), ("start", "starts_at")]
        assert engine.catalog.experiments["shop"].definition.start_error is None

    run_with_workers(test)


def test_scheduled_end_ships_variant_of_verdict(run_with_workers, receiver):
    async def test(engine, other):
        await create_proven_experiment(engine)
        await move_to_past(engine, ends_at=1)
        await run_jobs(engine, other)
        await run_jobs(engine, other)
        assert engine.catalog.experiments["shop"].definition.winner == "b"
        types = [body["type"] for body in receiver.list_bodies()]
        assert types == ["experiment.started", "verdict.reached", "experiment.finished"]

    run_with_workers(test)


def test_auto_finish_waits_while_paused_and_is_turned_off_by_resume(run_with_workers, receiver):
    async def test(engine, other):
        await create_proven_experiment(engine)
        await update(engine, Experiment.pause)
        await update(engine, lambda experiment, now: apply_change(experiment, Change(auto_finish=True), now))
        await run_jobs(engine, other)
        assert await list_automatic_changes(engine) == []

        for _ in range(2):
            await update(engine, Experiment.resume)
            await run_jobs(engine, other)
        assert await list_automatic_changes(engine) == [("finish", "auto_finish")]
        assert engine.catalog.experiments["shop"].definition.state == "running"
        [verdict] = receiver.list_bodies("verdict.reached")
        assert (verdict["data"]["action"], verdict["data"]["variant"]) == ("ship", "b")

    run_with_workers(test)


def test_auto_finish_waits_until_import_is_idle(run_with_workers, monkeypatch):
    async def test(engine, other):
        experiment = await create_proven_experiment(engine)
        await update(engine, lambda experiment, now: apply_change(experiment, Change(auto_finish=True), now))
        await engine.decisions.imports.import_decisions(
            [ImportedDecision(experiment="shop", unit_id="imported", variant="a")]
        )
        assert (await engine.get_stats(experiment))["verdict"]["action"] == "ship"
        for idle_time, changes in ((timedelta(hours=1), []), (timedelta(0), [("finish", "auto_finish")])):
            monkeypatch.setattr("banditd.domain.stats.IMPORT_IDLE_TIME", idle_time)
            await run_jobs(engine, other)
            assert await list_automatic_changes(engine) == changes

    run_with_workers(test)


def test_auto_finish_waits_when_warning_could_change_result(run_with_workers, receiver):
    async def test(engine, other):
        experiment = await create_proven_experiment(engine)
        await update(engine, lambda experiment, now: apply_change(experiment, Change(auto_finish=True), now))
        for _ in range(3):
            for _ in range(500):
                engine.health_signals.record_signal(experiment, "rejected_rewards", "value: not a number")
            stats = await engine.get_stats(experiment)
            await run_jobs(engine, other)
        assert stats["verdict"]["action"] == "ship"
        assert await list_automatic_changes(engine) == []
        [warning] = receiver.list_bodies("health.warning")
        assert (warning["data"]["code"], warning["data"]["affects_result"]) == ("rejected_rewards", True)

    run_with_workers(test)


def test_suspension_is_notified_with_names_escaped(run_with_workers, receiver):
    async def test(engine, other):
        await engine.create_experiment("shop")
        name = "<!channel> & <https://example.com|co>"
        await update(engine, lambda experiment, now: apply_change(experiment, Change(variants=[name]), now))
        await update(engine, lambda experiment, now: experiment.suspend_variant(name, ["errors"], now))
        await update(engine, Experiment.pause)
        await update(engine, lambda experiment, now: experiment.finish("a", now))
        await run_jobs(engine, other)
        [breach] = receiver.list_bodies("guardrail.breached")
        assert (breach["data"]["variant"], breach["data"]["goal"]) == (name, "errors")
        assert "&lt;!channel&gt; &amp; &lt;https://example.com|co&gt;" in breach["text"]
        assert not any("<" in body["text"] for body in receiver.list_bodies())

    run_with_workers(test)


def test_notification_is_not_queued_when_its_change_is_rolled_back(run_with_workers):
    async def test(engine, _):
        await engine.create_experiment("shop", [0])

        def finish_with_new_window(experiment, now):
            return apply_change(experiment.finish("b", now), Change(reward={"window": 5}), now)

        with pytest.raises(ConflictError):
            await update(engine, finish_with_new_window)
        assert [delivery.type for delivery in await engine.outbox.list_deliveries(10)] == [
            "experiment.started"
        ]

    run_with_workers(test)


def test_delivery_keeps_its_id_across_failures_and_workers(run_with_workers, receiver):
    async def test(engine, other):
        await engine.create_experiment("shop")
        for receiver.status, worker in ((500, engine), (307, other)):
            await run_jobs(worker)
            [delivery] = await engine.outbox.list_deliveries(10)
            assert (delivery.status, f"HTTP {receiver.status}" in delivery.error) == ("pending", True)
            assert delivery.next_attempt_at - delivery.created_at >= timedelta(seconds=1)
            await engine.execute_sql("UPDATE notifications SET due_at = 1")

        receiver.status = 204
        await engine.execute_sql(f"UPDATE notifications SET leased_at = {datetime.now(UTC).timestamp()}")
        await run_jobs(engine, other)
        assert len(receiver.requests) == 2
        await engine.execute_sql("UPDATE notifications SET leased_at = leased_at - 21")
        await run_jobs(engine, other)
        assert receiver.requests == [(delivery.id, receiver.list_bodies()[0])] * 3
        assert await engine.outbox.measure_backlog() == (0, 0)

    run_with_workers(test)
