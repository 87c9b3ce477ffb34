"""Rewards, refunds and maintenance across the runs of one experiment."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from banditd.database.rewards import commit_reward_events
from banditd.domain.changes import apply_change
from banditd.domain.lifecycle import build_next_run
from banditd.domain.requests import Refund, Reward, UnitReward
from banditd.domain.settings import Change
from banditd.engine.maintenance.purge import purge_deleted_experiments


async def restart(engine, units=(), **reward):
    """Begin the next run of `shop` with the `reward` settings, and enrol `units` in it."""

    def begin_next_run(experiment, now):
        return apply_change(build_next_run(experiment, now, "running"), Change(reward=reward), now)

    await engine.experiment_admin.update_experiment("a test", "test", "shop", begin_next_run)
    run = engine.catalog.experiments["shop"]
    await engine.insert_decisions(run, units)
    return run


async def list_reward_sums(engine):
    runs = [*engine.catalog.earlier_runs["shop"], engine.catalog.experiments["shop"]]
    return [sum(item["reward_sum"] for item in (await engine.get_stats(run))["variants"]) for run in runs]


async def send_order(engine, unit, event_id, value=1, **fields):
    reward = UnitReward(unit_id=unit, event_id=event_id, value=value, **fields)
    return (await engine.rewards.record_unit_reward(reward))["shop"].status


def test_reward_counts_in_latest_run_that_enrolled_its_unit(run_with_engine):
    async def test(engine):
        first = await engine.create_experiment("shop", range(6), age_seconds=3600, reward={"type": "amount"})
        await send_order(engine, 0, "before", 1000)
        await restart(engine, [0, 1, 2])
        third = await restart(engine, [2])

        assert await send_order(engine, 0, "before", 1000) == "duplicate"
        await engine.rewards.record_refund(Refund(event_id="before", refunded_total=900))
        await send_order(engine, 1, "second run", 1)
        await send_order(engine, 2, "third run", 2)
        await send_order(engine, 3, "late", 4)
        await send_order(engine, 2, "delayed", 8, occurred_at=datetime.now(UTC) - timedelta(minutes=30))
        for reward in (
            Reward(unit_id=4, value=16),
            Reward(decision_id=first.compute_decision_id(5), value=32),
        ):
            assert (await engine.rewards.record_reward(third, reward)).status == "counted"
        assert await list_reward_sums(engine) == [100 + 4 + 8 + 16 + 32, 1, 2]

        assert (await engine.rewards.record_reward(third, Reward(unit_id=99, value=1))).status == "unmatched"
        runs = [*engine.catalog.earlier_runs["shop"], third]
        assert [(await engine.get_stats(run))["outcomes"]["unmatched"] for run in runs] == [0, 0, 1]

    run_with_engine(test)


def test_earlier_run_takes_no_reward_for_unit_of_later_run_that_cannot_count_it(run_with_engine):
    async def test(engine):
        await engine.create_experiment(
            "shop", range(4), age_seconds=3600, reward={"type": "amount", "window": 86_400}
        )
        await send_order(engine, 0, "before", 100)
        await engine.insert_decisions(await restart(engine, window=1), [1], age_seconds=600)
        await engine.experiment_admin.update_experiment(
            "a test", "pause", "shop", lambda experiment, now: experiment.pause(now - timedelta(minutes=5))
        )
        await restart(engine)
        current = await restart(engine, [0, 2], goal="signup")

        assert await send_order(engine, 0, "before", 100) == "duplicate"
        for unit in (1, 2):
            assert await engine.rewards.record_unit_reward(UnitReward(unit_id=unit, value=1)) == {}
        assert (await engine.rewards.record_reward(current, Reward(unit_id=1, value=1))).status == "expired"
        await send_order(engine, 2, "delayed", 2, occurred_at=datetime.now(UTC) - timedelta(minutes=30))
        await send_order(engine, 3, "late", 4)
        assert await list_reward_sums(engine) == [106, 0, 0, 0]
        assert (await engine.get_stats(current))["outcomes"]["unmatched"] == 0

    run_with_engine(test)


def test_browser_key_cannot_reward_earlier_run_whose_source_is_server(run_with_engine):
    async def test(engine):
        await engine.create_experiment("shop", [0])
        current = await restart(engine, source="browser")
        for client_address, expected_status in (("127.0.0.1", "unmatched"), (None, "counted")):
            outcome = await engine.rewards.record_reward(current, Reward(unit_id=0), client_address)
            assert outcome.status == expected_status

    run_with_engine(test)


@pytest.mark.parametrize("reward_type", ["binary", "amount"])
def test_order_counts_in_one_run_when_worker_has_not_loaded_restart(run_with_engine, reward_type):
    async def test(engine, stale):
        await engine.create_experiment("shop", [0], reward={"type": reward_type})
        await stale.catalog.refresh()
        first = stale.catalog.experiments["shop"]
        await restart(engine, [0, 1])

        assert await send_order(engine, 0, "order") == "counted"
        outcome = await stale.rewards.record_reward(first, Reward(unit_id=0, event_id="order", value=1))
        assert outcome.status == "duplicate"
        assert (await stale.rewards.record_reward(first, Reward(unit_id=1, value=1))).status == "counted"
        assert await list_reward_sums(engine) == [0, 2]

    run_with_engine(test, worker_count=2)


def test_order_counts_in_one_run_when_retry_races_enrolment(run_with_engine):
    async def test(engine, other):
        await engine.create_experiment("shop", [0])
        second = await restart(engine)
        await other.catalog.refresh()
        event = other.rewards.validate_unit_reward(UnitReward(unit_id=0, event_id="order")).candidates
        has_read, may_insert, insert_rows = asyncio.Event(), asyncio.Event(), other.database.insert_rows

        async def insert_when_allowed(rows):
            has_read.set()
            await may_insert.wait()
            await insert_rows(rows)

        other.database.insert_rows = insert_when_allowed
        commit = asyncio.create_task(commit_reward_events(other.database, [event]))
        await has_read.wait()
        await engine.insert_decisions(second, [0])
        assert await send_order(engine, 0, "order") == "counted"
        may_insert.set()
        await commit
        assert await list_reward_sums(engine) == [0, 1]

    run_with_engine(test, worker_count=2)


def test_erasure_retention_and_deletion_cover_every_run(run_with_engine):
    async def test(engine):
        async def count_rows(table):
            return (await engine.execute_sql(f"SELECT count(*) FROM {table}"))[0][0]

        first = await engine.create_experiment("shop", [0, 1], reward={"window": 1000})
        await send_order(engine, 0, "first")
        await engine.insert_decisions(first, [2], age_seconds=10 * 86_400)
        created_at = first.definition.model_dump(mode="json")["created_at"]
        await engine.execute_sql(
            f"UPDATE experiments SET definition = replace(definition, '{created_at}', '2020-01-01T00:00:00Z')"
        )
        second = await restart(engine, [0, 1])
        await send_order(engine, 0, "second")

        assert await engine.erasure.erase_unit("a test", 0) == {"shop": 2}
        assert [await count_rows(table) for table in ("decisions", "rewards", "orders")] == [3, 0, 0]
        await engine.retention.delete_expired_events()
        assert await count_rows("decisions") == 2
        runs = [*engine.catalog.earlier_runs["shop"], second]
        results = [result async for result in engine.checker.check_consistency(runs, repair=False)]
        assert [result[:3] for result in results] == [("shop@1", 3, []), ("shop", 2, [])]

        await engine.experiment_admin.delete_experiment("a test", "shop")
        await purge_deleted_experiments(engine.database)
        assert [await count_rows(table) for table in ("decisions", "results", "variant_stats")] == [0, 0, 0]
        assert (await engine.create_experiment("shop")).definition.run == 1
        assert not engine.catalog.earlier_runs

    run_with_engine(test, retention_days=1)
