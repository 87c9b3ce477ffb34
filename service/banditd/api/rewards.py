"""Routes that record rewards, refunds and rankings."""

from collections.abc import Iterable
from typing import Any

import orjson
from pydantic import ConfigDict, Field, SkipValidation, ValidationError
from pydantic_core import to_json

from banditd import limits
from banditd.api.invalid_rewards import record_invalid_body, record_invalid_event
from banditd.domain.requests import Preference, Refund, Reward, UnitReward
from banditd.domain.reward_rules import (
    COUNTED,
    QUEUED,
    RewardOutcome,
    Status,
    check_browser_reward,
    merge_outcomes,
)
from banditd.domain.settings import Name
from banditd.engine.engine import Engine
from banditd.engine.rewards.service import ValidatedReward
from banditd.errors import ForbiddenError, InvalidInputError
from banditd.validation import InputModel, OutputModel, format_validation_errors
from banditd.web.browser_clients import record_browser_reward
from banditd.web.rate_limit import get_client_address
from banditd.web.responses import JsonBytesResponse
from banditd.web.routing import CHOOSERS, SERVERS, ContextDependency, ExperimentId, RequestContext, Router
from banditd.web.visibility import get_experiment_for_browser_reward

_OUTCOMES_PER_CANDIDATE = 16
"""A batch keeps only its outcomes until it responds, and this many take the memory of one candidate."""

router = Router("reward")


class Judgement(OutputModel):
    status: Status
    detail: str | None = None
    """The reason, for every status except `counted`."""


class ExperimentJudgement(Judgement):
    experiment: str


class Judgements(OutputModel):
    results: list[ExperimentJudgement]
    """One for each experiment that tracks the goal and has a decision for the unit."""


class BatchEvent(Reward):
    experiment: Name | None = None
    """Without it, the event goes to all of the unit's experiments that track the goal."""


class Batch(InputModel):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"events": [{"experiment": "button", "unit_id": "visitor-42"}]}]}
    )

    events: list[SkipValidation[BatchEvent]] = Field(max_length=limits.MAX_EVENTS_PER_BATCH)


class BatchJudgement(Judgement):
    index: int
    """The event's index in the batch, from 0."""
    results: list[ExperimentJudgement]


class BatchJudgements(OutputModel):
    results: list[BatchJudgement]


def _build_route_options(name: str, model: type[OutputModel]) -> dict[str, Any]:
    """Return the options of a fast-path route that responds with 202 if its event goes to the journal."""
    queued = {"model": model, "description": "The database is unreachable; the event is in the journal."}
    return {"name": name, "fast_path": True, "response_model": model, "responses": {202: queued}}


@router.route(
    "POST",
    "/experiments/{experiment_id}/reward",
    CHOOSERS,
    on_invalid_body=record_invalid_body,
    **_build_route_options("reward", Judgement),
)
async def record_reward(
    context: ContextDependency, experiment_id: ExperimentId, body: Reward
) -> JsonBytesResponse:
    """Record a reward for one decision. `counted` means committed, and a retry is never counted twice."""
    engine = context.engine
    if context.key.role == "browser":
        outcome = await _record_reward_from_browser(context, experiment_id, body)
    else:
        outcome = await engine.rewards.record_reward(await engine.catalog.get_experiment(experiment_id), body)
    if outcome is COUNTED:
        return JsonBytesResponse(b'{"status":"counted"}')
    return _build_response(_serialize_outcome(outcome), [outcome])


@router.route(
    "POST",
    "/rewards",
    SERVERS,
    on_invalid_body=record_invalid_body,
    **_build_route_options("reward_unit", Judgements),
)
async def record_unit_reward(context: ContextDependency, body: UnitReward) -> JsonBytesResponse:
    """Record a reward in each of a unit's experiments that tracks the goal.

    A binary experiment counts any positive value as 1.
    """
    outcomes = await context.engine.rewards.record_unit_reward(body)
    return _build_response({"results": _serialize_outcomes(outcomes)}, outcomes.values())


@router.route("POST", "/rewards/batch", SERVERS, **_build_route_options("reward_batch", BatchJudgements))
async def record_batch(context: ContextDependency, body: Batch) -> JsonBytesResponse:
    """Record many events in order. An invalid one is `rejected` at its index, and the others are kept."""
    engine = context.engine
    await engine.rewards.refresh_targets(*_list_targets(body.events))
    candidate_count = sum(_count_candidates(engine, event) for event in body.events)
    if candidate_count > limits.MAX_CANDIDATES_PER_BATCH:
        raise InvalidInputError(
            f"counted once for each experiment with their goal, they are {candidate_count:,}, and the limit"
            f" is {limits.MAX_CANDIDATES_PER_BATCH:,}; send smaller batches",
            field="events",
        )
    async with engine.rewards.fan_out_limiter.reserve_slot(candidate_count // _OUTCOMES_PER_CANDIDATE):
        event_results = await engine.rewards.record_batch(
            _validate_event(engine, event) for event in body.events
        )
    results, merged_outcomes = [], []
    for index, event_result in enumerate(event_results):
        if isinstance(event_result, InvalidInputError):
            outcome, experiment_results = RewardOutcome("rejected", str(event_result)), []
        else:
            outcome, experiment_results = (
                merge_outcomes(event_result.values()),
                _serialize_outcomes(event_result),
            )
        merged_outcomes.append(outcome)
        result = {"index": index, **_serialize_outcome(outcome), "results": experiment_results}
        # A long list is encoded at once, because its dictionaries take twice the memory of its JSON.
        results.append(orjson.Fragment(to_json(result)) if len(experiment_results) > 10 else result)
    return _build_response({"results": results}, merged_outcomes)


@router.route("POST", "/refunds", SERVERS, **_build_route_options("refund", Judgement))
async def record_refund(context: ContextDependency, body: Refund) -> JsonBytesResponse:
    """Subtract a refund from an order in every experiment that counts it, even if the order arrives later."""
    outcome = await context.engine.rewards.record_refund(body)
    return _build_response(_serialize_outcome(outcome), [outcome])


@router.route(
    "POST",
    "/experiments/{experiment_id}/preferences",
    SERVERS,
    name="prefer",
    fast_path=True,
    response_model=Judgement,
)
async def record_ranking(
    context: ContextDependency, experiment_id: ExperimentId, body: Preference
) -> JsonBytesResponse:
    """Record a ranking of variants, in an experiment whose reward type is `preference`."""
    experiment = await context.engine.catalog.get_experiment(experiment_id)
    outcome = await context.engine.rewards.record_ranking(experiment, body)
    return _build_response(_serialize_outcome(outcome), [outcome])


def _count_candidates(engine: Engine, raw_event: object) -> int:
    if not isinstance(raw_event, dict) or raw_event.get("experiment") is not None:
        return 1
    goal = raw_event.get("goal")
    return engine.rewards.count_listeners(goal) if isinstance(goal, str | None) else 1


def _list_targets(raw_events: Iterable[object]) -> tuple[set[str | None], set[str]]:
    """Return the goals of the events that name no experiment, and the experiments that the others name."""
    goals: set[str | None] = set()
    experiment_ids = set()
    for event in raw_events:
        match event:
            case {"experiment": str(experiment_id)}:
                experiment_ids.add(experiment_id)
            case {"unit_id": _, "goal": str(goal)}:
                goals.add(goal)
            case {"unit_id": _}:
                goals.add(None)
    return goals, experiment_ids


async def _record_reward_from_browser(
    context: RequestContext, experiment_id: str, reward: Reward
) -> RewardOutcome:
    engine = context.engine
    experiment = await get_experiment_for_browser_reward(context, experiment_id, reward.goal)
    try:
        check_browser_reward(experiment.definition, reward)
    except ForbiddenError as error:
        engine.health_signals.record_signal(experiment, "rejected_browser_rewards", str(error))
        raise
    outcome = await engine.rewards.record_reward(experiment, reward, get_client_address(context.scope))
    if outcome is COUNTED:
        await record_browser_reward(context, experiment, reward)
    return outcome


def _validate_event(engine: Engine, raw_event: object) -> ValidatedReward | InvalidInputError:
    """Validate one event of a batch. Its error is returned, not raised, so that the other events proceed."""
    try:
        event = BatchEvent.model_validate(raw_event)
    except ValidationError as error:
        message = format_validation_errors(error.errors())
        record_invalid_event(engine, raw_event, message)
        return InvalidInputError(message)
    try:
        if event.experiment is not None:
            if not (experiment := engine.catalog.find_servable_experiment(event.experiment)):
                return InvalidInputError(f"there is no experiment {event.experiment!r}")
            return engine.rewards.validate_reward(experiment, event)
        if "unit_id" not in event.model_fields_set or event.decision_id is not None:
            message = "an event requires a unit_id, or an experiment with a decision_id"
            record_invalid_event(engine, raw_event, message)
            return InvalidInputError(message)
        return engine.rewards.validate_unit_reward(event)
    except InvalidInputError as error:
        return error


def _serialize_outcome(outcome: RewardOutcome) -> dict[str, str]:
    if outcome.detail:
        return {"status": outcome.status, "detail": outcome.detail}
    return {"status": outcome.status}


def _serialize_outcomes(outcomes: dict[str, RewardOutcome]) -> list[dict[str, str]]:
    return [{"experiment": name, **_serialize_outcome(outcome)} for name, outcome in outcomes.items()]


def _build_response(body: object, outcomes: Iterable[RewardOutcome]) -> JsonBytesResponse:
    return JsonBytesResponse(orjson.dumps(body), 202 if QUEUED in outcomes else 200)
