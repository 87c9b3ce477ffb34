"""The settings of a secondary goal."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from banditd.domain.names import Name
from banditd.learning.design import Duration, GoalDesign, GoalType
from banditd.validation import InputModel

ORDERS_GOAL = "(orders)"
"""The account in which the orders of a binary goal are kept, so that a `refund` goal sees their refunds."""

_NAME_ADAPTER: TypeAdapter[str] = TypeAdapter(Name)


class Goal(InputModel):
    """A secondary goal. It is analysed like the primary one, and does not direct the traffic."""

    id: Name
    type: GoalType = "binary"
    """`binary`, `amount` and `score` are as for the primary goal. `refund` counts the units that had an order
    refunded, and is fed by refunds."""
    direction: Literal["maximize", "minimize"] = "maximize"
    """Whether a higher or a lower value is better. A `refund` goal is always minimized."""
    window: Duration | None = None
    """The time after a decision during which an event counts. By default, it is `reward.window`."""
    source: Literal["server", "browser"] = "server"
    """`browser` lets the public key report this goal, even in an experiment that is hidden from it."""
    guardrail: float | None = Field(None, ge=0, le=1_000, strict=True)
    """The relative harm that is tolerated: 0.1 means 10%. A variant that is proven worse is suspended."""

    @model_validator(mode="before")
    @classmethod
    def _set_refund_direction(cls, fields: object) -> object:
        is_refund = isinstance(fields, dict) and fields.get("type") == "refund"
        return {"direction": "minimize"} | fields if is_refund else fields  # type: ignore[operator]

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if problem := self._find_contradiction():
            raise ValueError(f"goal {self.id!r}: {problem}")
        return self

    def build_design(self, default_window: float) -> GoalDesign:
        return GoalDesign(self.id, self.type, self.window or default_window, self.direction, self.guardrail)

    def _find_contradiction(self) -> str | None:
        if self.id == ORDERS_GOAL:
            return "this id is reserved; choose another"
        if self.source == "browser" and self.type != "binary":
            return f"source 'browser' requires type binary, got type {self.type}"
        if self.type == "refund" and self.direction != "minimize":
            return "type refund requires direction 'minimize', got 'maximize'"
        if self.guardrail is None:
            return None
        if self.window is None:
            return "a guardrail must state its own window, because it cannot act before that has closed"
        if self.guardrail >= 1 and self.direction == "maximize" and self.type != "score":
            return (
                f"guardrail must be below 1 with direction 'maximize', got {self.guardrail:g}, which could"
                " never be breached; 0.1 tolerates a drop of 10%"
            )
        return None


def _parse_entry(entry: object) -> object:
    """Validate an entry as the one union member that its JSON type selects, so that an error names one."""
    if isinstance(entry, dict | Goal):
        return Goal.model_validate(entry)
    return _NAME_ADAPTER.validate_python(entry)


GoalEntry = Annotated[Name | Goal, BeforeValidator(_parse_entry)]
"""A name stands for an amount whose default is 1, with the experiment's window and source."""


def get_goal_id(entry: str | Goal) -> str:
    return entry if isinstance(entry, str) else entry.id


def check_refund_goals(primary_type: str, entries: Sequence[str | Goal]) -> None:
    """Raise ValueError if a `refund` goal could never have an event, because no goal takes orders."""
    types = {primary_type, *("amount" if isinstance(entry, str) else entry.type for entry in entries)}
    for entry in entries:
        if isinstance(entry, Goal) and entry.type == "refund" and types.isdisjoint({"amount", "binary"}):
            raise ValueError(
                f"goal {entry.id!r}: type refund requires a goal of type amount or binary, which takes the"
                f" orders, got a reward of type {primary_type}; add such a goal to other_goals"
            )


def check_goal_ids(primary_goal: str, entries: Sequence[str | Goal]) -> None:
    """Raise ValueError if a goal object shares its id. A repeated name is harmless, and is accepted."""
    counts = Counter(map(get_goal_id, entries))
    for entry in entries:
        if isinstance(entry, Goal) and entry.id == primary_goal:
            raise ValueError(f"goal {entry.id!r} is the primary goal, so other_goals cannot define it")
        if isinstance(entry, Goal) and counts[entry.id] > 1:
            raise ValueError(f"goal {entry.id!r} is listed twice in other_goals")
