"""The base class of the policies, and the weight functions that they share."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np

from banditd.learning.design import Objective
from banditd.learning.knowledge import Knowledge
from banditd.learning.totals import Floats, Mask
from banditd.validation import InputModel

Memory = dict[str, Any]
"""The state that a policy stores between updates. It starts empty, and must be small and JSON-compatible."""


class Policy(InputModel):
    """A rule for allocating new units to variants. The fields of a subclass are its parameters."""

    type: str

    rewards: ClassVar[tuple[str, ...]] = ("binary", "amount", "score")
    """The reward types that this policy supports."""
    has_constant_weights: ClassVar[bool] = False
    """Whether the weights are settings, so that a weight of 0 is deliberate."""

    def check_compatibility(self, objective: Objective, variant_ids: Sequence[str]) -> None:
        """Raise ValueError if this policy does not support `objective` or `variant_ids`."""
        if objective.type not in self.rewards:
            raise ValueError(
                f"the policy {self.type} cannot serve a reward of type {objective.type}: "
                f"the supported types are {', '.join(self.rewards)}"
            )

    def requires_retired_variant(self, variant_id: str) -> bool:
        """Return whether a retired variant belongs among the `variant_ids` of `check_compatibility`."""
        return True

    def weights(self, knowledge: Knowledge, memory: Memory) -> Floats:
        """Return non-negative weights by variant, or by [segment, variant].

        The caller sets the weights of retired variants to 0 and normalizes the others.
        """
        raise NotImplementedError

    def remember(self, knowledge: Knowledge, memory: Memory) -> Memory:
        """Return the memory updated with new evidence.

        An override must not mutate `memory`, and must handle variants added since the previous call.
        """
        return memory

    def plan_comparison_weight(self, variant_count: int, undecided_count: int) -> float:
        """Return p₀·p₁/(p₀ + p₁) for the shares that the control and a challenger get until a verdict.

        `undecided_count` challengers must be tested. The result is 0 if the policy reserves no such shares.
        """
        return 0.0

    def inherit_settings(self, previous: Policy) -> Self:
        """Return this policy as the replacement of `previous`, with the settings that persist if omitted."""
        return self

    def compute_epsilon(self, knowledge: Knowledge) -> float | None:
        """Return the exploration rate ε for the report, or None if the policy has none."""
        return None

    def get_half_life(self) -> float | None:
        """Return the half-life in seconds with which the model discounts evidence, or None."""
        return None

    def compute_next_update_time(self, knowledge: Knowledge) -> float | None:
        """Return when the policy's own schedule next changes its weights, in Unix seconds, or None."""
        return None


def uniform(active: Mask) -> Floats:
    """Return equal weights for the active variants, and 0 for the others."""
    weights: Floats = active / np.count_nonzero(active)
    return weights


def compute_greedy_weights(merit: Floats, active: Mask) -> Floats:
    """Give all weight to the active variant with the highest `merit` on the last axis. Ties share it."""
    merit = np.where(active, merit, -np.inf)
    is_best = merit == merit.max(axis=-1, keepdims=True)
    weights: Floats = is_best / is_best.sum(axis=-1, keepdims=True)
    return weights


def compute_softmax(logits: Floats, active: Mask) -> Floats:
    """Return weights proportional to exp(logits) for the active variants, and 0 for the others."""
    logits = np.where(active, logits, -np.inf)
    odds = np.exp(logits - logits.max())
    weights: Floats = odds / odds.sum()
    return weights


def mix(first: Floats, second: Floats, first_share: float) -> Floats:
    """Return the mixture of two weight arrays in which `first` has the fraction `first_share`."""
    return first_share * first + (1 - first_share) * second
