"""The default policy: Thompson sampling from a narrowed posterior, mixed with an optimistic one."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, TypeAdapter, field_validator

from banditd.learning.analysis.control_test import ControlTest
from banditd.learning.analysis.sequential import StratifiedTest
from banditd.learning.design import Duration, Objective
from banditd.learning.knowledge import Knowledge
from banditd.learning.policies.base import Memory, Policy, mix, uniform
from banditd.learning.totals import Floats

OPTIMISM = 1.95
"""The multiple of the exploration bonus added to each mean, so that an underestimated variant recovers."""
SD_SCALE = 0.2
"""The factor on the posterior standard deviations. It is below 1 because optimism already explores."""
OPTIMISTIC_SHARE = 0.45
"""The fraction of traffic allocated by the optimistic posterior. The remainder keeps the leader in service
as a concurrent control: under drift, the effect of a variant that is served alone is not identifiable."""
UNIFORM_SHARE = 0.002
"""The fraction of traffic that is split evenly."""
UNIFORM_SHARE_WITH_PROOF = 0.01
"""The same fraction with a `control_share`. It finds a variant that was abandoned by mistake sooner."""
MIN_FEEDBACK_FOR_PROOF = 100
"""The number of conversions, scores or ranked pairs from which `control_share` is reserved."""
PROOF_BOUNDARY_SCALE = 1.1
"""The multiple of the boundary at which the reservation ends. The excess allows for pending rewards."""

_DURATION_ADAPTER: TypeAdapter[float] = TypeAdapter(Duration)


class Thompson(Policy):
    """Serve each variant by its probability of being the best, and reserve enough traffic to reach a verdict.

    It corrects for delayed rewards, for drift in the reward rate, and for very large orders.
    """

    type: Literal["thompson"] = "thompson"
    control_share: float = Field(0.25, ge=0, le=0.5)
    """The share of new units that the control and its best challenger each keep until the evidence shows
    the result. With 0 the policy only maximizes reward, and seldom reaches a verdict."""
    horizon: Annotated[int, Field(ge=1, le=10**15)] | str | None = None
    """When the experiment will end, if known: a number of decisions, or an ISO 8601 duration of running
    time from the first decision. Exploration decreases as the horizon approaches."""
    half_life: Duration | None = None
    """The age at which evidence has half its weight. Set it if the best variant changes over time."""

    rewards: ClassVar[tuple[str, ...]] = ("binary", "amount", "score", "preference")

    @field_validator("horizon", mode="before")
    @classmethod
    def _parse_horizon(cls, horizon: object) -> object:
        if isinstance(horizon, timedelta):
            horizon = f"PT{horizon.total_seconds():f}S"
        if isinstance(horizon, str) and horizon.isdecimal():
            return int(horizon)
        try:
            if isinstance(horizon, bool) or (isinstance(horizon, str) and not horizon.startswith("P")):
                raise ValueError
            if isinstance(horizon, str):
                _DURATION_ADAPTER.validate_python(horizon)
        except ValueError:
            raise ValueError("must be a number of decisions, or an ISO 8601 duration such as P28D") from None
        return horizon

    def check_compatibility(self, objective: Objective, variant_ids: Sequence[str]) -> None:
        super().check_compatibility(objective, variant_ids)
        if self.half_life is not None and objective.type == "preference":
            raise ValueError(
                "half_life does not apply to a reward of type preference, whose rankings all count equally: "
                "omit half_life"
            )

    def weights(self, knowledge: Knowledge, memory: Memory) -> Floats:
        horizon_factor = max(1 - self._compute_elapsed_fraction(knowledge), 0) ** 0.5
        # Narrow the posterior less while it is still close to the prior for every variant, so that the
        # first few rewards cannot move all the traffic.
        early_sd_scale = min(float(knowledge.posterior.sd.min()) / knowledge.posterior.prior_sd, 1) ** 2 / 2
        optimism = OPTIMISM * horizon_factor
        sd_scale = (SD_SCALE + early_sd_scale) * max(horizon_factor, 0.3)
        weights = np.zeros(knowledge.posterior.mean.shape)
        for model_probability, posterior in knowledge.posteriors:
            stacked = posterior.stack_with_optimistic(optimism)
            neutral_weights, optimistic_weights = stacked.compute_probability_best(sd_scale)
            weights += model_probability * mix(optimistic_weights, neutral_weights, OPTIMISTIC_SHARE)
        if not self.control_share:
            return mix(uniform(knowledge.active), weights, UNIFORM_SHARE)
        weights = mix(uniform(knowledge.active), weights, UNIFORM_SHARE_WITH_PROOF)
        if challenger := _select_challenger(knowledge) or _select_unguarded_leader(knowledge):
            return _raise_weights(weights, [0, challenger], self.control_share)
        return weights

    def plan_comparison_weight(self, variant_count: int, undecided_count: int) -> float:
        return self.control_share * (1 - self.control_share) / undecided_count

    def inherit_settings(self, previous: Policy) -> Self:
        if "control_share" in self.model_fields_set or not isinstance(previous, Thompson):
            return self
        return self.model_copy(update={"control_share": previous.control_share})

    def get_half_life(self) -> float | None:
        return self.half_life

    def compute_next_update_time(self, knowledge: Knowledge) -> float | None:
        is_paused = any(pause_end is None for _, pause_end in knowledge.design.pauses)
        if not isinstance(self.horizon, str) or is_paused or self._compute_elapsed_fraction(knowledge) >= 1:
            return None
        return knowledge.now + max(1, _DURATION_ADAPTER.validate_python(self.horizon) / 200)

    def _compute_elapsed_fraction(self, knowledge: Knowledge) -> float:
        """Return the fraction of the horizon that has elapsed. It can exceed 1."""
        if self.horizon is None or not knowledge.decisions:
            return 0.0
        if isinstance(self.horizon, int):
            return knowledge.decisions / self.horizon
        first_decision_at, _ = knowledge.evidence.time_range
        running_seconds = (
            knowledge.now
            - first_decision_at
            - knowledge.design.compute_paused_seconds(first_decision_at, knowledge.now)
        )
        return max(running_seconds, 0) / _DURATION_ADAPTER.validate_python(self.horizon)


def _select_challenger(knowledge: Knowledge) -> int:
    """Return the index of the best challenger that is not ruled out, or 0 if no result remains to be shown.

    Open periods count in full: they will enter the verdict without more traffic.
    """
    if knowledge.feedback_count < MIN_FEEDBACK_FOR_PROOF or knowledge.personalizing_attributes:
        return 0
    test = ControlTest(
        StratifiedTest(knowledge, bounds_pending=False), knowledge, knowledge.active, PROOF_BOUNDARY_SCALE
    )
    effect = knowledge.mean_effect
    # A variant that would lead without the cap needs traffic to show whether its large orders recur.
    uncapped_leader = int(np.where(knowledge.active, knowledge.uncapped_effect, -np.inf).argmax())
    if uncapped_leader and effect[uncapped_leader] < effect[knowledge.active].max():
        return uncapped_leader
    is_eligible = test.beats_control | (test.challengers & ~test.is_ruled_out)
    challenger = int(np.where(is_eligible, effect, -np.inf).argmax())
    return 0 if test.beats_control[challenger] else challenger


def _select_unguarded_leader(knowledge: Knowledge) -> int:
    """Return the index of the leader if a guardrail is undecided about it, or else 0.

    A guardrail compares with the control, so it can decide nothing while the control has no traffic.
    """
    if not knowledge.design.guardrails:
        return 0
    leader = int(np.where(knowledge.active, knowledge.mean_effect, -np.inf).argmax())
    return leader * any(result.variants[leader].status == "undecided" for result in knowledge.guardrails)


def _raise_weights(weights: Floats, variants: list[int], min_weight: float) -> Floats:
    """Raise `variants` to at least `min_weight` in every segment, taking the shortfall from any surplus."""
    floor = np.zeros(weights.shape[1])
    floor[variants] = min_weight
    surplus = np.maximum(weights - floor, 0)
    raised: Floats = floor + surplus * (1 - floor.sum()) / np.maximum(
        surplus.sum(axis=1, keepdims=True), 1e-30
    )
    return raised
