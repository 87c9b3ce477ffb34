"""Reports that are computed while a goal awaits its rebuild."""

import time

from banditd.database import results
from banditd.domain.settings import RewardSettings
from banditd.engine.results.model_updater import compute_model_update
from tests.support.guardrails import ERROR_GUARDRAIL


def test_stored_report_is_out_of_date_until_the_goal_is_rebuilt(run_with_engine):
    async def test(engine):
        experiment = await engine.create_experiment("shop", range(6), age_seconds=60)
        await engine.get_stats(experiment)
        reward = RewardSettings(other_goals=[ERROR_GUARDRAIL])
        await engine.experiment_admin.update_experiment(
            "a test", "update", "shop", lambda current, _: current.model_copy(update={"reward": reward})
        )

        async def update_model_and_check_report():
            [versioned] = await engine.aggregate_once(experiment)
            await engine.goal_rebuilder.request_rebuild(versioned, is_awaited=False)
            update = compute_model_update(versioned, retry_seconds=600)
            await engine.database.write(lambda connection: results.save_model_updates(connection, [update]))
            _, is_current = await engine.database.read(
                lambda connection: results.find_report(connection, experiment.key, time.time())
            )
            return is_current

        assert not await update_model_and_check_report()
        await engine.goal_rebuilder.rebuild_next_experiment()
        assert await update_model_and_check_report()

    run_with_engine(test)
