"""The rows that a link leaves behind, from its reviews to the deletion of an experiment."""

from datetime import timedelta

import pytest

from banditd.domain.requests import Refund, UnitRequest, UnitReward
from banditd.engine.links import review, service, unmatched_rewards
from banditd.engine.maintenance.purge import purge_deleted_experiments


@pytest.fixture(autouse=True)
def _skip_delays(monkeypatch):
    monkeypatch.setattr(service, "MAX_CURRENT_AGE_SECONDS", 0)
    monkeypatch.setattr(review, "FINAL_REVIEW_DELAY_SECONDS", 0)
    monkeypatch.setattr(unmatched_rewards, "ROWS_PER_DELETION", 1)


async def choose(engine, experiment, unit_id):
    [choice] = await engine.decisions.choose_variants([experiment], UnitRequest(unit_id=unit_id))
    return choice.decision_id


async def run_reviews(engine):
    await engine.execute_sql("UPDATE pending_links SET due_at = 0")
    await engine.link_review.review_due_links()


def test_review_counts_a_concurrent_decision_and_deletes_unused_rows(run_with_engine):
    async def test(engine):
        experiment = await engine.create_experiment("used", units=[1], age_seconds=60)
        await engine.create_experiment("unused")
        assert await engine.links.link_units([(2, 1), ("null", 1)]) == ["linked", "invalid"]
        await engine.insert_decisions(experiment, [2])  # Its `choose` had looked for a link too early.
        assert await choose(engine, experiment, 2) == experiment.compute_decision_id(1)
        await run_reviews(engine)
        assert (await engine.get_stats(experiment))["linking"] == {
            "two_variant_people": 1,
            "later_decisions": 1,
        }
        assert await engine.execute_sql("SELECT experiment FROM decision_links") == [(experiment.key,)] * 2
        assert not await engine.execute_sql("SELECT * FROM pending_links")

        # Retention erases the time of a decision, here that of the later one first.
        later_id = experiment.compute_decision_id(2)
        await engine.execute_sql(f"UPDATE decisions SET decided_at = -1 WHERE id = '{later_id}'")
        assert await choose(engine, experiment, 2) == experiment.compute_decision_id(1)

        await engine.experiment_admin.delete_experiment("a test", "used")
        await purge_deleted_experiments(engine.database)
        assert not await engine.execute_sql("SELECT * FROM decision_links")

    run_with_engine(test)


async def send_order(engine, unit_id, value):
    reward = UnitReward(unit_id=unit_id, value=value, event_id=f"order-{value}")
    return list(await engine.rewards.record_unit_reward(reward))


async def get_revenue(engine, experiment):
    return sum(variant["reward_sum"] for variant in (await engine.get_stats(experiment))["variants"])


def test_unmatched_reward_counts_once_when_a_link_gives_it_an_earlier_decision(run_with_engine):
    async def test(engine):
        await engine.links.link_units([("a", "b")])
        experiments = [
            await engine.create_experiment(name, reward={"type": "amount"})
            for name in ("of-visitor", "of-user", "after-order")
        ]
        await choose(engine, experiments[0], "visitor")
        await choose(engine, experiments[1], "user")
        assert await send_order(engine, "user", 10) == ["of-user"]
        await engine.rewards.record_refund(Refund(event_id="order-10", refunded_total=3))
        await choose(engine, experiments[2], "visitor")
        for alias in ("visitor", "another visitor"):
            await engine.links.link_units([("user", alias)])
            await run_reviews(engine)
            assert [await get_revenue(engine, experiment) for experiment in experiments] == [7, 7, 0]

    run_with_engine(test)


def test_unmatched_reward_is_deleted_by_erasure_and_by_expiry(run_with_engine):
    async def test(engine):
        await engine.create_experiment("shop")
        await send_order(engine, "before the first link", 1)
        await engine.links.link_units([("user", "visitor")])
        for value, unit_id in enumerate(("visitor", "erased", "expired", "expired", "kept"), 2):
            await send_order(engine, unit_id, value)
        for unit_id in ("user", "erased"):
            await engine.erasure.erase_unit("a test", unit_id)
        await engine.execute_sql(
            "UPDATE unmatched_rewards SET received_at = received_at - 3601"
            " WHERE received_at < (SELECT max(received_at) FROM unmatched_rewards)"
        )
        assert len(await engine.execute_sql("SELECT id FROM unmatched_rewards")) == 3
        await engine.link_review.delete_unmatched_rewards()
        [(candidates_json,)] = await engine.execute_sql("SELECT candidates_json FROM unmatched_rewards")
        assert "order-6" in candidates_json
        assert "kept" not in candidates_json

    run_with_engine(test)


def test_retention_deletes_decision_links_only_when_experiment_is_finished(run_with_engine):
    age = timedelta(days=9)

    def backdate_experiment(experiment, now):
        backdated = experiment.model_copy(update={"created_at": now - age})
        return backdated.finish("a", now) if experiment.id == "finished" else backdated

    async def test(engine):
        for state in ("running", "finished"):
            await engine.create_experiment(state, units=[1], age_seconds=age.total_seconds())
            await engine.experiment_admin.update_experiment("a test", "change", state, backdate_experiment)
        await engine.links.link_units([(2, 1)])
        await run_reviews(engine)
        assert len(await engine.execute_sql("SELECT experiment FROM decision_links")) == 2
        await engine.retention.delete_expired_events()
        running = engine.catalog.experiments["running"]
        assert await engine.execute_sql("SELECT experiment FROM decision_links") == [(running.key,)]
        assert await choose(engine, running, 2) == running.compute_decision_id(1)

    run_with_engine(test, retention_days=1)


def test_link_covers_an_experiment_that_its_worker_has_not_loaded(run_with_engine):
    async def test(first, second):
        await first.catalog.refresh()
        await first.links.link_units([("a", "b")])
        experiment = await second.create_experiment("new")
        decision_id = await choose(second, experiment, "visitor")
        await first.links.link_units([("user", "visitor")])
        assert await choose(second, experiment, "user") == decision_id

    run_with_engine(test, worker_count=2)
