"""Routes for current results, their history, the change log and planning."""

import asyncio
from datetime import datetime
from typing import Annotated

from fastapi import Query

from banditd.domain.planning import Plan, PlanRequest
from banditd.domain.stats import LoggedChange, Stats
from banditd.learning.analysis.report import Interval
from banditd.validation import OutputModel
from banditd.web.responses import JsonBytesResponse
from banditd.web.routing import ADMINS, READERS, ContextDependency, ExperimentId, Router

router = Router("results")
BeforeRevision = Annotated[
    int | None, Query(ge=0, lt=2**63, description="Only changes with a lower `revision`.")
]
PageSize = Annotated[int, Query(ge=1, le=1000)]
RunNumber = Annotated[int | None, Query(ge=1, description="The run to read. By default, the current one.")]


class VariantPoint(OutputModel):
    id: str
    count: int
    q: float
    weight: float
    estimate: float | None
    interval: Interval | None
    probability_best: float | None


class Point(OutputModel):
    """A subset of `/stats` at one point in time."""

    updated_at: datetime
    count: int
    gain: float | None
    gain_interval: Interval | None
    epsilon: float | None
    variants: list[VariantPoint]


class History(OutputModel):
    points: list[Point]


class Overview(OutputModel):
    experiments: list[Stats]


class Changes(OutputModel):
    changes: list[LoggedChange]
    """Newest first."""


@router.route("GET", "/experiments/{experiment_id}/stats", READERS, name="stats", response_model=Stats)
async def get_stats(
    context: ContextDependency, experiment_id: ExperimentId, run: RunNumber = None
) -> JsonBytesResponse:
    """Return the counts, Q values, weights, estimates and verdict."""
    experiment = await context.engine.catalog.get_run(experiment_id, run)
    stats_json = await context.engine.queries.get_stats_json(experiment)
    return JsonBytesResponse(stats_json.encode())


@router.route("GET", "/stats", READERS, name="overview", response_model=Overview)
async def get_overview(context: ContextDependency) -> JsonBytesResponse:
    """Return the last computed results of every experiment, with few goals and at most two segments."""
    rows, _ = await context.engine.queries.get_overview()

    def serialize_overview() -> bytes:
        # Validation adds the fields that a report of an earlier release lacks.
        experiments = [Stats.model_validate_json(row.report) for row in rows]
        return Overview(experiments=experiments).model_dump_json().encode()

    return JsonBytesResponse(await asyncio.to_thread(serialize_overview))


@router.route("POST", "/plan", READERS)
async def plan_experiment(body: PlanRequest) -> Plan:
    """Estimate how long an experiment on conversions will take to reach a verdict. Nothing is stored."""
    return body.build_plan()


@router.route("GET", "/experiments/{experiment_id}/history", READERS, name="history", response_model=History)
async def get_history(
    context: ContextDependency,
    experiment_id: ExperimentId,
    points: Annotated[int, Query(ge=2, le=2000)] = 200,
    run: RunNumber = None,
) -> JsonBytesResponse:
    """Return the weights, estimates and gain since the start, sampled at about `points` times."""
    experiment = await context.engine.catalog.get_run(experiment_id, run)
    return JsonBytesResponse(await context.engine.queries.get_history_json(experiment, points))


@router.route("GET", "/experiments/{experiment_id}/changes", READERS, name="experiment_changes")
async def list_experiment_changes(
    context: ContextDependency,
    experiment_id: ExperimentId,
    before: BeforeRevision = None,
    limit: PageSize = 100,
) -> Changes:
    """List the changes to this experiment, each with its actor and time."""
    experiment = await context.engine.catalog.get_experiment(experiment_id)
    return Changes(changes=await context.engine.change_log.list_changes(experiment.id, before, limit))


@router.route("GET", "/changes", ADMINS, name="changes")
async def list_changes(
    context: ContextDependency, before: BeforeRevision = None, limit: PageSize = 100
) -> Changes:
    """List all changes to experiments and keys."""
    return Changes(changes=await context.engine.change_log.list_changes(None, before, limit))
