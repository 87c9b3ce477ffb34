"""The policy with constant weights."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import ConfigDict, Field

from banditd.learning.design import Objective
from banditd.learning.knowledge import Knowledge
from banditd.learning.policies.base import Memory, Policy, uniform
from banditd.learning.totals import Floats

Share = Annotated[float, Field(ge=0, le=1e9)]


class Fixed(Policy):
    """A classic A/B test: the traffic split is constant."""

    # The API calls the setting `weights`. The field needs another name, because `weights` is a method.
    model_config = ConfigDict(serialize_by_alias=True)

    type: Literal["fixed"] = "fixed"
    shares: dict[str, Share] | list[Share] | None = Field(None, alias="weights")
    """Relative traffic shares, by variant id or in the order of the variants. The default is an even split.
    A variant added later gets the average share."""

    rewards: ClassVar[tuple[str, ...]] = ("binary", "amount", "score", "preference")
    has_constant_weights: ClassVar[bool] = True

    def check_compatibility(self, objective: Objective, variant_ids: Sequence[str]) -> None:
        super().check_compatibility(objective, variant_ids)
        if self.shares is None:
            return
        shares_by_id = self._get_shares_by_id(variant_ids)
        if len(self.shares) != len(variant_ids) or set(shares_by_id) != set(variant_ids):
            raise ValueError(f"weights must give one share to each variant: {', '.join(variant_ids)}")
        if not any(shares_by_id.values()):
            raise ValueError("weights must not all be 0")

    def weights(self, knowledge: Knowledge, memory: Memory) -> Floats:
        variant_ids = [variant.id for variant in knowledge.design.variants]
        shares_by_id = self._get_shares_by_id(variant_ids)
        if not shares_by_id:
            return uniform(knowledge.active)
        mean_share = sum(shares_by_id.values()) / len(shares_by_id)
        shares = np.array([shares_by_id.get(variant_id, mean_share) for variant_id in variant_ids])
        if not shares[knowledge.active].any():
            shares[0] = 1  # Only the control can be served without having been given a share.
        return shares

    def requires_retired_variant(self, variant_id: str) -> bool:
        return not isinstance(self.shares, dict) or variant_id in self.shares

    def plan_comparison_weight(self, variant_count: int, undecided_count: int) -> float:
        configured = self.shares.values() if isinstance(self.shares, dict) else self.shares
        control, *others = configured or [1.0] * variant_count
        challenger = min(filter(None, others), default=0.0)
        return control * challenger and control * challenger / (control + challenger) / (
            control + sum(others)
        )

    def _get_shares_by_id(self, variant_ids: Sequence[str]) -> dict[str, float]:
        """Return the configured shares by variant id. Variants that were added later are omitted."""
        if isinstance(self.shares, list):
            return dict(zip(variant_ids, self.shares, strict=False))
        return self.shares or {}
