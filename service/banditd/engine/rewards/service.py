"""Record rewards and refunds: find the experiments and decisions that each one belongs to."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from banditd.database.backends.base import Database
from banditd.database.decisions import find_decisions
from banditd.database.linked_decisions import find_person_rows
from banditd.database.rankings import insert_ranking
from banditd.domain.links import compute_unit_digest
from banditd.domain.orders import OrderEvent, build_refund_event
from banditd.domain.requests import Preference, Refund, Reward, UnitReward
from banditd.domain.reward_rules import (
    NO_DECISION,
    RewardCandidate,
    RewardOutcome,
    build_reward_candidate,
    get_occurrence_time,
    get_ranked_indexes,
    merge_outcomes,
    takes_unit_reward,
)
from banditd.domain.settings import DEFAULT_GOAL
from banditd.domain.unit_ids import is_uuid
from banditd.engine.catalog.catalog import Catalog
from banditd.engine.catalog.catalog_exchange import CatalogExchange
from banditd.engine.catalog.loaded_experiment import LoadedExperiment
from banditd.engine.health.signals import HealthSignals
from banditd.engine.results.aggregator import Aggregator
from banditd.engine.rewards.direct_rewards import (
    add_later_runs,
    build_direct_candidate,
    find_next_run,
    list_open_earlier_runs,
)
from banditd.engine.rewards.fan_out import FanOutLimiter
from banditd.engine.rewards.journal import JournalService
from banditd.engine.rewards.writer import RewardWriter
from banditd.errors import ConflictError, InvalidInputError
from banditd.learning.goals.clients import CLIENT_BUCKET_COUNT
from banditd.learning.health.activity import SignalCode
from banditd.runtime.clock import get_time

MAX_CANDIDATES_PER_COMMIT = 500

type OutcomesByExperiment = dict[str, RewardOutcome]


class ValidatedReward(NamedTuple):
    """A reward that is ready to commit."""

    candidates: list[RewardCandidate]
    experiments: list[LoadedExperiment]
    """The experiment of each candidate."""
    unreadable_targets: Sequence[tuple[LoadedExperiment, str | None]] = ()
    """The unreadable experiments that it may belong to, each with the unit's decision id there. The id is
    None if the reward names the experiment."""
    is_direct: bool = False
    """Whether the reward names its experiment."""
    unit_id: str | int | None = None


class RewardService:
    def __init__(
        self,
        database: Database,
        catalog: Catalog,
        catalog_exchange: CatalogExchange,
        aggregator: Aggregator,
        journal_service: JournalService,
        health_signals: HealthSignals,
    ) -> None:
        self._database = database
        self._catalog = catalog
        self._catalog_exchange = catalog_exchange
        self._aggregator = aggregator
        self.writer = RewardWriter(database, catalog, aggregator, journal_service)
        self._health_signals = health_signals
        self.fan_out_limiter = FanOutLimiter()

    async def record_reward(
        self, experiment: LoadedExperiment, reward: Reward, client_address: str | None = None
    ) -> RewardOutcome:
        """Record a reward for one decision. Raise `InvalidInputError` if it is rejected.

        `client_address` is given for a reward from a browser key.
        """
        code: SignalCode = "rejected_rewards" if client_address is None else "rejected_browser_rewards"
        validated = self._validate_direct_reward(experiment, reward, code)
        candidates = validated.candidates
        if client_address is not None:
            bucket = experiment.hasher.hash_unit(client_address)[0] % CLIENT_BUCKET_COUNT
            candidates = [
                item._replace(client_bucket=bucket) if item.is_secondary_goal else item for item in candidates
            ]
            for index, run in enumerate(validated.experiments[:-1]):
                if not run.definition.reward.accepts_browser_goal(reward.goal):
                    candidates[index] = candidates[index].build_veto()
        [outcomes] = await self.writer.store_events([candidates])
        outcome = outcomes[0] if len(outcomes) == 1 else merge_outcomes(outcomes)
        if outcome.status == "unmatched":
            if candidates[0].decision_id and (next_run := await find_next_run(self._catalog, experiment)):
                return await self.record_reward(next_run, reward, client_address)
            self._record_mismatches(validated)
        if outcome.status == "rejected":
            raise InvalidInputError(outcome.detail)
        return outcome

    async def record_unit_reward(self, reward: UnitReward) -> OutcomesByExperiment:
        """Record a reward in each experiment that has its goal and a decision for its unit."""
        await self.refresh_targets([reward.goal])
        async with self.fan_out_limiter.reserve_slot(self.count_listeners(reward.goal)):
            [outcomes] = await self.record_batch([self.validate_unit_reward(reward)])
        assert not isinstance(outcomes, InvalidInputError)
        if {outcome.status for outcome in outcomes.values()} == {"rejected"}:
            raise InvalidInputError(next(iter(outcomes.values())).detail)
        return outcomes

    async def record_refund(self, refund: Refund) -> RewardOutcome:
        [outcome] = await self.record_order_events([build_refund_event(refund, get_time())])
        return outcome

    async def record_order_events(self, events: Sequence[OrderEvent]) -> list[RewardOutcome]:
        """Record facts about orders, such as refunds. The orders need not have been counted yet."""
        return [outcome for [outcome] in await self.writer.store_events(events)]

    async def record_ranking(self, experiment: LoadedExperiment, preference: Preference) -> RewardOutcome:
        if experiment.definition.state == "draft" or not set(preference.ranking) <= set(
            experiment.variant_ids
        ):
            await self._catalog.refresh_with_timeout()  # Another worker may just have changed that.
            experiment = await self._catalog.get_experiment(experiment.id)
        if experiment.definition.state == "draft":
            raise ConflictError(f"{experiment.id} is a draft, and takes no rankings until it is started")
        variant_indexes = get_ranked_indexes(experiment.definition, preference.ranking)
        outcome = await insert_ranking(
            self._database, experiment.key, str(preference.event_id), variant_indexes, get_time()
        )
        self._aggregator.mark_dirty([experiment])
        return outcome

    def count_listeners(self, goal: str | None) -> int:
        """Return the number of experiments in which a unit reward for `goal` may count."""
        return len(self._catalog.list_experiments_for_goal(goal or DEFAULT_GOAL))

    async def refresh_targets(
        self, goals: Collection[str | None], experiment_ids: Collection[str] = ()
    ) -> None:
        """Prepare the catalog for unit rewards with `goals`, and for rewards that name `experiment_ids`.

        Raise `UnavailableError` if one of them could belong to an experiment that this worker has not loaded.
        """
        catalog = self._catalog

        def has_targets() -> bool:
            return all(map(catalog.find_servable_experiment, experiment_ids)) and all(
                map(self.count_listeners, goals)
            )

        if goals or not has_targets():
            await self._catalog_exchange.refresh_for_rewards(has_targets)
        else:
            await catalog.try_refresh()

    def validate_reward(self, experiment: LoadedExperiment, reward: Reward) -> ValidatedReward:
        """Prepare a reward for one decision. Raise `InvalidInputError` if the experiment cannot accept it."""
        if experiment.unreadable_reason:
            return ValidatedReward([], [], [(experiment, None)])
        return self._validate_direct_reward(experiment, reward, "rejected_rewards")

    def validate_unit_reward(self, reward: UnitReward | Reward) -> ValidatedReward:
        """Prepare a reward for every experiment with its goal.

        Raise `InvalidInputError` if none can accept it.
        """
        now, unit_id, goal = get_time(), reward.unit_id, reward.goal or DEFAULT_GOAL
        try:
            occurred_at = get_occurrence_time(reward, now)
        except InvalidInputError as error:
            self._health_signals.record_installation_signal("rejected_rewards", str(error), goal)
            raise
        experiments = [
            experiment
            for experiment in self._catalog.list_experiments_for_goal(goal)
            if occurred_at <= experiment.last_window_closes_at
            and takes_unit_reward(experiment.definition.reward, reward)
        ]
        reward = reward.model_copy(update={"goal": goal})

        def build_candidate(run: LoadedExperiment) -> RewardCandidate:
            decision_id = None if unit_id is None else run.compute_decision_id(unit_id)
            settings = run.definition.reward
            return build_reward_candidate(run.key, settings, decision_id, reward, now, is_unit_reward=True)

        candidates = [build_candidate(experiment) for experiment in experiments]
        unreadable_targets = [
            (experiment, decision_id)
            for experiment in self._catalog.list_unreadable_experiments_for_goal(goal)
            if unit_id is not None
            for decision_id in experiment.list_decision_ids(unit_id)
        ]
        if (
            candidates
            and not unreadable_targets
            and all(candidate.rejection_reason for candidate in candidates)
        ):
            for experiment, candidate in zip(experiments, candidates, strict=True):
                # A purchase is not meant for an experiment that learns from rankings.
                if candidate.reward_type != "preference":
                    reason = str(candidate.rejection_reason)
                    self._health_signals.record_signal(experiment, "rejected_rewards", reason)
            raise InvalidInputError(candidates[0].rejection_reason)
        if not (candidates or unreadable_targets or self._catalog.list_experiments_for_goal(goal)):
            self._health_signals.record_installation_signal("unknown_goal", goal)
        if self._catalog.earlier_runs and any(run.is_earlier_run for run in experiments):
            by_key = {candidate.experiment_key: candidate for candidate in candidates}
            experiments = add_later_runs(self._catalog, experiments)
            candidates = [by_key.get(run.key) or build_candidate(run).build_veto() for run in experiments]
        candidates = self._add_other_ids(candidates, experiments, unit_id)
        return ValidatedReward(candidates, experiments, unreadable_targets, unit_id=unit_id)

    async def record_batch(
        self, rewards: Iterable[ValidatedReward | InvalidInputError]
    ) -> list[OutcomesByExperiment | InvalidInputError]:
        """Record rewards in order, and return the outcomes of each. An error keeps its position.

        `rewards` is consumed in chunks, so that a large batch does not delay other requests for long. If a
        reward belongs to an unreadable experiment, everything else is recorded and `UnavailableError` is
        raised, so that the caller retries on a worker that can read it.
        """
        results: list[OutcomesByExperiment | InvalidInputError] = []
        unreadable_targets: list[tuple[LoadedExperiment, str | None]] = []
        for chunk in _split_into_chunks(rewards):
            events = [
                item.candidates for item in chunk if isinstance(item, ValidatedReward) and item.candidates
            ]
            outcome_lists = iter(await self.writer.store_events(events) if events else ())
            for item in chunk:
                if isinstance(item, InvalidInputError):
                    results.append(item)
                    continue
                outcomes = next(outcome_lists) if item.candidates else []
                if all(outcome.status == "unmatched" for outcome in outcomes):
                    self._record_mismatches(item)
                pairs = zip(item.experiments, outcomes, strict=True)
                results.append(
                    {experiment.id: outcome for experiment, outcome in pairs if outcome is not NO_DECISION}
                )
                unreadable_targets += item.unreadable_targets
                if item.unreadable_targets and item.unit_id is not None:
                    unreadable_targets += await self._list_linked_targets(
                        item.unreadable_targets, item.unit_id
                    )
        if unreadable_targets:
            await self._raise_if_any_enrolled(unreadable_targets)
        return results

    def _validate_direct_reward(
        self, experiment: LoadedExperiment, reward: Reward, rejection_code: SignalCode
    ) -> ValidatedReward:
        runs = [experiment]
        try:
            if experiment.definition.run > 1:
                runs = [*list_open_earlier_runs(self._catalog, experiment, reward), experiment]
            candidates = [build_direct_candidate(run, reward) for run in runs]
            if candidates[-1].rejection_reason and all(item.rejection_reason for item in candidates):
                raise InvalidInputError(candidates[-1].rejection_reason)
        except InvalidInputError as error:
            self._health_signals.record_signal(experiment, rejection_code, str(error))
            raise
        unit_id = reward.unit_id if reward.decision_id is None else None
        return ValidatedReward(self._add_other_ids(candidates, runs, unit_id), runs, is_direct=True)

    def _add_other_ids(
        self,
        candidates: list[RewardCandidate],
        experiments: Sequence[LoadedExperiment],
        unit_id: str | int | None,
    ) -> list[RewardCandidate]:
        """Let the commit resolve the unit's spellings and links, so that a queued reward follows new ones."""
        if unit_id is None:
            return candidates
        for index, experiment in enumerate(experiments):
            if experiment.has_case_sensitive_ids and is_uuid(unit_id):
                other_ids = experiment.list_decision_ids(unit_id)[1:]
                candidates[index] = candidates[index]._replace(other_decision_ids=other_ids)
        if not (link_key := self._catalog.link_key):
            return candidates
        digest = compute_unit_digest(link_key, unit_id)
        return [candidate._replace(unit_digest=digest) for candidate in candidates]

    def _record_mismatches(self, reward: ValidatedReward) -> None:
        """Signal a reward that matched nothing where a match was expected.

        None is expected for a null id, as of a preview, for any buyer that a site-wide checkout reports,
        or where an audience or a holdout keeps an unknown share of the units out.
        """
        for experiment, candidate in zip(reward.experiments, reward.candidates, strict=True):
            if experiment.is_earlier_run or candidate.is_veto:
                continue
            has_unusual_id = reward.unit_id is not None and experiment.id_formats.is_unusual(reward.unit_id)
            is_targeted = experiment.audience or experiment.definition.holdout
            if has_unusual_id or (reward.is_direct and candidate.decision_id is not None and not is_targeted):
                self._health_signals.record_signal(experiment, "unmatched_unexpected")

    async def _list_linked_targets(
        self, targets: Sequence[tuple[LoadedExperiment, str | None]], unit_id: str | int
    ) -> list[tuple[LoadedExperiment, str | None]]:
        """Return the decision ids that the unit's other ids have in the experiments of `targets`."""
        if not (link_key := self._catalog.link_key):
            return []
        keys = [(experiment.key, "", compute_unit_digest(link_key, unit_id)) for experiment, _ in targets]
        pairs = zip(targets, await find_person_rows(self._database, keys), strict=True)
        return [(target[0], row.decision_id) for target, rows in pairs for row in rows if row.decision_id]

    async def _raise_if_any_enrolled(self, targets: list[tuple[LoadedExperiment, str | None]]) -> None:
        keys = [(experiment.key, decision_id or "") for experiment, decision_id in targets]
        for (experiment, decision_id), decision in zip(
            targets, await find_decisions(self._database, keys), strict=True
        ):
            if decision or decision_id is None:
                experiment.raise_if_unreadable()


def _split_into_chunks(
    rewards: Iterable[ValidatedReward | InvalidInputError],
) -> Iterator[list[ValidatedReward | InvalidInputError]]:
    chunk: list[ValidatedReward | InvalidInputError] = []
    candidate_count = 0
    for reward in rewards:
        chunk.append(reward)
        candidate_count += max(1, len(reward.candidates)) if isinstance(reward, ValidatedReward) else 1
        if candidate_count >= MAX_CANDIDATES_PER_COMMIT:
            yield chunk
            chunk, candidate_count = [], 0
    yield chunk
