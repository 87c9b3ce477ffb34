"""The policy with weights proportional to the mean reward."""

from typing import ClassVar, Literal

from banditd.learning.knowledge import Knowledge
from banditd.learning.policies.base import Memory, Policy, uniform
from banditd.learning.policies.scale import count_rewards
from banditd.learning.totals import Floats


class ProbabilityMatching(Policy):
    """Allocate traffic in proportion to each variant's mean reward or, if that is minimized, its inverse."""

    type: Literal["probability_matching"] = "probability_matching"

    # Scores are not supported: their zero is arbitrary, so their ratios have no meaning.
    rewards: ClassVar[tuple[str, ...]] = ("binary", "amount")

    def weights(self, knowledge: Knowledge, memory: Memory) -> Floats:
        reward_sum, count = knowledge.totals.reward_sum.clip(min=0), knowledge.totals.count
        if not reward_sum.any():
            return uniform(knowledge.active)
        # Add one average reward to each variant as a prior. Otherwise a mean of 0 would end its traffic.
        reward_count = max(count_rewards(knowledge), 1)
        prior_sum, prior_count = reward_sum.sum() / reward_count, max(knowledge.decisions / reward_count, 1)
        smoothed_mean: Floats = (reward_sum + prior_sum) / (count + prior_count)
        return smoothed_mean**knowledge.reward_sign
