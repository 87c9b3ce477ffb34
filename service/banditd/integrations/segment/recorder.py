"""Record a batch of Segment messages: links first, then refunds, then rewards."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache, partial
from itertools import batched
from typing import Any

from pydantic import ValidationError

from banditd.domain.reward_rules import RewardOutcome, merge_outcomes
from banditd.domain.settings import DEFAULT_GOAL
from banditd.engine.engine import Engine
from banditd.errors import InvalidInputError, UnavailableError
from banditd.integrations.entries import UnusableEventError
from banditd.integrations.segment.goals import find_purchase_goals, match_goals, validate_for_goal
from banditd.integrations.segment.messages import (
    REFUND_NAMES,
    Translation,
    fold_event_name,
    get_event_name,
    translate_message,
)
from banditd.runtime.clock import get_datetime
from banditd.validation import format_validation_errors

MAX_CANDIDATES_PER_CHUNK = 2_000

_LINK_DETAILS = {
    "conflict": "the anonymous or previous id belongs to another user",
    "limit": "the user has too many ids",
}


@dataclass(slots=True)
class Message:
    """One message, and what has become of it."""

    fields: Any
    event_name: str | None
    goals: Sequence[str | None] = ()
    translation: Translation = field(default_factory=Translation)
    outcomes: list[RewardOutcome] = field(default_factory=list)
    link_status: str | None = None

    @property
    def result(self) -> tuple[str, str | None]:
        """The status, and the reason unless it is a success."""
        if self.outcomes:
            return merge_outcomes(self.outcomes)
        if self.link_status:
            return self.link_status, _LINK_DETAILS.get(self.link_status)
        return "ignored", "no experiment has this event as a goal" if self.event_name else None


async def record_messages(
    engine: Engine, raw_messages: Sequence[Any], clock_skew: timedelta
) -> list[Message]:
    """Record the valid messages. Raise `UnavailableError` unless all of those are stored or queued."""
    now = get_datetime()
    messages = [Message(fields, get_event_name(fields)) for fields in raw_messages]
    goals_by_event = await match_goals(
        engine, {message.event_name for message in messages if message.event_name}
    )
    for message in messages:
        message.goals = goals_by_event.get(message.event_name or "", ())
        try:
            message.translation = translate_message(message.fields, message.goals, now, clock_skew)
        except ValidationError as error:
            _reject_message(engine, message, format_validation_errors(error.errors()))
        except UnusableEventError as error:
            _reject_message(engine, message, str(error))

    try:
        await _record_links(engine, messages)
    except UnavailableError:
        # Links are not journaled. The purchases are, in case the sender gives up before the outage ends.
        await _record_money(engine, messages)
        raise
    await _record_money(engine, messages)
    return messages


def record_unreported_rejections(engine: Engine, messages: Sequence[Message]) -> None:
    """Raise a health warning in each running experiment that a rejected event or refund was meant for."""
    reasons_by_goals: dict[tuple[str | None, ...], list[str]] = {}
    get_purchase_goals = cache(partial(find_purchase_goals, engine))
    for message in messages:
        status, reason = message.result
        if status == "rejected":
            is_refund = fold_event_name(message.event_name or "") in REFUND_NAMES
            goals = tuple(get_purchase_goals() if is_refund else message.goals)
            reasons_by_goals.setdefault(goals, []).append(reason or "")
    for goals, reasons in reasons_by_goals.items():
        list_experiments = engine.catalog.list_experiments_for_goal
        for experiment in {item for goal in goals for item in list_experiments(goal or DEFAULT_GOAL)}:
            definition = experiment.definition
            if definition.state == "running" and definition.reward.type != "preference":
                engine.health_signals.record_signal(experiment, "segment_rejected", reasons[0], len(reasons))


def _reject_message(engine: Engine, message: Message, reason: str) -> None:
    message.outcomes.append(RewardOutcome("rejected", reason))
    for goal in message.goals:
        engine.health_signals.record_installation_signal("rejected_rewards", reason, goal or DEFAULT_GOAL)


async def _record_links(engine: Engine, messages: list[Message]) -> None:
    links = list(dict.fromkeys(link for message in messages if (link := message.translation.link)))
    statuses = dict(zip(links, await engine.links.link_units(links), strict=True))
    for message in messages:
        if link := message.translation.link:
            message.link_status = statuses[link]


async def _record_money(engine: Engine, messages: list[Message]) -> None:
    refunds = [(message, event) for message in messages if (event := message.translation.order_event)]
    if refunds:
        outcomes = await engine.rewards.record_order_events([event for _, event in refunds])
        for (message, _), outcome in zip(refunds, outcomes, strict=True):
            message.outcomes.append(outcome)

    rewards = [
        (message, reward, goal)
        for message in messages
        if (reward := message.translation.reward)
        for goal in message.goals
    ]
    fan_out = max([1, *(engine.rewards.count_listeners(goal) for *_, goal in rewards)])
    for chunk in batched(rewards, max(1, MAX_CANDIDATES_PER_CHUNK // fan_out), strict=False):
        async with engine.rewards.fan_out_limiter.reserve_slot(fan_out * len(chunk)):
            results = await engine.rewards.record_batch(
                validate_for_goal(engine, reward, goal, message.event_name or "")
                for message, reward, goal in chunk
            )
        for (message, *_), result in zip(chunk, results, strict=True):
            if isinstance(result, InvalidInputError):
                message.outcomes.append(RewardOutcome("rejected", str(result)))
            else:
                message.outcomes.append(merge_outcomes(result.values()))
