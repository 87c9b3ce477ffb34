"""Run the operations of the maintenance commands in the test's process, on the stores of a service."""

import asyncio
from contextlib import ExitStack

from banditd.config import Config
from banditd.engine.engine import Engine
from tests.support.process import wait_until

CACHE_TIMEOUT_SECONDS = 10
"""The commands also wait longer for Redis than a worker does."""


def choose_until_cached(api, redis, experiment_id, unit_id):
    """Request the unit's decision until Redis has it, and return the decision id and its Redis key.

    One request is not enough: a worker drops a cache write that times out or meets an open circuit breaker,
    and caches the decision again only on the unit's next request.
    """

    def find_cached_decision():
        decision_id = api.choose(experiment_id, unit_id)["decision_id"]
        keys = redis.client.keys(f"*{decision_id}")
        return keys and (decision_id, *keys)

    return wait_until(find_cached_decision)


class MaintenanceHarness(ExitStack):
    """Wraps a `Service`, and forwards unknown attributes to it."""

    def __init__(self, service):
        super().__init__()
        self._service = service
        self._engines_by_database_url = {}
        self._runner = self.enter_context(asyncio.Runner())

    def __getattr__(self, name):
        return getattr(self._service, name)

    def run_with_engine(self, operation, **settings):
        """Return `await operation(engine)`. The engine is new, so `operation` may patch it."""

        async def run_operation():
            engine = Engine(Config(**self.settings | settings), CACHE_TIMEOUT_SECONDS)
            try:
                await engine.catalog.refresh()
                return await operation(engine)
            finally:
                await engine.close()

        return asyncio.run(run_operation())

    def check_consistency(self, experiment_id, repair=False):
        """Return the experiment's `CheckResult`."""

        async def run_check():
            engine = self._get_shared_engine()
            await engine.catalog.refresh()
            experiments = [engine.catalog.experiments[experiment_id]]
            [result] = [
                result async for result in engine.checker.check_consistency(experiments, repair=repair)
            ]
            return result

        return self._runner.run(run_check())

    def find_inconsistent_stores(self, experiment_id, repair=False):
        """Return the names of the stores that differ from the experiment's events."""
        return {mismatch.store for mismatch in self.check_consistency(experiment_id, repair).mismatches}

    def count_rows(self, table, experiment_id):
        experiment_key = self.get_experiment_key(experiment_id)
        [(row_count,)] = self.execute_sql(f"SELECT count(*) FROM {table} WHERE experiment = {experiment_key}")
        return row_count

    def get_totals(self, experiment_id):
        """Return the secondary goals' totals, and each variant's count, conversions and reward sum."""
        stats = self.api.get_stats(experiment_id)
        goals = {
            (goal, variant): (row["conversions"], round(row["reward_sum"], 6))
            for goal, by_variant in stats["goals"].items()
            for variant, row in by_variant.items()
        }
        return goals, [
            (variant["count"], variant["conversions"], round(variant["reward_sum"], 6))
            for variant in stats["variants"]
        ]

    def create_populated_experiment(self, unit_count=12, **settings):
        """Create an experiment with repeat orders, a refund and a secondary goal, and return its id.

        The unit ids are `{experiment id}-{index}`.
        """
        reward = {"type": "amount"} | settings.pop("reward", {})
        experiment = self.api.create_experiment(reward=reward, context={"device": ["mobile"]}, **settings)
        events = []
        for index in range(unit_count):
            unit_id = f"{experiment}-{index}"
            self.api.choose(experiment, unit_id, context={"device": "mobile" if index % 3 else "tv"})
            event = {"experiment": experiment, "unit_id": unit_id}
            if index % 2 == 0:
                events.append(event | {"value": 10.1 + index, "event_id": f"{experiment}-order-{index}"})
            if index % 4 == 0:
                events.append(event | {"value": 5, "event_id": f"{experiment}-again-{index}"})
            if index % 3 == 0:
                events.append(event | {"goal": "signup"})
        outcomes = self.api.request_json("POST", "/rewards/batch", {"events": events})["results"]
        assert {outcome["status"] for outcome in outcomes} == {"counted"}
        self.api.request_json("POST", "/refunds", {"event_id": f"{experiment}-order-0", "refunded_total": 4})
        return experiment

    def _get_shared_engine(self):
        """Checks share an engine, because a new one takes longer to warm up than to run the check."""
        database_url = self.settings.get("database_url")
        if database_url not in self._engines_by_database_url:
            engine = Engine(Config(**self.settings), CACHE_TIMEOUT_SECONDS)
            self._engines_by_database_url[database_url] = engine
            self.callback(lambda: self._runner.run(engine.close()))
        return self._engines_by_database_url[database_url]
