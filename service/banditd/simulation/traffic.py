"""Generate simulated traffic: arrivals, decisions, rewards and reward delays."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from banditd.learning.totals import Floats, Integers
from banditd.simulation.world import MEDIAN_ORDER_VALUE, ORDER_VALUE_SIGMA, World

REWARD_DTYPE = np.dtype(
    [("decided_at", "f8"), ("received_at", "f8"), ("variant", "i8"), ("segment", "i8"), ("value", "f8")]
)
RewardArray = np.ndarray[tuple[int], np.dtype[np.void]]


class StepEvents(NamedTuple):
    """The decisions and rewards of one step."""

    decision_counts: Integers
    """[segment, variant], for the variants that have weights."""
    total_reward: float
    """The sum of the rewards of this step's decisions, including rewards that arrive in later steps."""
    received_rewards: RewardArray
    """The rewards that arrived during this step, for its own decisions and for earlier ones."""


class TrafficGenerator:
    """Samples the visitors of one run.

    Each variant has its own random streams, so its n-th visitor behaves identically under every policy.
    These common random numbers reduce the variance of the difference between two policies.
    """

    def __init__(self, world: World, rng: np.random.Generator) -> None:
        self._world = world
        self._arrival_rng, self._decision_rng, *variant_rngs = rng.spawn(2 + len(world.rates))
        self._variant_rngs = [variant_rng.spawn(3) for variant_rng in variant_rngs]
        self._pending_rewards: RewardArray = np.empty(0, REWARD_DTYPE)

    def generate_step(self, step: int, weights: Floats) -> StepEvents:
        """Assign the visitors of `step` by `weights`. Every decision is dated at the step's midpoint."""
        world = self._world
        segment_arrivals = self._arrival_rng.multinomial(world.arrivals[step], world.traffic_shares)
        # The last bit of a weight differs between processors, and can change a sample if two weights tie.
        weights = weights.round(10)
        probabilities = weights / weights.sum(axis=1, keepdims=True)
        decision_counts = self._decision_rng.multinomial(segment_arrivals, probabilities)
        return self.generate_rewards(step, decision_counts)

    def generate_rewards(self, step: int, decision_counts: Integers) -> StepEvents:
        """Sample the rewards of the decisions of `step`, which are counted by [segment, variant]."""
        world = self._world
        decided_at = world.get_step_time(step + 0.5)
        new_rewards = [
            self._sample_rewards(step, variant, decision_counts[:, variant], decided_at)
            for variant in np.flatnonzero(decision_counts.sum(axis=0)).tolist()
        ]
        rewards = np.concatenate([self._pending_rewards, *new_rewards], dtype=REWARD_DTYPE, casting="no")
        total_reward = float(rewards["value"][len(self._pending_rewards) :].sum())
        if world.delays is not None:
            is_due = rewards["received_at"] <= world.get_step_time(step + 1)
            self._pending_rewards = rewards[~is_due]
            rewards = rewards[is_due]
        return StepEvents(decision_counts, total_reward, rewards)

    def _sample_rewards(
        self, step: int, variant: int, segment_counts: Integers, decided_at: float
    ) -> RewardArray:
        """Sample the rewards of `variant`, given its number of decisions in each segment."""
        world = self._world
        outcome_rng, order_rng, delay_rng = self._variant_rngs[variant]
        segments = np.arange(len(segment_counts)).repeat(segment_counts)
        rates = world.effective_rates[step, :, variant].repeat(segment_counts)
        if world.noise is None:
            segments = segments[outcome_rng.random(len(rates)) < rates]
        rewards: RewardArray = np.empty(len(segments), REWARD_DTYPE)
        rewards["decided_at"] = decided_at
        rewards["received_at"] = decided_at + self._sample_delays(variant, len(rewards), delay_rng)
        rewards["variant"] = variant
        rewards["segment"] = segments
        if world.noise is not None:
            rewards["value"] = outcome_rng.normal(rates, world.noise)
        elif world.order_sizes is not None:
            rewards["value"] = world.order_sizes[variant] * self._sample_order_values(len(rewards), order_rng)
        else:
            rewards["value"] = 1
        return rewards

    def _sample_order_values(self, count: int, rng: np.random.Generator) -> Floats:
        if self._world.orders is None:
            return MEDIAN_ORDER_VALUE * rng.lognormal(0, ORDER_VALUE_SIGMA, count)
        return self._world.orders.take((rng.random(count) * len(self._world.orders)).astype(int))

    def _sample_delays(self, variant: int, count: int, rng: np.random.Generator) -> Floats | float:
        """Sample delays in seconds by inverse transform, from a lognormal truncated at the reward window."""
        world = self._world
        median_seconds = 0 if world.delays is None else world.delays[variant]
        if not median_seconds:
            return 0.0
        probability_in_window = ndtr(np.log(world.window / median_seconds) / world.delay_spread)
        normal_samples = ndtri(rng.random(count) * probability_in_window)
        delays: Floats = median_seconds * np.exp(world.delay_spread * normal_samples)
        return delays
