"""`Bandit`: validates calls, appends them to an event history, and queries a learner."""

import math
import random
from bisect import bisect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from banditd.bandit.arguments import (
    Time,
    is_in_range,
    parse_reward_values,
    parse_setting,
    parse_timestamp,
    parse_timestamps,
)
from banditd.bandit.history import History
from banditd.domain.settings import CompleteFactors, RewardSettings
from banditd.learning.analysis.report import Report
from banditd.learning.design import Design, Lifespan, Segments, check_design_size
from banditd.learning.factors import FactorLevels, add_levels, list_combinations
from banditd.learning.learner import Learner
from banditd.learning.model.lift_prior import DEFAULT_LIFT_PRIOR, LiftPrior
from banditd.learning.policies import AnyPolicy, Policy
from banditd.learning.totals import Floats

Context = Mapping[str, str | None]

MAX_DECISION_COUNT = 10**15
MIN_PROBABILITY = 1e-12
SNAPSHOT_TTL_SECONDS = 1.0
SNAPSHOT_MAX_EVENT_GROWTH = 1.01
"""`choose` recomputes its weights when the event count has grown by this factor."""

_POLICY_ADAPTER: TypeAdapter[Policy] = TypeAdapter(AnyPolicy)
_REWARD_ADAPTER = TypeAdapter(RewardSettings)
_ATTRIBUTES_ADAPTER = TypeAdapter(dict[str, list[str]])
_LIFT_PRIOR_ADAPTER: TypeAdapter[LiftPrior] = TypeAdapter(LiftPrior)
_FACTORS_ADAPTER: TypeAdapter[dict[str, list[Any]]] = TypeAdapter(CompleteFactors)
_VARIANTS_ADAPTER = TypeAdapter(list[str])


class _ServedWeights(NamedTuple):
    """Weights that decisions made from `valid_from` to `valid_until` are assumed to be sampled from."""

    weights: Floats
    valid_from: float
    valid_until: float


class Bandit:
    """An in-memory experiment. Its weights are a deterministic function of its settings, history and time.

    `policy`, `reward`, `context` and `factors` have the same format as in `POST /experiments`. A policy
    name alone selects that policy with its default parameters. `seed` makes `choose` reproducible.
    `lift_prior` is an experiment's field of that name, or the result of `learn_lift_prior`.
    Every time parameter is a datetime or Unix seconds, and defaults to the current time.
    """

    def __init__(
        self,
        variants: Sequence[str] = (),
        policy: Mapping[str, Any] | Policy | str | None = None,
        reward: Mapping[str, Any] | RewardSettings | None = None,
        context: Mapping[str, Sequence[str]] | None = None,
        seed: int | None = None,
        lift_prior: Sequence[float] = DEFAULT_LIFT_PRIOR,
        *,
        factors: FactorLevels | None = None,
    ) -> None:
        variant_ids = parse_setting("variants", _VARIANTS_ADAPTER, variants)
        factors = parse_setting("factors", _FACTORS_ADAPTER, factors or {})
        if factors and variant_ids:
            raise ValueError("give either variants or factors, whose combinations are the variants")
        if factors:
            variant_ids = list(list_combinations(factors))
        if not variant_ids or not all(variant_ids) or len(set(variant_ids)) < len(variant_ids):
            raise ValueError(f"variants must be one or more unique, non-empty names, not {variant_ids}")
        attributes = parse_setting("context", _ATTRIBUTES_ADAPTER, context or {})
        check_design_size(len(variant_ids), attributes)
        if policy is None or isinstance(policy, str):
            policy = {"type": policy or "thompson"}
        if not isinstance(policy, Policy):
            policy = parse_setting("policy", _POLICY_ADAPTER, policy)
        self.policy = policy
        self.reward = parse_setting("reward", _REWARD_ADAPTER, reward or {})
        self.policy.check_compatibility(self.reward, variant_ids)
        self._variant_indexes = {variant: index for index, variant in enumerate(variant_ids)}
        self._segments = Segments(attributes)
        # The initial variants are valid at any time, so the learner measures time from the first decision.
        lifespans = tuple(Lifespan(variant, -math.inf) for variant in variant_ids)
        prior_weights = parse_setting("lift_prior", _LIFT_PRIOR_ADAPTER, lift_prior)
        design = Design(
            lifespans,
            self.reward,
            self._segments,
            0.0,
            lift_prior=prior_weights,
            factors=factors,
            goals=self.reward.build_goal_designs(),
        )
        self._history = History(design, self.policy)
        # The prefix decorrelates this stream from `random.seed(seed)`, which may drive a caller's rewards.
        self._random = random.Random(None if seed is None else f"banditd {seed}")
        self._last_decision_at = -math.inf
        self._event_count = 0
        self._served_weights: _ServedWeights | None = None
        self._snapshot: tuple[list[str], list[list[float]], list[list[float]]] = ([], [], [])
        """What `choose` samples from: the variant ids, and the weights and cumulative weights by segment."""
        self._snapshot_at = 0.0
        self._snapshot_event_limit = 0.0

    def weights(self, at: Time | None = None, context: Context | None = None) -> dict[str, float]:
        """Return each variant's share of new units, computed from the events up to `at`."""
        now = parse_timestamp(at)
        weights = self._history.get_learner(now).compute_weights(now)
        self._served_weights = _ServedWeights(weights, now, math.inf)
        segment_weights = weights[self._get_segment_index(context)].tolist()
        return dict(zip(self._variant_indexes, segment_weights, strict=False))

    def choose(self, at: Time | None = None, context: Context | None = None) -> str:
        """Sample a variant, record the decision, and return the variant's name.

        Like the service, this samples from a snapshot of the weights. The snapshot is recomputed after
        one second, or when the number of events has grown by 1%.
        """
        now, segment = parse_timestamp(at), self._get_segment_index(context)
        if (
            self._event_count >= self._snapshot_event_limit
            or not 0 <= now - self._snapshot_at < SNAPSHOT_TTL_SECONDS
        ):
            self._refresh_snapshot(now)
        variant_ids, weights, cumulative_weights = self._snapshot
        thresholds = cumulative_weights[segment]
        variant_index = bisect(thresholds, self._random.random() * thresholds[-1])
        probabilities = weights[segment]
        self._history.add_decisions(
            now, variant_index, segment, probabilities[variant_index], 1, probabilities[0]
        )
        if now > self._last_decision_at:
            self._last_decision_at = now
        self._event_count += 1
        return variant_ids[variant_index]

    def record_decisions(
        self,
        counts: Mapping[str, int],
        at: Time | None = None,
        context: Context | None = None,
        probabilities: Mapping[str, float] | None = None,
    ) -> None:
        """Record how many units were assigned to each variant.

        `probabilities` are the weights that the decisions were sampled from. They default to the
        last result of `weights`, or else to the weights at `at`.
        """
        now, segment = parse_timestamp(at), self._get_segment_index(context)
        if not hasattr(counts, "items"):
            raise ValueError(f"counts must be a mapping from variant to decision count, not {counts!r}")
        decisions = []
        for variant, count in counts.items():
            if not (is_in_range(count, 0, MAX_DECISION_COUNT) and count == int(count)):
                raise ValueError(
                    f"counts[{variant!r}] must be an integer from 0 to {MAX_DECISION_COUNT:g}, not {count!r}"
                )
            variant_index = self._get_variant_index(variant, now if count else math.inf)
            if not count:
                continue
            if probabilities is not None and not is_in_range(probabilities.get(variant), MIN_PROBABILITY, 1):
                raise ValueError(
                    f"probabilities[{variant!r}] must be above 0 and at most 1, "
                    f"not {probabilities.get(variant)!r}"
                )
            decisions.append((variant, variant_index, int(count)))
        # Out-of-order decisions use the latest weights, because earlier weights would need a replay per call.
        self._last_decision_at = max(self._last_decision_at, now)
        learner = self._history.update_policy_memory(self._last_decision_at)
        if probabilities is None:
            segment_weights = self._infer_sampling_weights(learner)[segment].tolist()
            probabilities = dict(zip(self._variant_indexes, segment_weights, strict=False))
        control_probability = probabilities.get(self._history.design.variants[0].id, math.nan)
        if not is_in_range(control_probability, 0, 1):
            control_probability = math.nan
        for variant, variant_index, count in decisions:
            self._history.add_decisions(
                now, variant_index, segment, probabilities[variant], count, control_probability
            )
            self._event_count += count

    def record_rewards(
        self,
        variant: str,
        values: Iterable[float],
        decided_at: Time | Iterable[Time] | None = None,
        at: Time | Iterable[Time] | None = None,
        context: Context | None = None,
        goal: str | None = None,
    ) -> None:
        """Record one value per rewarded decision, for the primary goal or for one of `reward.other_goals`.

        `decided_at` and `at` are each one time for all values, or one time per value. A reward counts
        from `at`, which may be in the future. A reward outside its decision's window is dropped.
        `decided_at` defaults to `at`, which is correct for immediate rewards. For a `refund` goal, 1 stands
        for a unit that had an order refunded.
        """
        goal_index = self._get_goal_index(goal)
        objective = self.reward if goal_index is None else self._history.design.goals[goal_index].objective
        reward_values = parse_reward_values(objective.type, values)
        count = len(reward_values)
        received_times = parse_timestamps("at", at, count)
        decision_times = received_times
        if decided_at is not None:
            decision_times = parse_timestamps("decided_at", decided_at, count)
        variant_index = self._get_variant_index(variant, min(decision_times) if count else math.inf)
        segment = self._get_segment_index(context)
        unrewarded_count = self._history.count_unrewarded(variant_index, segment, goal_index)
        if count > unrewarded_count:
            segment_text = f" in {self._segments.get_context(segment)}" if self._segments.values else ""
            raise ValueError(
                f"more rewards than decisions: {count:,} values for {variant!r}{segment_text}, which has "
                f"{unrewarded_count:,} unrewarded decisions; record the decisions first, "
                "and then at most one value per decision"
            )
        self._history.add_rewards(
            decision_times, received_times, variant_index, segment, reward_values, goal_index
        )
        self._event_count += count

    def record_rankings(self, rankings: Iterable[Sequence[str]], at: Time | None = None) -> None:
        """Record rankings. Each lists two or more variants, ordered from best to worst."""
        if self.reward.type != "preference":
            raise ValueError(f"record_rankings requires a reward of type preference, not {self.reward.type}")
        now = parse_timestamp(at)
        index_rankings = []
        for ranking in rankings:
            if isinstance(ranking, str) or len(set(ranking)) < max(2, len(ranking)):
                raise ValueError(f"a ranking must list two or more unique variants, not {ranking!r}")
            index_rankings.append([self._get_variant_index(variant, now) for variant in ranking])
        for index_ranking in index_rankings:
            self._history.add_ranking(now, index_ranking)
        self._event_count += len(index_rankings)

    def add_variant(self, variant: str, at: Time | None = None) -> None:
        """Add a variant that receives traffic from `at`. Variants must be added in time order."""
        if not isinstance(variant, str) or not variant or variant in self._variant_indexes:
            raise ValueError(f"variant must be a unique, non-empty name, not {variant!r}")
        self._add_variants([variant], parse_timestamp(at), self._history.design.factors)

    def _add_variants(self, variants: list[str], now: float, factors: FactorLevels) -> None:
        lifespans = self._history.design.variants
        if now < lifespans[-1].added_at:
            raise ValueError(
                f"variants must be added in time order: at is {now}, "
                f"but {lifespans[-1].id!r} was added at {lifespans[-1].added_at}"
            )
        # `Segments.values` starts with the implicit value "other", which the size check adds again.
        attributes = {name: values[1:] or values for name, values in self._segments.values.items()}
        check_design_size(len(lifespans) + len(variants), attributes)
        self._variant_indexes |= {variant: index for index, variant in enumerate(variants, len(lifespans))}
        self._history.design = replace(self._history.design, factors=factors)
        self._set_variants([*lifespans, *(Lifespan(variant, now) for variant in variants)])

    def add_level(self, factor: str, level: str | float | bool, at: Time | None = None) -> None:
        """Add a level to a factor. Its combinations become variants that receive traffic from `at`."""
        design, now = self._history.design, parse_timestamp(at)
        factors = parse_setting("factors", _FACTORS_ADAPTER, add_levels(design.factors, {factor: [level]}))
        self._add_variants(
            [name for name in list_combinations(factors) if name not in self._variant_indexes], now, factors
        )

    def get_levels(self, variant: str) -> dict[str, Any]:
        """Return the level of each factor in a combination, which is its payload in the service."""
        factors = self._history.design.factors
        if not factors or variant not in (combinations := list_combinations(factors)):
            raise ValueError(f"variant {variant!r} is not a combination of factors")
        return combinations[variant]

    def retire_variant(self, variant: str, at: Time | None = None) -> None:
        """Stop assigning units to `variant` from `at`. Its history is kept."""
        lifespans, now = list(self._history.design.variants), parse_timestamp(at)
        variant_index = self._get_variant_index(variant, now)
        if variant_index == 0:
            raise ValueError(f"cannot retire variant {variant!r}: it is the control")
        if lifespans[variant_index].retired_at is None:
            lifespans[variant_index] = replace(lifespans[variant_index], retired_at=now)
            self._set_variants(lifespans)

    def resume_variant(self, variant: str, at: Time | None = None) -> None:
        """Serve a suspended variant again. The guardrails that it breaches at `at` no longer suspend it."""
        now = parse_timestamp(at)
        index, goals = self._get_variant_index(variant, now), self.report(now).goals
        lifespans = list(self._history.design.variants)
        breached_goals = (goal for goal, stats in goals.items() if stats[variant].guardrail == "breached")
        overridden_goals = tuple(dict.fromkeys((*lifespans[index].breached_goals, *breached_goals)))
        lifespans[index] = replace(lifespans[index], suspended_at=None, breached_goals=overridden_goals)
        self._set_variants(lifespans)

    def report(self, at: Time | None = None) -> Report:
        """Return the results in the format of `/stats`, computed from the events up to `at`."""
        now = parse_timestamp(at)
        learner = self._history.get_learner(now)
        return learner.build_report(now).model_copy(update={"goals": learner.analyse_goals(now)})

    def _refresh_snapshot(self, now: float) -> None:
        weights = self._history.update_policy_memory(now).compute_weights(now)
        self._snapshot = (list(self._variant_indexes), weights.tolist(), weights.cumsum(axis=1).tolist())
        self._snapshot_at = now
        self._snapshot_event_limit = self._event_count * SNAPSHOT_MAX_EVENT_GROWTH

    def _infer_sampling_weights(self, learner: Learner) -> Floats:
        """Return the weights that the latest decisions are assumed to be sampled from.

        A batch may be recorded in several calls, one per segment, and all of them must use the same
        weights. A policy with memory may learn from the probabilities, so its weights are always
        recomputed: otherwise a call to `weights`, which is read-only, could change later results.
        """
        now, served = self._last_decision_at, self._served_weights
        if (
            served is not None
            and not learner.memory
            and served.valid_from <= now <= served.valid_until
            and served.weights.shape[1] == len(learner.design.variants)
        ):
            weights = served.weights
        else:
            weights = learner.compute_weights(now)
        self._served_weights = _ServedWeights(weights, now, now)
        return weights

    def _set_variants(self, lifespans: list[Lifespan]) -> None:
        self._history.set_variants(lifespans)
        self._snapshot_event_limit = 0  # Invalidates the snapshot.

    def _get_variant_index(self, variant: str, decided_at: float) -> int:
        """Return the index of `variant`. Raise ValueError if it does not exist at `decided_at`."""
        index = self._variant_indexes.get(variant)
        if index is None:
            raise ValueError(f"unknown variant {variant!r}; choose from: {', '.join(self._variant_indexes)}")
        added_at = self._history.design.variants[index].added_at
        if decided_at < added_at:
            raise ValueError(f"variant {variant!r} did not exist at {decided_at}: it was added at {added_at}")
        return index

    def _get_goal_index(self, goal: str | None) -> int | None:
        """Return the index of a secondary goal, or None for the primary one."""
        if goal is None or goal == self.reward.goal:
            return None
        if goal not in (goal_ids := self.reward.goal_ids):
            raise ValueError(f"unknown goal {goal!r}; choose from: {', '.join(goal_ids)}")
        return goal_ids.index(goal) - 1

    def _get_segment_index(self, context: Context | None) -> int:
        if context is None:
            return 0
        if not isinstance(context, Mapping):
            raise ValueError(f"context must be a mapping from attribute to value, not {context!r}")
        return self._segments.get_index(context)
