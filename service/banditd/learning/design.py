"""The design of an experiment: its variants, objective, segments and pauses."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationError,
    WithJsonSchema,
    model_validator,
)

from banditd.learning.factors import Factorial, FactorLevels
from banditd.learning.model.lift_prior import DEFAULT_LIFT_PRIOR
from banditd.validation import InputModel

MAX_DURATION_SECONDS = 10 * 366 * 86_400
OTHER_VALUE = "other"
"""The value of a context attribute when a request omits it or sends a value that is not declared."""

MAX_VARIANTS = 100
MAX_ATTRIBUTES = 6
MAX_ATTRIBUTE_VALUES = 50
MAX_SEGMENTS = 1_000
MAX_CELLS = 20_000
"""The limit on the number of segments multiplied by the number of variants."""

_TIMEDELTA_ADAPTER = TypeAdapter(timedelta)
_DURATION_ERROR = "must be seconds or an ISO 8601 duration such as P7D"


def _parse_duration(duration: object) -> object:
    """Convert a `timedelta` or an ISO 8601 string to seconds. Pydantic validates any other value."""
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    if isinstance(duration, bool):
        raise ValueError(_DURATION_ERROR)
    if isinstance(duration, str) and not re.fullmatch(r"[\d.]+", duration):
        try:
            return _TIMEDELTA_ADAPTER.validate_python(duration).total_seconds()
        except ValidationError:
            raise ValueError(_DURATION_ERROR) from None
    return duration


Duration = Annotated[
    float,
    Field(ge=1, le=MAX_DURATION_SECONDS),
    BeforeValidator(_parse_duration),
    WithJsonSchema(
        {"anyOf": [{"type": "number", "minimum": 1, "maximum": MAX_DURATION_SECONDS}, {"type": "string"}]},
        mode="validation",
    ),
]
"""A duration in seconds. The input is a number or an ISO 8601 duration."""


class Objective(InputModel):
    """The metric by which variants are compared."""

    type: Literal["binary", "amount", "score", "preference"] = "binary"
    """The reward type: `binary` for conversions, `amount` for revenue, `score` for values such as ratings
    or latencies, and `preference` for rankings of the variants."""
    window: Duration = 604_800
    """The time after a decision during which a reward counts, in seconds or as an ISO 8601 duration."""
    direction: Literal["maximize", "minimize"] = "maximize"
    """Whether a higher or a lower score or conversion rate is better."""
    margin: float = Field(0.05, gt=0, le=1)
    """The equivalence margin: variants whose relative difference is below this fraction are equivalent."""

    @model_validator(mode="after")
    def _check_direction(self) -> Self:
        if self.direction == "minimize" and self.type not in ("binary", "score"):
            raise ValueError(
                f"direction 'minimize' requires a reward of type binary or score, got type {self.type}"
            )
        return self


GoalType = Literal["binary", "amount", "score", "refund"]


@dataclass(frozen=True)
class GoalDesign:
    """A secondary goal. `window` is in seconds."""

    id: str
    type: GoalType
    window: float
    direction: Literal["maximize", "minimize"] = "maximize"
    tolerance: float | None = None
    """For a guardrail, the relative harm that is tolerated."""

    @property
    def objective(self) -> Objective:
        # An amount can be minimized here, because no policy acts on it.
        reward_type = "binary" if self.type == "refund" else self.type
        return Objective.model_construct(type=reward_type, window=self.window, direction=self.direction)


def format_attribute_value(value: object) -> str:
    """Return the JSON spelling of a boolean or a number, with 5.0 as 5. A list or an object has none."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if isinstance(value, list | dict) else str(value).lower()


class Segments:
    """Maps each combination of context attribute values to a segment index, and back.

    Indexes are in row-major order, so the first attribute varies slowest. Within an attribute, index 0 is
    "other" and the declared values follow. An experiment without attributes has one segment.
    """

    def __init__(self, attributes: Mapping[str, Sequence[str]] | None = None) -> None:
        self.values = {
            name: (OTHER_VALUE, *(value for value in values if value != OTHER_VALUE))
            for name, values in (attributes or {}).items()
        }
        self.shape = tuple(len(values) for values in self.values.values())
        self.count = math.prod(self.shape)
        self._strides = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        self._offsets = [
            # An exact match takes precedence, since two declared values may differ only in letter case.
            (
                name,
                {value.casefold(): index * stride for index, value in enumerate(values)}
                | {value: index * stride for index, value in enumerate(values)},
            )
            for (name, values), stride in zip(self.values.items(), self._strides, strict=True)
        ]

    def get_index(self, context: Mapping[str, object]) -> int:
        """Return the segment index of `context`. Text matches in any letter case."""
        segment = 0
        for name, offsets in self._offsets:
            if (value := context.get(name)) is not None:
                text = value if isinstance(value, str) else format_attribute_value(value)
                segment += offsets[text] if text in offsets else offsets.get(text.casefold(), 0)
        return segment

    def get_context(self, segment: int) -> dict[str, str]:
        """Return the attribute values of the segment with this index."""
        return {
            name: values[segment // stride % len(values)]
            for (name, values), stride in zip(self.values.items(), self._strides, strict=True)
        }


def check_design_size(variant_count: int, attributes: Mapping[str, Sequence[str]] | None = None) -> None:
    """Raise ValueError if the experiment exceeds a size limit. `variant_count` includes retired variants."""
    if variant_count > MAX_VARIANTS:
        raise ValueError(f"an experiment must have at most {MAX_VARIANTS} variants, got {variant_count}")
    attributes = attributes or {}
    if len(attributes) > MAX_ATTRIBUTES:
        raise ValueError(f"context must have at most {MAX_ATTRIBUTES} attributes, got {len(attributes)}")
    for name, values in attributes.items():
        if not 1 <= len(values) <= MAX_ATTRIBUTE_VALUES:
            raise ValueError(
                f"the attribute {name!r} must have 1 to {MAX_ATTRIBUTE_VALUES} values, got {len(values)}"
            )
        if len(set(values)) < len(values):
            raise ValueError(f"the attribute {name!r} lists a value twice; its values must be unique")
    segment_count = Segments(attributes).count
    if segment_count > MAX_SEGMENTS:
        raise ValueError(
            f'context defines {segment_count:,} segments, counting "{OTHER_VALUE}" in each attribute, '
            f"and the limit is {MAX_SEGMENTS:,}"
        )
    if segment_count * variant_count > MAX_CELLS:
        raise ValueError(
            f"{segment_count:,} segments times {variant_count} variants is "
            f"{segment_count * variant_count:,}, and the limit is {MAX_CELLS:,}"
        )


@dataclass(frozen=True)
class Lifespan:
    """A variant and the interval in which it could be assigned, in Unix seconds."""

    id: str
    added_at: float
    retired_at: float | None = None
    suspended_at: float | None = None
    """Since when a guardrail has suspended it. None again once it is resumed."""
    breached_goals: tuple[str, ...] = ()
    """The guardrails that it is or was suspended for. None of them suspends it a second time."""

    @property
    def is_suspended(self) -> bool:
        return self.retired_at is None and self.suspended_at is not None

    @property
    def is_active(self) -> bool:
        return self.retired_at is None and self.suspended_at is None


@dataclass(frozen=True)
class Design:
    """The settings of an experiment that affect learning, except for the policy.

    A variant is identified by its index in `variants`, which never changes. Index 0 is the control.
    """

    variants: tuple[Lifespan, ...]
    objective: Objective
    segments: Segments
    started_at: float
    pauses: tuple[tuple[float, float | None], ...] = ()
    """The (start, end) of each interval in which the experiment was paused or finished. None: not ended."""
    traffic: float = 1.0
    """The fraction of units that are enrolled in the experiment."""
    serving: int | None = None
    """The index of the variant served to all units while the experiment is paused or finished."""
    lift_prior: tuple[float, ...] = DEFAULT_LIFT_PRIOR
    """The prior probability of each scale of lifts. It affects the report, but not the weights."""
    goals: tuple[GoalDesign, ...] = ()
    """The declared secondary goals."""
    tracks_window_closing: bool = False
    """Whether periods stay short until their window has closed, as the evidence of a guardrail needs."""

    @cached_property
    def guardrails(self) -> list[GoalDesign]:
        return [goal for goal in self.goals if goal.tolerance is not None]

    factors: FactorLevels = field(default_factory=dict)
    """The levels of each factor, if the variants are their combinations."""

    @cached_property
    def factorial(self) -> Factorial | None:
        return Factorial.from_factors(self.factors, [variant.id for variant in self.variants])

    @cached_property
    def variant_addition_times(self) -> list[float]:
        """The distinct times at which variants were added after the initial ones, in ascending order."""
        initial_time = self.variants[0].added_at
        return sorted({variant.added_at for variant in self.variants if variant.added_at > initial_time})

    def compute_paused_seconds(self, start: float, end: float) -> float:
        """Return the seconds between `start` and `end` in which the experiment was paused or finished."""
        return sum(
            max(0.0, min(end, end if pause_end is None else pause_end) - max(start, pause_start))
            for pause_start, pause_end in self.pauses
        )
