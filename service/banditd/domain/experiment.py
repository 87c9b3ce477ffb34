"""An experiment and its lifecycle. An `Experiment` is immutable: each transition returns a new one."""

import math
from collections.abc import Iterable
from datetime import datetime
from itertools import count, islice
from typing import Literal, Self

from pydantic import ValidationError, model_validator

from banditd import limits
from banditd.domain.exclusion import Membership
from banditd.domain.runs import format_run_id
from banditd.domain.schedule import TimeField, check_future_time, check_time_order
from banditd.domain.settings import (
    NewExperiment,
    Settings,
    Visibility,
)
from banditd.domain.variants import Variant
from banditd.errors import ConflictError, InvalidInputError, NotFoundError
from banditd.learning.design import Design, Lifespan, Segments, check_design_size
from banditd.learning.model.lift_prior import DEFAULT_LIFT_PRIOR, LiftPrior
from banditd.validation import convert_validation_error

State = Literal["draft", "running", "paused", "finished"]


class Experiment(Settings):
    variants: list[Variant]
    """Reordered or removed only in a draft, because stored decisions refer to a variant by its index."""
    visibility: Visibility = "server"
    """`server` hides the experiment from browser keys."""
    visibility_stated: bool = False
    """False while `visibility` is the default that follows from the payloads and `reward.source`."""
    state: State = "running"
    winner: str | None = None
    run: int = 1
    """Counts from 1. Each restart begins a new run, with results of its own."""
    created_at: datetime
    started_at: datetime | None = None
    """When this run started. Null for a draft, and if it has run since `created_at`."""
    superseded_at: datetime | None = None
    """When the next run replaced this one. Null for the current run."""
    start_error: str | None = None
    """Why a draft has not started although `starts_at` has passed. The start is retried."""
    cleared_times: dict[TimeField, datetime] = {}
    """The scheduled times that a start, resume or restart made obsolete. `banditd apply` does not set them
    again."""
    pauses: list[tuple[datetime, datetime | None]] = []
    """The start and end of each interval in which it was paused or finished. An open one has no end."""
    membership: Membership | None = None
    """Its part of the `exclusion_group`."""
    has_case_sensitive_ids: bool = True
    """True for a run that banditd 0.1 created, whose decisions may be stored under a UUID in upper case."""
    lift_prior: LiftPrior = DEFAULT_LIFT_PRIOR
    """The prior probabilities that lifts are of the order of 1, 3, 10, 30 and 100%. They are learned from the
    finished experiments when this one is created, and then fixed so that its results are reproducible."""

    @model_validator(mode="after")
    def _check_design_size_limits(self) -> Self:
        check_design_size(len(self.variants), self.context)
        return self

    @classmethod
    def from_settings(cls, settings: NewExperiment, now: datetime) -> Self:
        variants = [Variant(**dict(variant), added_at=now) for variant in settings.variants]
        visibility = {
            "visibility": settings.visibility or get_default_visibility(settings),
            "visibility_stated": settings.visibility is not None,
        }
        state = settings.state or ("draft" if settings.starts_at else "running")
        experiment = cls.from_fields(
            dict(settings)
            | visibility
            | {"variants": variants, "created_at": now, "state": state, "has_case_sensitive_ids": False}
        )
        experiment.check_policy()
        experiment.check_schedule(None, now)
        return experiment

    def build_design(self) -> Design:
        """Return the description of this experiment that the `learning` package works with."""
        return Design(
            variants=tuple(
                Lifespan(
                    variant.id,
                    variant.added_at.timestamp(),
                    _to_timestamp(variant.retired_at),
                    _to_timestamp(variant.suspended_at),
                    tuple(variant.breached_goals),
                )
                for variant in self.variants
            ),
            objective=self.reward,
            segments=Segments(self.context),
            started_at=(self.started_at or self.created_at).timestamp(),
            pauses=tuple((start.timestamp(), _to_timestamp(end)) for start, end in self.pauses),
            traffic=self.traffic,
            lift_prior=self.lift_prior,
            goals=self.reward.build_goal_designs(),
            serving=self.stopped_variant_index,
            factors=self.factors,
        )

    @property
    def storage_id(self) -> str:
        """The id of its rows in `experiments` and `variant_stats`, which is unique to this run."""
        return format_run_id(self.id, self.run) if self.superseded_at else self.id

    @property
    def stopped_variant_index(self) -> int | None:
        """The variant that every unit gets while it is not running: the winner, or else the control."""
        if self.state == "running":
            return None
        return self.get_active_variant_index(self.winner or self.variants[0].id)

    @property
    def exposes_payloads(self) -> bool:
        """Whether anyone who has the public browser key can read a payload."""
        return self.visibility == "browser" and _has_payloads(self)

    @property
    def last_window_closes_at(self) -> float:
        """The Unix time after which no reward can count. It is infinite while the experiment runs."""
        if self.state == "running":
            return math.inf
        if self.state == "draft":
            return -math.inf
        return self.pauses[-1][0].timestamp() + self.reward.max_window + limits.MAX_CLOCK_SKEW_SECONDS

    def get_active_variant_index(self, variant_id: str) -> int:
        """Return a variant's index. Raise `InvalidInputError` if it is unknown or retired."""
        indexes = {variant.id: index for index, variant in enumerate(self.variants) if not variant.retired_at}
        if variant_id not in indexes:
            raise InvalidInputError(
                f"{self.id} has no active variant {variant_id!r}; its variants are {', '.join(indexes)}"
            )
        return indexes[variant_id]

    def add_placeholders(self, variant_count: int, added_at: datetime, now: datetime) -> Self:
        """Append retired variants up to `variant_count`, for events whose variants the database has lost."""
        used_ids = {variant.id for variant in self.variants}
        free_ids = (name for number in count(1) if (name := f"lost-{number}") not in used_ids)
        placeholders = [
            Variant(id=name, added_at=added_at, retired_at=max(added_at, now))
            for name in islice(free_ids, variant_count - len(self.variants))
        ]
        return self.from_fields(dict(self) | {"variants": [*self.variants, *placeholders]})

    def retire_variant(self, variant_id: str, now: datetime) -> Self:
        self._get_variant(variant_id)
        remaining = [variant for variant in self.variants if variant.id != variant_id]
        if self.state == "draft" and remaining and not (remaining[0].retired_at or self.factors):
            changed = self.from_fields(dict(self) | {"variants": remaining})
            changed.check_policy()
            return changed
        if variant_id in (self.variants[0].id, self.winner):
            role = "winner" if variant_id == self.winner else "control"
            raise ConflictError(f"{variant_id!r} is the {role} of {self.id}, and cannot be retired")
        variants = [
            variant.model_copy(update={"retired_at": variant.retired_at or now})
            if variant.id == variant_id
            else variant
            for variant in self.variants
        ]
        return self.from_fields(dict(self) | {"variants": variants})

    def suspend_variant(self, variant_id: str, breached_goals: list[str], now: datetime) -> Self:
        """Suspend a variant for the guardrails that have not been overridden. Otherwise change nothing."""
        variant = self._get_variant(variant_id)
        new_goals = [goal for goal in breached_goals if goal not in variant.breached_goals]
        if not new_goals or variant.suspended or variant.retired_at or self.state == "finished":
            return self
        goals = [*variant.breached_goals, *new_goals]
        return self.update_variant(variant, suspended=True, suspended_at=now, breached_goals=goals)

    def resume_variant(self, variant_id: str, breached_goals: Iterable[str] = ()) -> Self:
        """End a suspension, and override its guardrails together with the other `breached_goals`."""
        variant = self._get_variant(variant_id)
        if variant.retired_at:
            raise ConflictError(f"{variant_id!r} is retired, and only a suspended variant can be resumed")
        if not variant.suspended:
            return self
        goals = list(dict.fromkeys((*variant.breached_goals, *breached_goals)))
        return self.update_variant(variant, suspended=False, suspended_at=None, breached_goals=goals)

    def pause(self, now: datetime) -> Self:
        if self.state == "finished":
            raise ConflictError(f"{self.id} is finished; resume it to run it again")
        return self._enter_state("paused", now)

    def resume(self, now: datetime) -> Self:
        resumed = self._enter_state("running", now)
        # Neither a passed end nor the verdict may undo the resumption at once.
        if self.state == "finished":
            resumed = resumed.model_copy(update={"auto_finish": False})
        is_end_obsolete = self.state == "finished" and self.ends_at and self.ends_at <= now
        return resumed.clear_time("ends_at") if is_end_obsolete else resumed

    def clear_time(self, field: TimeField) -> Self:
        if (time := getattr(self, field)) is None:
            return self
        return self.model_copy(update={field: None, "cleared_times": self.cleared_times | {field: time}})

    def finish(self, winner: str, now: datetime) -> Self:
        if self.variants[self.get_active_variant_index(winner)].suspended:
            raise ConflictError(f"a guardrail has suspended {winner!r}; resume that variant first to ship it")
        return self._enter_state("finished", now, winner)

    def _get_variant(self, variant_id: str) -> Variant:
        for variant in self.variants:
            if variant.id == variant_id:
                return variant
        raise NotFoundError(f"{self.id} has no variant {variant_id!r}")

    def update_variant(self, variant: Variant, **fields: object) -> Self:
        variants = [other.model_copy(update=fields) if other is variant else other for other in self.variants]
        return self.model_copy(update={"variants": variants})

    def check_policy(self) -> None:
        variant_ids = [
            variant.id
            for variant in self.variants
            if not variant.retired_at or self.policy.requires_retired_variant(variant.id)
        ]
        try:
            self.policy.check_compatibility(self.reward, variant_ids)
        except ValueError as error:
            raise InvalidInputError(str(error), field="policy") from None

    def check_schedule(self, previous: Experiment | None, now: datetime) -> None:
        """Validate the times that differ from `previous`. An unchanged time may have passed."""
        if self.starts_at and self.starts_at != (previous and previous.starts_at):
            if self.state != "draft":
                message = f"only a draft can have a start time, and {self.id} is {self.state}"
                raise InvalidInputError(message, field="starts_at")
            check_future_time("starts_at", self.starts_at, now)
        if self.ends_at != (previous and previous.ends_at):
            check_future_time("ends_at", self.ends_at, now)
        check_time_order(self.starts_at, self.ends_at)

    def _enter_state(self, state: State, now: datetime, winner: str | None = None) -> Self:
        if self.state == "draft":
            raise ConflictError(f"{self.id} is a draft; start it first")
        pauses = self.pauses
        if self.state == "running" and state != "running":
            pauses = [*pauses, (now, None)]
        elif self.state != "running" and state == "running":
            pauses = [*pauses[:-1], (pauses[-1][0], now)]
        return self.from_fields(dict(self) | {"state": state, "winner": winner, "pauses": pauses})

    @classmethod
    def from_fields(cls, fields: dict[str, object]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise convert_validation_error(error) from None


def _has_payloads(settings: NewExperiment | Experiment) -> bool:
    return any(variant.payload is not None for variant in settings.variants)


def get_default_visibility(settings: NewExperiment | Experiment) -> Visibility:
    return "server" if _has_payloads(settings) and settings.reward.source != "browser" else "browser"


def _to_timestamp(time: datetime | None) -> float | None:
    return time.timestamp() if time else None
