"""The settings that an operator gives an experiment."""

import json
from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    HttpUrl,
    JsonValue,
    SerializerFunctionWrapHandler,
    StringConstraints,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from banditd import limits
from banditd.domain.audience import Audience
from banditd.domain.goals import Goal, GoalEntry, check_goal_ids, check_refund_goals, get_goal_id
from banditd.domain.names import Name as Name
from banditd.domain.schedule import ScheduledTime
from banditd.learning.design import MAX_VARIANTS, GoalDesign, Objective
from banditd.learning.factors import Factors, check_combination_count, list_combinations
from banditd.learning.policies import AnyPolicy
from banditd.learning.policies.thompson import Thompson
from banditd.validation import InputModel

DEFAULT_GOAL = "conversion"
CLEARABLE_SETTINGS = frozenset({"exclusion_group", "holdout", "starts_at", "ends_at", "owner", "preview_url"})
"""The settings that an explicit null in a `Change` clears."""

Slug = Annotated[
    str, StringConstraints(max_length=limits.MAX_NAME_LENGTH, pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.:-]*$")
]
"""A name that needs no escaping in a URL."""
Description = Annotated[str, StringConstraints(max_length=2000, pattern=r"^[^\x00]*$")]
Currency = Annotated[str, StringConstraints(pattern=r"^[A-Za-z]{3}$", to_upper=True)]
Share = Annotated[float, Field(ge=0, le=1, strict=True)]
Visibility = Literal["browser", "server"]
Tags = Annotated[
    list[Name], Field(max_length=limits.MAX_TAGS), AfterValidator(lambda tags: list(dict.fromkeys(tags)))
]
PageUrl = Annotated[str, StringConstraints(max_length=2000), AfterValidator(lambda url: str(HttpUrl(url)))]
Attributes = dict[Slug, Annotated[list[Name], Field(min_length=1)]]


def _measure_depth(value: JsonValue) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_measure_depth, value.values() if isinstance(value, dict) else value), default=0)


def _check_payload_limits(payload: JsonValue) -> JsonValue:
    size = len(json.dumps(payload, allow_nan=False, ensure_ascii=False, separators=(",", ":")).encode())
    if size > limits.MAX_PAYLOAD_BYTES:
        raise ValueError(
            f"a payload may have {limits.MAX_PAYLOAD_BYTES} bytes at most, and this one has {size}"
        )
    if _measure_depth(payload) > limits.MAX_PAYLOAD_DEPTH:
        raise ValueError(f"a payload may nest {limits.MAX_PAYLOAD_DEPTH} levels deep at most")
    return payload


class NewVariant(InputModel):
    id: Name
    payload: Annotated[JsonValue, AfterValidator(_check_payload_limits)] = None
    """Any JSON that `choose` returns with this variant."""


def _check_unique_ids(variants: list[NewVariant]) -> list[NewVariant]:
    for variant_id, count in Counter(variant.id for variant in variants).items():
        if count > 1:
            raise ValueError(f"variant {variant_id!r} is listed twice")
    return variants


def _expand_variant_shorthand(variant: object) -> object:
    """Accept a bare id in place of a variant object."""
    return variant if isinstance(variant, dict | NewVariant) else {"id": variant}


Variants = Annotated[
    list[
        Annotated[
            NewVariant,
            BeforeValidator(
                _expand_variant_shorthand,
                json_schema_input_type=Name | NewVariant,
            ),
        ]
    ],
    Field(min_length=1, max_length=MAX_VARIANTS),
    AfterValidator(_check_unique_ids),
]


def check_factors(factors: dict[str, list[JsonValue]]) -> dict[str, list[JsonValue]]:
    check_combination_count(factors, MAX_VARIANTS)
    return factors


CompleteFactors = Annotated[Factors, AfterValidator(check_factors)]
"""All the factors of an experiment, as opposed to levels that a change adds."""


def build_combination_variants(factors: dict[str, list[JsonValue]]) -> list[NewVariant]:
    return [NewVariant(id=name, payload=levels) for name, levels in list_combinations(factors).items()]


class RewardSettings(Objective):
    goal: Name = DEFAULT_GOAL
    """The primary goal, which determines the weights and the verdict."""
    other_goals: list[GoalEntry] = Field([], max_length=limits.MAX_GOALS)
    """Secondary goals. Each is a name or an object. They are analysed, and only a guardrail moves traffic."""
    currency: Currency | None = None
    """Amounts in other currencies are converted to it. By default, it is the currency of the first sale."""
    source: Literal["server", "browser"] = "server"
    """`browser` lets the public key report conversions."""

    @model_validator(mode="after")
    def _check_browser_source_is_binary(self) -> Self:
        if self.source == "browser" and self.type != "binary":
            raise ValueError(
                f"a browser may only report a binary conversion, not a reward of type {self.type}"
            )
        return self

    @model_validator(mode="after")
    def _check_other_goals(self) -> Self:
        check_goal_ids(self.goal, self.other_goals)
        check_refund_goals(self.type, self.other_goals)
        return self

    @property
    def goal_ids(self) -> list[str]:
        """The primary goal, and then the others in their declared order."""
        return list(dict.fromkeys((self.goal, *map(get_goal_id, self.other_goals))))

    @property
    def goal_objects(self) -> list[Goal]:
        return [entry for entry in self.other_goals if not isinstance(entry, str)]

    @property
    def has_refund_goal(self) -> bool:
        return any(goal.type == "refund" for goal in self.goal_objects)

    @property
    def max_window(self) -> float:
        """The longest window of any goal, in seconds."""
        return max([self.window, *(goal.window or 0 for goal in self.goal_objects)])

    def has_goal(self, goal: str) -> bool:
        return goal == self.goal or goal in self.goal_ids

    def find_goal_object(self, goal: str | None) -> Goal | None:
        """Return None for the primary goal, and for a goal that is only a name or is not declared."""
        for entry in self.other_goals:
            if not isinstance(entry, str) and entry.id == goal:
                return entry
        return None

    def get_goal_type(self, goal: str) -> str:
        if goal == self.goal:
            return self.type
        return goal_object.type if (goal_object := self.find_goal_object(goal)) else "amount"

    def build_goal_designs(self) -> tuple[GoalDesign, ...]:
        """Return the secondary goals as the `learning` package describes them."""
        objects = {goal.id: goal.build_design(self.window) for goal in self.goal_objects}
        return tuple(
            objects.get(goal) or GoalDesign(goal, "amount", self.window) for goal in self.goal_ids[1:]
        )

    def accepts_browser_goal(self, goal: str | None) -> bool:
        """Return whether a browser key may report `goal`. None stands for the primary goal."""
        source = (self.find_goal_object(goal) or self).source
        return source == "browser" and self.has_goal(goal or self.goal)


class Settings(InputModel):
    id: Slug
    description: Description = ""
    policy: AnyPolicy = Thompson()
    reward: RewardSettings = RewardSettings()
    traffic: Share = 1.0
    """The share of new units that are enrolled. The others get the control."""
    context: Attributes = {}
    """The context attributes that `choose` accepts, each with its list of values."""
    factors: CompleteFactors = {}
    """The levels of each factor, in place of `variants`. Every combination is a variant whose payload maps
    each factor to its level. The first levels are the control."""
    audience: Audience = {}
    """Conditions that the `context` of a `choose` must all meet, by attribute: a list of values, or an object
    with `not_in`, `gt`, `gte`, `lt`, `lte`, `version_gte`, `version_lt` or `starts_with`."""
    exclusion_group: Name | None = None
    """Experiments in one group share no unit. Their `traffic` shares may add up to 1 at most."""
    holdout: Slug | None = None
    """The id of an experiment with the policy `fixed`. Units in its control get the control here."""
    visibility: Visibility | None = None
    """`server` hides the experiment from browser keys. The default is `browser` if no variant has a payload
    or `reward.source` is `browser`, and otherwise `server`."""
    store_unit_ids: bool = False
    """Keep each new decision's unit id, for the `unit_id` column of exports. Turning it off deletes them."""
    starts_at: ScheduledTime | None = None
    """When a draft starts by itself."""
    ends_at: ScheduledTime | None = None
    """When it finishes by itself, with the verdict's `variant` or else the control."""
    auto_finish: bool = False
    """Finish as soon as the verdict's `action` is not `wait`, unless a warning could change the result."""
    owner: Name | None = None
    """The person or team that is responsible for it."""
    tags: Tags = []
    preview_url: PageUrl | None = None
    """The page on which it runs. The console links to that page with each variant forced."""


class NewExperiment(Settings):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {"id": "button", "variants": ["blue", {"id": "orange", "payload": {"color": "#f60"}}]}
            ]
        }
    )

    variants: Variants = Field(default_factory=list, validate_default=True)
    """The first variant is the control. Required unless `factors` is given."""
    state: Literal["draft", "running"] | None = None
    """A draft serves the control, and is fully editable. Default: `running`, unless `starts_at` is set."""

    @field_validator("variants", mode="wrap")
    @classmethod
    def _expand_factors(
        cls, variants: object, handler: ValidatorFunctionWrapHandler, info: ValidationInfo
    ) -> Any:
        factors = info.data.get("factors")
        if factors and variants:
            raise ValueError("give either variants or factors, whose combinations are the variants")
        if factors or (factors is None and not variants):  # Invalid factors have an error of their own.
            return build_combination_variants(factors) if factors else []
        if variants == []:
            raise ValueError("give at least 1 variant, or factors")
        return handler(variants)

    @model_serializer(mode="wrap")
    def _omit_combinations(self, handler: SerializerFunctionWrapHandler) -> Any:
        """Leave out the variants that `factors` implies, so that the result is valid input."""
        return {
            name: value for name, value in handler(self).items() if name != "variants" or not self.factors
        }


class Change(InputModel):
    """A partial update: omitted fields keep their values. Null clears a setting that is optional."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"policy": {"type": "epsilon_decreasing", "decay": 0.999}}]}
    )

    description: Description | None = None
    policy: AnyPolicy | None = None
    """Replaces the policy with all its parameters, except an omitted `control_share`. The data is kept."""
    reward: dict[str, Any] | None = None
    """Any fields of the reward settings."""
    traffic: Share | None = None
    context: Attributes | None = None
    factors: Factors | None = None
    """New levels are added, with all their combinations. In a draft, it replaces the factors and variants."""
    audience: Audience | None = None
    """Replaces the audience. Null or `{}` admits everyone."""
    exclusion_group: Name | None = None
    holdout: Slug | None = None
    visibility: Visibility | None = None
    starts_at: ScheduledTime | None = None
    ends_at: ScheduledTime | None = None
    auto_finish: bool | None = None
    store_unit_ids: bool | None = None
    owner: Name | None = None
    tags: Tags | None = None
    preview_url: PageUrl | None = None
    variants: Variants | None = None
    """New ids are added, and existing variants get the given payload. Omitted variants are unchanged."""
    replace_variants: bool = False
    """Make `variants` the whole list of a draft, with the control first."""

    @model_validator(mode="after")
    def _check_replacement_has_variants(self) -> Self:
        if self.replace_variants and not self.variants:
            raise ValueError("replace_variants needs the new list in variants")
        return self
