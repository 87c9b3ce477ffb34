"""Rewards and refunds in any order, in any batches and concurrently, compared with a reference model."""

import asyncio
import json
import random
import time
from collections import defaultdict
from datetime import UTC, datetime

import pytest

from banditd.database.rewards import commit_reward_events
from banditd.domain.currency import RateUpdate
from banditd.domain.orders import OrderEvent
from banditd.domain.requests import Refund, Reward, UnitReward

REWARD_TYPES = ("binary", "amount", "score")
AMOUNT = {"type": "amount"}
UNITS = range(12)


class ReferenceModel:
    """A direct implementation of the reward rules, for decisions whose windows are all open."""

    def __init__(self):
        self.accounts, self.refunded_totals = defaultdict(list), {}

    def apply_reward(self, reward_type, event):
        goal = event.goal or "conversion"
        if event.event_id and any(
            (entry_type, entry_goal, order) == (reward_type, goal, event.event_id)
            for (entry_type, entry_goal, _), entries in self.accounts.items()
            for order, _ in entries
        ):
            return "duplicate"
        if event.unit_id not in UNITS:
            return "unmatched"
        entries = self.accounts[reward_type, goal, event.unit_id]
        is_duplicate_by_type = {
            "binary": any(value for _, value in entries),
            "score": entries,
            "amount": entries and not event.event_id,
        }
        if event.goal and event.value and not is_duplicate_by_type["binary"]:
            is_duplicate_by_type["amount"] = False  # A secondary goal's 0 blocks no later value.
        if is_duplicate_by_type["amount" if event.goal else reward_type]:
            return "duplicate"
        entries.append((event.event_id, event.value))
        return "counted"

    def apply_refund(self, refund):
        if refund.refunded_total <= self.refunded_totals.get(refund.event_id, 0):
            return "duplicate"
        self.refunded_totals[refund.event_id] = refund.refunded_total
        return "counted"

    def get_totals(self, reward_type, goal, variant):
        accounts = [self.accounts[reward_type, goal, unit] for unit in UNITS if unit % 3 == variant]
        refunded_totals = self.refunded_totals if reward_type == "amount" or goal != "conversion" else {}
        if goal != "conversion":  # An id that an order of the primary goal has is refunded only there.
            order_ids = {order for unit in UNITS for order, _ in self.accounts["amount", "conversion", unit]}
            refunded_totals = {
                order: total for order, total in refunded_totals.items() if order not in order_ids
            }
        net_total = sum(
            max(0, value - refunded_totals.get(order, 0)) for entries in accounts for order, value in entries
        )
        return sum(any(value for _, value in entries) for entries in accounts), net_total


def generate_event(rng, orders):
    """Return (reward type, reward) or (None, refund). Each experiment is named after its reward type."""
    order = rng.choice(orders)
    if rng.random() < 0.25:
        return None, Refund(event_id=order, refunded_total=rng.choice([3, 8, 50]))
    reward_type, goal = rng.choice(REWARD_TYPES), rng.choice([None, None, "tip"])
    value = rng.choice([0, 1] if reward_type == "binary" and not goal else [0, 5, 20])
    event_id = rng.choice([None, order, order])
    return reward_type, Reward(
        unit_id=rng.randrange(len(UNITS) + 1), goal=goal, value=value, event_id=event_id
    )


def test_random_event_sequences_match_the_reference_model(run_with_engine):
    async def test(engine):
        rng, reference = random.Random(1), ReferenceModel()
        experiments = {
            reward_type: await engine.create_experiment(reward_type, UNITS, reward={"type": reward_type})
            for reward_type in REWARD_TYPES
        }
        for batch_index in range(60):
            orders = [f"order-{index}" for index in range(batch_index, batch_index + 4)]
            batch = [generate_event(rng, orders) for _ in range(rng.choice([1, 3, 20]))]
            outcomes = await asyncio.gather(
                *(
                    engine.rewards.record_reward(experiments[reward_type], event)
                    if reward_type
                    else engine.rewards.record_refund(event)
                    for reward_type, event in batch
                )
            )
            expected = [
                reference.apply_reward(reward_type, event) if reward_type else reference.apply_refund(event)
                for reward_type, event in batch
            ]
            assert [outcome.status for outcome in outcomes] == expected
            if batch_index % 10 == 9:
                for reward_type, experiment in experiments.items():
                    stats = await engine.get_stats(experiment)
                    for variant_index, variant in enumerate(stats["variants"]):
                        for goal, goal_stats in (
                            ("conversion", variant),
                            ("tip", stats["goals"]["tip"][variant["id"]]),
                        ):
                            assert (
                                goal_stats["conversions"],
                                goal_stats["reward_sum"],
                            ) == reference.get_totals(reward_type, goal, variant_index)
                        assert (variant["count"], goal_stats["q"]) == (4, goal_stats["reward_sum"] / 4)

    run_with_engine(test)


ORDER = Reward(unit_id=1, value=100, event_id="order", currency="EUR")
REFUND = Refund(event_id="order", refunded_total=15)


@pytest.mark.parametrize(
    ("slow_event", "fast_event", "status", "total"),
    [
        (ORDER, REFUND, "counted", 85),
        (REFUND, ORDER, "counted", 85),
        (ORDER, ORDER.model_copy(update={"unit_id": 2, "value": 7}), "duplicate", 7),
        (ORDER, Reward(unit_id=1, value=7, event_id="another"), "counted", 107),
        (ORDER, Reward(unit_id=2, value=7, currency="XXX"), "unconverted", 7),
    ],
)
def test_event_is_evaluated_again_when_another_commits_between_its_read_and_write(
    run_with_engine, slow_event, fast_event, status, total
):
    async def test(engine, other_engine):
        experiment = await engine.create_experiment("shop", UNITS, reward=AMOUNT)
        insert_rows, pending_events = engine.database.insert_rows, [fast_event]

        async def commit_event(database, event):
            refund = OrderEvent("order", None, 15, time.time())
            entry = (
                refund if event is REFUND else engine.rewards.validate_reward(experiment, event).candidates
            )
            [[outcome]] = await commit_reward_events(database, [entry])
            return outcome.status

        async def insert_after_fast_event(rows):
            while pending_events:
                assert await commit_event(other_engine.database, pending_events.pop()) == "counted"
            await insert_rows(rows)

        engine.database.insert_rows = insert_after_fast_event
        assert await commit_event(engine.database, slow_event) == status
        stats = await engine.get_stats(experiment)
        assert sum(variant["reward_sum"] for variant in stats["variants"]) == total

    run_with_engine(test, worker_count=2)


def test_first_currency_wins_within_a_batch(run_with_engine):
    async def test(engine):
        experiment = await engine.create_experiment("shop", UNITS, reward=AMOUNT)
        orders = [
            Reward(unit_id=unit, value=1, currency=currency)
            for unit, currency in enumerate(["EUR", "JPY", "EUR"])
        ]
        batch_outcomes = await engine.rewards.record_batch(
            [engine.rewards.validate_reward(experiment, order) for order in orders]
        )
        assert [outcomes["shop"].status for outcomes in batch_outcomes] == ["counted"] * 3
        assert (await engine.get_stats(experiment))["revenue"]["conversion"]["currency"] == "EUR"

    run_with_engine(test)


def test_first_positive_amount_sets_the_goal_currency_for_rewards_and_refunds(run_with_engine):
    async def test(engine):
        await engine.exchange_rates.set_rates("a test", RateUpdate(rates={"USD": 1.1}))
        euros = await engine.create_experiment("euros", UNITS, reward=AMOUNT)
        dollars = await engine.create_experiment("dollars", UNITS, reward=AMOUNT | {"currency": "USD"})
        for experiment, fields in (
            (euros, {"unit_id": 0, "goal": "cart", "currency": "USD"}),
            (euros, {"unit_id": 0, "value": 0, "currency": "USD"}),
            (euros, {"unit_id": 1, "value": 1, "currency": "EUR"}),
            (euros, {"unit_id": 2, "value": 0, "currency": "USD"}),
            (euros, {"unit_id": 1, "value": 100, "event_id": "order"}),
            (dollars, {"unit_id": 1, "value": 110, "event_id": "order"}),
        ):
            assert (await engine.rewards.record_reward(experiment, Reward(**fields))).status == "counted"
        for total, currency, status in (
            (1500, "XXX", "unconverted"),
            (50, "EUR", "counted"),
            (55, "USD", "duplicate"),
        ):
            refund = Refund(event_id="order", refunded_total=total, currency=currency)
            assert (await engine.rewards.record_refund(refund)).status == status
        variants = [(await engine.get_stats(experiment))["variants"][1] for experiment in (euros, dollars)]
        assert [variant["reward_sum"] for variant in variants] == [51, 55]

    run_with_engine(test)


def test_delta_has_the_segment_and_receipt_time_of_a_reward(run_with_engine):
    async def test(engine):
        experiment = await engine.create_experiment("shop", UNITS, age_seconds=3600)
        await engine.rewards.record_reward(experiment, Reward(unit_id=5, occurred_at=time.time() - 3000))
        deltas = [json.loads(text) for _, text, _ in await engine.execute_sql("SELECT * FROM additions")]
        [[change]] = [delta["rewards"]["conversion"] for delta in deltas if "rewards" in delta]
        decided_at, received_at, *other_fields = change
        assert received_at - decided_at >= 3600
        assert other_fields == [2, 1, None, 1, True, None, pytest.approx(received_at - 3000, abs=5)]

    run_with_engine(test)


def test_unit_reward_is_interpreted_with_the_settings_of_each_experiment(run_with_engine):
    async def test(engine):
        await engine.create_experiment("converted", UNITS, age_seconds=100, reward={"currency": "EUR"})
        reported = await engine.create_experiment(
            "reported", UNITS, reward={"goal": "visit", "other_goals": ["conversion"]}
        )
        await engine.create_experiment("paused", UNITS, age_seconds=100, reward={"window": 20})
        paused_at = datetime.fromtimestamp(time.time() - 90, UTC)
        await engine.experiment_admin.update_experiment(
            "a test", "pause", "paused", lambda experiment, _: experiment.pause(paused_at)
        )

        async def record_purchase(unit, value, **fields):
            outcomes = await engine.rewards.record_unit_reward(
                UnitReward(unit_id=unit, value=value, **fields)
            )
            return {experiment_id: outcome.status for experiment_id, outcome in outcomes.items()}

        assert await record_purchase(0, 30, currency="USD") == {"converted": "counted", "reported": "counted"}
        assert (await record_purchase(1, 0, occurred_at=paused_at))["paused"] == "counted"
        reward_sums = {}
        for experiment in engine.catalog.experiments.values():
            reward_sums[experiment.id] = [
                variant["reward_sum"] for variant in (await engine.get_stats(experiment))["variants"]
            ]
        assert reward_sums["converted"] == [1, 0, 0]
        assert (await engine.get_stats(reported))["goals"]["conversion"]["a"]["reward_sum"] == 30

    run_with_engine(test)
