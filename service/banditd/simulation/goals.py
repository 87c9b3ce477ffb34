"""The ground truth of a simulated secondary goal."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import TypeAdapter

from banditd.bandit.arguments import parse_setting
from banditd.domain.goals import Goal
from banditd.learning.design import GoalDesign, GoalType

_GOAL_ADAPTER = TypeAdapter(Goal)


@dataclass(frozen=True)
class WorldGoal:
    """Its fields mean the same as those of `World`, whose drift it shares. Its events are independent of the
    primary goal's.
    """

    id: str
    rates: Sequence[float]
    direction: Literal["maximize", "minimize"] = "maximize"
    guardrail: float | None = None
    """The relative harm that is tolerated."""
    window: float | None = None
    """In seconds. By default, it is the world's."""
    delays: Sequence[float] | None = None
    noise: float | None = None
    order_sizes: Sequence[float] | None = None

    def build_design(self, default_window: float) -> GoalDesign:
        """Raise ValueError if the service would refuse the goal."""
        goal_type: GoalType = (
            "score" if self.noise is not None else "amount" if self.order_sizes else "binary"
        )
        window = default_window if self.window is None else self.window
        fields = {
            "type": goal_type,
            "direction": self.direction,
            "window": window,
            "guardrail": self.guardrail,
        }
        return parse_setting("goals", _GOAL_ADAPTER, {"id": self.id} | fields).build_design(default_window)
