"""Match the names of Segment events to the goals of experiments."""

from collections.abc import Collection

from banditd.domain.requests import UnitReward
from banditd.domain.settings import DEFAULT_GOAL
from banditd.engine.catalog.loaded_experiment import LoadedExperiment
from banditd.engine.engine import Engine
from banditd.engine.rewards.service import ValidatedReward
from banditd.errors import InvalidInputError
from banditd.integrations.segment.messages import PURCHASE_NAMES, fold_event_name

type GoalsByEvent = dict[str, list[str | None]]
"""By event name. None is the default goal."""


async def match_goals(engine: Engine, event_names: Collection[str]) -> GoalsByEvent:
    """Return the goals of each event. Raise `UnavailableError` if the experiments may be out of date."""
    if not event_names:
        return {}
    known_goals = _find_goals(engine, event_names).values() if engine.catalog.is_loaded else ()
    await engine.rewards.refresh_targets({goal for goals in known_goals for goal in goals} or {None})
    return _find_goals(engine, event_names)


def validate_for_goal(
    engine: Engine, reward: UnitReward, goal: str | None, event_name: str
) -> ValidatedReward | InvalidInputError:
    """Prepare `reward` for one of its event's goals, or return the reason why no experiment accepts it."""
    try:
        validated = engine.rewards.validate_unit_reward(reward.model_copy(update={"goal": goal}))
    except InvalidInputError as error:
        return error
    folded_name = fold_event_name(event_name)
    is_named_goal = fold_event_name(goal or DEFAULT_GOAL) == folded_name
    indexes = [
        index
        for index, experiment in enumerate(validated.experiments)
        if _takes_rewards(experiment, goal or DEFAULT_GOAL)
        # Where a purchase has a goal of its own name, the default goal means something else.
        and (is_named_goal or folded_name not in map(fold_event_name, experiment.definition.reward.goal_ids))
    ]
    return validated._replace(
        candidates=[validated.candidates[index] for index in indexes],
        experiments=[validated.experiments[index] for index in indexes],
    )


def find_purchase_goals(engine: Engine) -> list[str | None]:
    return _find_goals(engine, ["Order Completed"])["Order Completed"]


def _takes_rewards(experiment: LoadedExperiment, goal: str) -> bool:
    """A goal of type `refund` is fed by refunds, even if it has the name of their event."""
    return experiment.definition.reward.get_goal_type(goal) != "refund"


def _find_goals(engine: Engine, event_names: Collection[str]) -> GoalsByEvent:
    catalog, purchase_goal = engine.catalog, engine.config.webhook_goal
    goals_by_folded_name: dict[str, list[str]] = {}
    for goal in catalog.list_goals():
        goals_by_folded_name.setdefault(fold_event_name(goal), []).append(goal)

    def has_listeners(goal: str) -> bool:
        return bool(catalog.list_unreadable_experiments_for_goal(goal)) or any(
            _takes_rewards(experiment, goal) for experiment in catalog.list_experiments_for_goal(goal)
        )

    goals_by_event: GoalsByEvent = {}
    for name in event_names:
        goals: list[str | None] = [*goals_by_folded_name.get(fold_event_name(name), ())]
        if fold_event_name(name) in PURCHASE_NAMES:
            goals.append(purchase_goal)
        if name.isprintable():
            goals.append(name)  # The goals of an unreadable experiment are not listed.
        goals_by_event[name] = [goal for goal in dict.fromkeys(goals) if has_listeners(goal or DEFAULT_GOAL)]
    return goals_by_event
