"""The rules that say what a reward means for an experiment, and whether it counts.

Every route, webhook and journal replay uses them in two steps. `build_reward_candidate` applies the
experiment's settings to the request, and `evaluate_reward` compares the candidate with the stored state.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from banditd import limits
from banditd.domain.experiment import Experiment
from banditd.domain.goals import ORDERS_GOAL
from banditd.domain.requests import Reward, RewardFields
from banditd.domain.settings import DEFAULT_GOAL, RewardSettings
from banditd.errors import ForbiddenError, InvalidInputError

Status = Literal["counted", "duplicate", "unmatched", "expired", "queued", "rejected", "unconverted"]


class RewardOutcome(NamedTuple):
    status: Status
    detail: str | None = None


COUNTED = RewardOutcome("counted")
QUEUED = RewardOutcome("queued", "the database is unreachable; the event is queued, and will be counted once")
DUPLICATE_EVENT_ID = RewardOutcome("duplicate", "this event_id was already counted")
ALREADY_CONVERTED = RewardOutcome("duplicate", "this decision has already converted")
ALREADY_SCORED = RewardOutcome("duplicate", "this decision already has a score")
ALREADY_REWARDED = RewardOutcome(
    "duplicate", "this decision already has a reward; give each order an event_id to add them up"
)
NO_DECISION = RewardOutcome("unmatched", "this experiment has no decision for that decision_id or unit_id")
NO_EXPERIMENT = RewardOutcome("unmatched", "no experiment that takes this reward has a decision for its unit")
BEFORE_DECISION = RewardOutcome("unmatched", "the event happened before its decision was made")
AFTER_WINDOW = RewardOutcome(
    "expired", "the event happened after the reward window of its decision had closed"
)

_STATUS_PRECEDENCE = ("queued", "unconverted", "counted", "duplicate", "rejected", "expired", "unmatched")


class RewardCandidate(NamedTuple):
    """A reward for one decision, with the settings that are needed to evaluate it, and without the unit id.

    Journal entries depend on the order of these fields.
    """

    experiment_key: int
    decision_id: str | None
    goal: str
    reward_type: str
    window_seconds: float
    value: float
    currency: str | None
    """The currency that was sent with an amount."""
    event_id: str | None
    occurred_at: float
    received_at: float
    rejection_reason: str | None
    """Why this experiment cannot accept the reward. Another experiment of the same unit still may."""
    is_secondary_goal: bool = False
    declared_currency: str | None = None
    has_value: bool = True
    """False for an event that was sent without a value. It counts as 1, and is no order."""
    keeps_order: bool = False
    """Whether it is a binary reward for an order whose refunds a `refund` goal counts."""
    client_bucket: int | None = None
    """For a secondary goal that a browser key reports, a few bits of a hash of the client's address."""
    unit_digest: str | None = None
    """The keyed hash by which the unit's links are found, if the installation has any."""
    other_decision_ids: Sequence[str] = ()
    """The ids to try if `decision_id` has no decision: those of a UUID's other spellings."""
    is_veto: bool = False
    """Whether its run does not take the reward. If that run enrolled the unit, no earlier run may either."""

    def build_veto(self) -> RewardCandidate:
        return self._replace(is_veto=True, keeps_order=False)

    def build_order_candidate(self) -> RewardCandidate:
        """Return the candidate that keeps this binary reward's order, as an amount of 1 with no currency."""
        return self._replace(
            goal=ORDERS_GOAL, reward_type="amount", is_secondary_goal=True, has_value=True, keeps_order=False
        )


class RewardBalance(NamedTuple):
    """What one decision has earned for one goal."""

    entry_count: int = 0
    total: float | None = None
    converted: bool = False

    def add_value(self, value: float) -> RewardBalance:
        # Round the sum, so that an order that is refunded in parts ends at 0 and not at 4e-15.
        total = value if self.total is None else round(self.total + value, 9)
        return RewardBalance(self.entry_count + 1, total, self.converted or value > 0)


def takes_unit_reward(settings: RewardSettings, reward: RewardFields) -> bool:
    """Return whether an experiment takes part in a reward for one of its goals that names no experiment.

    A purchase has the default goal too, and is never a score.
    """
    if settings.get_goal_type(reward.goal or DEFAULT_GOAL) != "score":
        return True
    return reward.goal is not None and reward.currency is None


def get_occurrence_time(reward: RewardFields, now: float) -> float:
    """Return the Unix time of the event. Raise `InvalidInputError` if it is in the future."""
    occurred_at = reward.occurred_at.timestamp() if reward.occurred_at else now
    if occurred_at > now + limits.MAX_CLOCK_SKEW_SECONDS:
        raise InvalidInputError(f"{occurred_at - now:.0f} seconds in the future", field="occurred_at")
    return occurred_at


def build_reward_candidate(
    experiment_key: int,
    settings: RewardSettings,
    decision_id: str | None,
    reward: RewardFields,
    now: float,
    *,
    is_unit_reward: bool = False,
) -> RewardCandidate:
    """Interpret `reward` under one experiment's settings.

    A unit reward goes to experiments of every type, so a binary one takes any positive value as a conversion.
    """
    goal = reward.goal or settings.goal
    value, currency = reward.value, reward.currency
    is_secondary_goal, reward_type = goal != settings.goal, settings.get_goal_type(goal)
    goal_object = settings.find_goal_object(goal) if is_secondary_goal else None
    if value is None:
        # A goal that is only a name is summed like an amount, with a default value of 1.
        if reward_type == "binary" or (is_secondary_goal and not goal_object):
            value = 1.0
    elif is_unit_reward and reward_type == "binary" and value >= 0:
        value, currency = float(value > 0), None
    is_money = reward_type == "amount" and reward.value is not None
    keeps_order = (
        reward.event_id is not None
        and reward_type == "binary"
        and value == 1
        and settings.has_refund_goal
        and (not is_secondary_goal or reward.currency is not None or reward.value not in (None, 1))
    )
    return RewardCandidate(
        experiment_key,
        decision_id,
        goal,
        reward_type,
        (goal_object and goal_object.window) or settings.window,
        value or 0.0,
        currency if is_money else None,
        None if reward.event_id is None else str(reward.event_id),
        get_occurrence_time(reward, now),
        now,
        _find_rejection_reason(reward_type, value, currency),
        is_secondary_goal,
        settings.currency if is_money else None,
        reward.value is not None,
        keeps_order,
    )


def evaluate_reward(
    candidate: RewardCandidate,
    decided_at: float | None,
    balance: RewardBalance,
    is_event_counted: bool,
    now: float,
) -> RewardOutcome:
    """Decide whether a candidate counts. No value is ever added twice, so any candidate is safe to retry.

    `decided_at` is None if the decision does not exist. `is_event_counted` says whether the candidate's
    `event_id` has been counted for its goal.
    """
    if is_event_counted:
        return DUPLICATE_EVENT_ID
    if decided_at is None:
        return NO_DECISION
    if candidate.rejection_reason:
        return RewardOutcome("rejected", candidate.rejection_reason)
    # A decision that is dated in the future was made before the clock was set back, at an unknown time.
    is_misdated = decided_at > now + limits.MAX_CLOCK_SKEW_SECONDS / 2
    is_undated = candidate.occurred_at == candidate.received_at
    if (
        not (is_misdated and is_undated)
        and candidate.occurred_at < min(decided_at, now) - limits.MAX_CLOCK_SKEW_SECONDS
    ):
        return BEFORE_DECISION
    if candidate.occurred_at > decided_at + candidate.window_seconds:
        return AFTER_WINDOW
    if candidate.reward_type == "binary":
        return ALREADY_CONVERTED if balance.converted else COUNTED
    if candidate.reward_type == "score":
        return ALREADY_SCORED if balance.entry_count else COUNTED
    # Anyone who has the browser key can send a 0 for a secondary goal, so it must not block a conversion.
    is_repeat = balance.converted if candidate.is_secondary_goal and candidate.value else balance.entry_count
    return ALREADY_REWARDED if is_repeat and candidate.event_id is None else COUNTED


def merge_outcomes(outcomes: Iterable[RewardOutcome]) -> RewardOutcome:
    """Return the one outcome that is reported for an event that went to several experiments."""
    return min(outcomes, key=lambda outcome: _STATUS_PRECEDENCE.index(outcome.status), default=NO_EXPERIMENT)


def check_browser_reward(experiment: Experiment, reward: Reward) -> None:
    """Raise `ForbiddenError` unless a browser key, which is public, may report this reward."""
    settings = experiment.reward
    goal = settings.find_goal_object(reward.goal)
    if goal and goal.source != "browser":
        raise ForbiddenError(f'the goal {goal.id!r} is for server keys only, unless its source is "browser"')
    if not goal and settings.source != "browser":
        raise ForbiddenError(
            f'{experiment.id} accepts rewards from server keys only, unless its reward.source is "browser"'
        )
    for field in ("event_id", "occurred_at", "currency"):
        if getattr(reward, field) is not None:
            raise ForbiddenError(f"a browser key may only report a conversion, with no {field}")
    if reward.value not in (None, 0, 1):
        raise ForbiddenError("a browser key may only report a conversion, with no amount")
    if reward.goal and not settings.has_goal(reward.goal):
        raise ForbiddenError(f"a browser key may only report the goals that {experiment.id} declares")


def get_ranked_indexes(experiment: Experiment, ranking: Sequence[str]) -> list[int]:
    """Return the variant indexes of a ranking. Raise `InvalidInputError` if the experiment cannot take it."""
    if experiment.reward.type != "preference":
        raise InvalidInputError(
            f"{experiment.id} takes rewards of type {experiment.reward.type}, not preferences"
        )
    indexes = {variant.id: index for index, variant in enumerate(experiment.variants)}
    for variant_id in ranking:
        if variant_id not in indexes:
            message = f"{variant_id!r} is not one of the variants {', '.join(indexes)}"
            raise InvalidInputError(message, field="ranking")
    if len(set(ranking)) < len(ranking):
        raise InvalidInputError("a variant is listed twice", field="ranking")
    return [indexes[variant_id] for variant_id in ranking]


def _find_rejection_reason(reward_type: str, value: float | None, currency: str | None) -> str | None:
    if reward_type == "preference":
        return "this experiment learns from rankings: send them to its /preferences"
    if reward_type == "refund":
        return "goal: a goal of type refund takes no rewards; send refunds to /refunds"
    if value is None:
        return f"value: required for a reward of type {reward_type}"
    if reward_type == "binary" and value not in (0, 1):
        return "value: a binary reward is 0 or 1; to count money, use a reward of type amount"
    if reward_type == "amount" and value < 0:
        return "value: an amount cannot be negative; send refunds to /refunds"
    if reward_type == "score" and currency:
        return f"currency: a score is not money, so it cannot be in {currency}"
    return None
