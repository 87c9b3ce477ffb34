"""Agents compute the weights of each step of a run, and learn from the events of that step."""

import math
from dataclasses import replace

import numpy as np

from banditd.learning.analysis.report import Report
from banditd.learning.design import Design, Lifespan
from banditd.learning.goals.guardrail import suspend_variants
from banditd.learning.learner import Learner
from banditd.learning.policies import Policy
from banditd.learning.totals import Floats
from banditd.simulation.baselines import BASELINES, VariantTotals
from banditd.simulation.traffic import RewardArray, StepEvents
from banditd.simulation.world import World


class PolicyAgent:
    """Runs one of the service's policies, updating a `Learner` in the same way as the service."""

    def __init__(self, world: World, policy: Policy) -> None:
        self._world = world
        started_at = world.get_step_time(0)
        initial_ids = world.ids[: world.active_variant_counts[0]]
        variants = tuple(Lifespan(variant_id, started_at) for variant_id in initial_ids)
        design = Design(
            variants,
            world.objective,
            world.segments,
            started_at,
            lift_prior=tuple(world.lift_prior),
            goals=world.goal_designs,
            factors=world.factors,
        )
        self._learner = Learner(design, policy)
        self.suspension_steps: dict[int, int] = {}
        """By variant index, the first step in which it was suspended."""
        self._decision_times = np.array([world.get_step_time(step + 0.5) for step in range(world.steps)])
        self._control_probabilities = np.zeros((world.steps, world.segments.count))

    def compute_weights(self, step: int) -> Floats:
        """Add the variants that join at `step`, and return the weights by [segment, variant]."""
        world, learner = self._world, self._learner
        now = world.get_step_time(step)
        if new_ids := world.ids[len(learner.design.variants) : world.active_variant_counts[step]]:
            self._set_variants((*learner.design.variants, *(Lifespan(name, now) for name in new_ids)))
        self._enforce_guardrails(step)
        return self._learner.compute_weights(now)

    def compute_epsilon(self, step: int) -> float:
        """Return the exploration rate at the start of `step`, or NaN if the policy has none."""
        epsilon = self._learner.compute_epsilon(self._world.get_step_time(step))
        return math.nan if epsilon is None else epsilon

    def record_step(self, step: int, weights: Floats, events: StepEvents) -> Floats:
        """Record the `events` that were sampled with `weights`, and return each variant's Q value."""
        segments, variants = events.decision_counts.nonzero()
        self._control_probabilities[step] = weights[:, 0]
        self._learner.add_decisions(
            self._decision_times[step],
            variants,
            segments,
            weights[segments, variants],
            events.decision_counts[segments, variants],
            weights[segments, 0],
        )
        rewards = events.received_rewards
        if len(rewards):
            decision_steps = self._decision_times.searchsorted(rewards["decided_at"])
            self._learner.add_rewards(
                rewards["decided_at"],
                rewards["received_at"],
                rewards["variant"],
                rewards["segment"],
                math.nan,  # The previous value: a simulated decision has at most one reward.
                rewards["value"],
                rewards["value"] > 0,
                self._control_probabilities[decision_steps, rewards["segment"]],
            )
        self._learner.update_policy_memory(self._world.get_step_time(step + 1))
        return self._learner.totals.q

    def record_goal_rewards(self, goal: str, rewards: RewardArray) -> None:
        if len(rewards):
            fields = (rewards[name] for name in ("decided_at", "received_at", "variant", "segment"))
            self._learner.add_goal_rewards(goal, *fields, math.nan, rewards["value"], rewards["value"] > 0)

    def build_report(self, step: int) -> Report:
        """Return the report at the end of `step`."""
        now = self._world.get_step_time(step + 1)
        self._enforce_guardrails(step + 1)
        return self._learner.build_report(now).model_copy(update={"goals": self._learner.analyse_goals(now)})

    def _enforce_guardrails(self, step: int) -> None:
        now = self._world.get_step_time(step)
        if breaches := self._learner.find_breaches(now):
            self.suspension_steps |= dict.fromkeys(breaches, step)
            self._set_variants(suspend_variants(self._learner.design.variants, breaches, now))

    def _set_variants(self, variants: tuple[Lifespan, ...]) -> None:
        previous = self._learner
        design = replace(previous.design, variants=variants)
        self._learner = Learner(design, previous.policy, previous.serialize())
        self._learner.conclusion = previous.conclusion


class BaselineAgent:
    """Runs the baseline `name`. It has the methods of `PolicyAgent`, except `build_report`."""

    def __init__(self, world: World, name: str, rng: np.random.Generator) -> None:
        self._world = world
        self._weight_function = BASELINES[name](world, rng)
        self._totals = VariantTotals(len(world.rates))

    def compute_weights(self, step: int) -> Floats:
        return np.tile(self._weight_function(self._totals, step), (self._world.segments.count, 1))

    def compute_epsilon(self, step: int) -> float:
        return math.nan

    def record_step(self, step: int, weights: Floats, events: StepEvents) -> Floats:
        self._totals.add_events(events)
        return self._totals.compute_means(self._world)
