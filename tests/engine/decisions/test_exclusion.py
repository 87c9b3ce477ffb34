"""Exclusion groups. Each engine is a worker, whose catalog stays stale until the test refreshes it."""

import asyncio
from collections import Counter
from datetime import timedelta

import pytest

from banditd.domain.changes import apply_change
from banditd.domain.exclusion_groups import list_exclusion_groups
from banditd.domain.experiment import Experiment
from banditd.domain.lifecycle import build_next_run
from banditd.domain.requests import UnitRequest
from banditd.domain.settings import Change
from banditd.engine.decisions.explanations import explain_choice
from banditd.errors import ConflictError

UNITS = range(400)


async def create_member(engine, experiment_id, traffic):
    await engine.create_experiment(experiment_id, exclusion_group="page", traffic=traffic)


async def update(engine, experiment_id, transition):
    await engine.experiment_admin.update_experiment("a test", "change", experiment_id, transition)


async def change(engine, experiment_id, **fields):
    await update(engine, experiment_id, lambda current, now: apply_change(current, Change(**fields), now))


async def list_enrolled(engine, experiment_id, units=UNITS):
    experiments = [engine.catalog.experiments[experiment_id]]
    results = await asyncio.gather(
        *(engine.decisions.choose_variants(experiments, UnitRequest(unit_id=unit)) for unit in units)
    )
    assert {choice.reason for [choice] in results} <= {"assigned", "sticky", "excluded"}
    return {unit for unit, [choice] in zip(units, results, strict=True) if choice.decision_id}


def test_members_share_no_unit_when_their_shares_change(run_with_engine):
    async def check(engine):
        await create_member(engine, "a", 0.8)
        await create_member(engine, "b", 0.2)
        in_a, in_b = await list_enrolled(engine, "a"), await list_enrolled(engine, "b")
        assert in_a ^ in_b == set(UNITS)
        assert 260 < len(in_a) < 375

        await change(engine, "a", traffic=0.2)
        await change(engine, "b", traffic=0.8)

        assert (await list_enrolled(engine, "a"), await list_enrolled(engine, "b")) == (in_a, in_b)
        assert 260 < len(await list_enrolled(engine, "b", range(400, 800))) < 375
        b = engine.catalog.experiments["b"]
        summaries = [
            (await explain_choice(engine.decisions, b, UnitRequest(unit_id=unit))).summary
            for unit in sorted(in_a)[:20]
        ]
        assert all(summary.startswith("The unit gets a.") for summary in summaries)
        assert any("Another experiment of the exclusion group page" in summary for summary in summaries)

    run_with_engine(check)


def test_racing_workers_enrol_a_unit_once_when_they_disagree_on_the_shares(run_with_engine):
    async def check(stale, current):
        await create_member(stale, "a", 1.0)
        await current.catalog.refresh()
        await change(current, "a", traffic=0.0)
        await create_member(current, "b", 1.0)

        for start in range(0, 400, 50):
            units = range(start, start + 50)
            in_a, in_b = await asyncio.gather(
                list_enrolled(stale, "a", units), list_enrolled(current, "b", units[::-1])
            )
            assert in_a ^ in_b == set(units)
        assert await stale.execute_sql("SELECT count(*) FROM decisions") == [(400,)]

    run_with_engine(check, worker_count=2)


def test_request_without_unit_id_is_enrolled_in_one_member(run_with_engine):
    async def check(engine):
        await create_member(engine, "a", 0.5)
        await create_member(engine, "b", 0.5)
        for _ in range(20):
            choices = await engine.decisions.choose_variants(
                list(engine.catalog.experiments.values()), UnitRequest()
            )
            assert Counter(choice.reason for choice in choices) == {"assigned": 1, "excluded": 1}

    run_with_engine(check)


def test_shares_above_one_are_refused_until_an_experiment_finishes(run_with_engine):
    async def check(engine, other):
        results = await asyncio.gather(
            create_member(engine, "a", 0.7), create_member(other, "a2", 0.7), return_exceptions=True
        )
        [error] = filter(None, results)
        assert "0.7 is more than the 0.3 that is free in the exclusion group 'page'" in str(error)
        await engine.catalog.refresh()
        [first_id] = engine.catalog.experiments
        await create_member(engine, "b", 0.2)
        await update(engine, first_id, Experiment.pause)
        with pytest.raises(ConflictError, match=f"{first_id} has 0.7"):
            await change(engine, "b", traffic=0.31)
        [group] = list_exclusion_groups(member.definition for member in engine.catalog.experiments.values())
        assert group.free_share == 0.1

        await update(engine, first_id, lambda current, now: current.finish("a", now))
        await change(engine, "b", traffic=1.0)

        assert await list_enrolled(engine, "b") == set(UNITS)
        with pytest.raises(ConflictError, match="b has 1"):
            await update(engine, first_id, Experiment.resume)

    run_with_engine(check, worker_count=2)


def test_units_are_released_when_their_experiment_can_count_no_more_rewards(run_with_engine):
    async def check(engine):
        holders = "recent", "closed", "deleted", "departed"
        for index, name in enumerate(holders):
            await create_member(engine, name, 1.0)
            await list_enrolled(engine, name, [index])
            await change(engine, name, traffic=0.0)
        await update(engine, "recent", lambda current, now: current.finish("a", now))
        await update(engine, "closed", lambda current, now: current.finish("a", now - timedelta(days=8)))
        await engine.experiment_admin.delete_experiment("a test", "deleted")
        await change(engine, "departed", exclusion_group=None)

        await create_member(engine, "next", 1.0)

        assert await list_enrolled(engine, "next", range(4)) == {1, 2, 3}
        with pytest.raises(ConflictError, match="its units were released"):
            await update(engine, "closed", Experiment.resume)

    run_with_engine(check)


def test_running_experiment_keeps_its_earlier_units_when_it_joins_a_group(run_with_engine):
    async def check(engine):
        await engine.create_experiment("early", units=range(100))
        await engine.create_experiment("overlapping", units=range(100))
        await change(engine, "early", exclusion_group="page", traffic=0.0)

        await create_member(engine, "late", 1.0)

        assert await list_enrolled(engine, "late") == set(UNITS[100:])
        with pytest.raises(ConflictError, match="may share units with"):
            await change(engine, "overlapping", exclusion_group="page", traffic=0.0)

    run_with_engine(check)


def test_new_run_keeps_its_share_and_enrols_the_units_of_its_earlier_run(run_with_engine):
    async def check(engine):
        await create_member(engine, "a", 0.5)
        await create_member(engine, "b", 0.5)
        in_a, in_b = await list_enrolled(engine, "a"), await list_enrolled(engine, "b")

        await update(engine, "a", lambda current, now: build_next_run(current, now, "running"))

        assert (await list_enrolled(engine, "b"), await list_enrolled(engine, "a")) == (in_b, in_a)

    run_with_engine(check)
