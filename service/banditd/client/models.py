"""The argument and result types of the client."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal, NotRequired, Self, TypedDict
from uuid import UUID

Id = str | int | UUID
Number = float | Decimal
Context = Mapping[str, Any]
Reason = Literal[
    "forced",
    "draft",
    "finished",
    "paused",
    "bot",
    "invalid_unit",
    "holdout",
    "ineligible",
    "retired",
    "suspended",
    "sticky",
    "excluded",
    "assigned",
    "degraded",
    "fallback",
]
Status = Literal["counted", "duplicate", "unmatched", "expired", "queued", "rejected", "unconverted"]
LinkStatus = Literal["linked", "duplicate", "conflict"]


@dataclass(frozen=True, slots=True)
class Decision:
    """The variant that a unit gets in one experiment."""

    experiment: str
    variant: str
    reason: Reason
    payload: Any = None
    decision_id: str | None = None
    """None if no decision was recorded, as for a forced variant or a fallback."""
    probability: float | None = None

    @classmethod
    def from_json(cls, body: Mapping[str, Any]) -> Self:
        return cls(*(body[name] for name in cls.__match_args__))


@dataclass(frozen=True, slots=True)
class Judgement:
    """The outcome of a reward, a refund or a ranking."""

    status: Status
    detail: str | None = None
    """The explanation of any status other than `counted`."""
    experiments: dict[str, Judgement] = field(default_factory=dict)
    """For an event of a batch, the outcome in each experiment that it applied to, by experiment id."""

    @classmethod
    def from_json(cls, body: Mapping[str, Any]) -> Judgement:
        return cls(body["status"], body.get("detail"), parse_results_by_experiment(body.get("results", ())))


def parse_results_by_experiment(results: list[dict[str, Any]]) -> dict[str, Judgement]:
    return {result["experiment"]: Judgement.from_json(result) for result in results}


class RewardFields(TypedDict, total=False):
    """The optional fields of a reward."""

    value: Number | None
    event_id: Id | None
    occurred_at: datetime | str | None
    goal: str | None
    currency: str | None


class Event(RewardFields, total=False):
    """One reward of a batch. Without `experiment`, it applies to all of the unit's experiments."""

    experiment: str | None
    unit_id: Id | None
    decision_id: str | None


class Assignment(TypedDict):
    """A decision that another system made."""

    experiment: str
    unit_id: Id
    variant: str
    probability: NotRequired[float | None]
    decided_at: NotRequired[datetime | str | None]
    control_probability: NotRequired[float | None]
    context: NotRequired[Context | None]


@dataclass(frozen=True, slots=True)
class ImportResult:
    status: Literal["recorded", "duplicate", "conflict", "rejected"]
    detail: str | None = None
    """The explanation of any status other than `recorded`."""


class ChooseOptions(TypedDict, total=False):
    """The optional arguments of `choose` and `choose_many`."""

    context: Context | None
    user_agent: str | None
    record: bool


class VariantStats(TypedDict):
    id: str
    retired: bool
    suspended: bool
    count: int
    conversions: int
    reward_sum: float
    q: float
    weight: float
    estimate: float | None
    interval: list[float] | None
    lift: float | None
    lift_interval: list[float] | None
    served_with_control: bool
    capped_orders: int
    uncapped_lift: float | None
    probability_best: float | None
    expected_loss: float | None
    lift_provisional: bool
    notes: list[dict[str, str]]


class GoalStats(TypedDict):
    conversions: int
    reward_sum: float
    q: float
    estimate: float | None
    interval: list[float] | None
    lift: float | None
    lift_interval: list[float] | None
    lift_provisional: bool
    guardrail: Literal["ok", "undecided", "breached"] | None


class Verdict(TypedDict):
    action: Literal["ship", "keep_control", "wait"]
    variant: str | None
    challenger: str | None
    beats_control: list[str]
    waiting_for_guardrails: list[str]
    days_remaining: float | None
    state: Literal["collecting", "winner", "equivalent"]
    winner: str | None
    leader: str | None
    margin: float
    safe_to_finish: bool
    summary: str


class Stats(TypedDict):
    """The JSON response of `/stats`."""

    experiment: str
    run: int
    superseded_at: str | None
    state: Literal["draft", "running", "paused", "finished"]
    policy: str
    variants: list[VariantStats]
    verdict: Verdict
    epsilon: float | None
    order_cap: float | None
    count: int
    pending: int
    gain: float | None
    gain_interval: list[float] | None
    lift_likelihood: list[float] | None
    health: list[dict[str, Any]]
    linking: dict[str, int]
    outcomes: dict[str, int]
    goals: dict[str, dict[str, GoalStats]]
    revenue: dict[str, dict[str, Any]]
    context: dict[str, Any] | None
    factors: dict[str, dict[str, Any]]
    imported_at: str | None
    updated_at: str
