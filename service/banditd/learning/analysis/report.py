"""The models of an experiment's results. An undefined number is null, never NaN or infinite."""

from typing import Literal

from banditd.validation import OutputModel

Interval = tuple[float, float]


class EstimateNote(OutputModel):
    """The reason why a variant's `estimate` differs from its `q`, or why it has no `lift`."""

    code: Literal["rewards_pending", "drift", "capped_orders", "shrinkage", "no_overlap"]
    message: str


class VariantReport(OutputModel):
    id: str
    retired: bool
    suspended: bool = False
    """Whether a guardrail has stopped it. Its units get the control until it is resumed."""
    count: int
    """The number of decisions."""
    conversions: int
    """The number of decisions that have had a positive reward. Refunds do not reduce it."""
    reward_sum: float
    q: float
    """The sample mean reward per decision (for scores, per score received), or 0 without data."""
    weight: float
    """The fraction of new units assigned to this variant. With context, it is averaged over past traffic."""
    estimate: float | None = None
    """The mean reward if this variant had served all traffic, corrected for delayed rewards and drift."""
    interval: Interval | None = None
    """A 95% interval for the estimate, widened to allow for repeated looks at the results."""
    lift: float | None = None
    """The relative difference from the control's estimate: 0.1 means 10% higher. Null for the control."""
    lift_interval: Interval | None = None
    """A 95% interval for the lift, widened to allow for repeated looks at the results."""
    served_with_control: bool = True
    """False if this variant and the control were never served at the same time. It then has no lift."""
    capped_orders: int = 0
    """The number of its orders that the estimate, the lift and the verdict count as `order_cap` only."""
    uncapped_lift: float | None = None
    """The lift with every order at its full value. Null unless it or the control has a capped order."""
    probability_best: float | None = None
    """The posterior probability that this variant is the best. Use the verdict as the significance test."""
    expected_loss: float | None = None
    """The expected reward lost per decision by serving only this variant instead of the best one."""
    lift_provisional: bool = False
    """Whether the lift can still change by any amount, because no reward window has closed for both sides."""
    notes: list[EstimateNote] = []


class GoalStats(OutputModel):
    """One variant's results for a secondary goal. The fields mean the same as for the primary goal."""

    conversions: int
    reward_sum: float
    q: float
    estimate: float | None = None
    interval: Interval | None = None
    lift: float | None = None
    lift_interval: Interval | None = None
    lift_provisional: bool = False
    guardrail: Literal["ok", "undecided", "breached"] | None = None
    """`breached`: it is proven to do more harm than is tolerated. `ok`: enough windows have closed, and its
    estimated harm is tolerated. Null unless the goal is a guardrail."""


class Verdict(OutputModel):
    action: Literal["ship", "keep_control", "wait"] = "wait"
    """The advice. `ship`: `variant` leads, is proven better than the control, and no guardrail objects.
    `keep_control`: every other variant is proven not to beat the control by `margin`, or is suspended.
    It does not change traffic."""
    variant: str | None = None
    """The variant to finish with. Null while the action is `wait`."""
    challenger: str | None = None
    """The variant whose lift the summary states: the one to ship, or else the best but the control."""
    beats_control: list[str] = []
    """The active variants that are proven better than the control."""
    waiting_for_guardrails: list[str] = []
    """The guardrails that keep a proven leader from being shipped."""
    days_remaining: float | None = None
    """The estimated days until a verdict at the current traffic. Null if none is awaited or in sight."""
    state: Literal["collecting", "winner", "equivalent"]
    """A stricter result than `action`, from comparing all variants with each other."""
    winner: str | None = None
    """The variant that is significantly better than every other active variant."""
    leader: str | None = None
    """The variant with the best estimate, whether or not its lead is significant."""
    margin: float
    """The equivalence margin: variants shown to differ by less than this fraction are equivalent."""
    safe_to_finish: bool = False
    """True exactly when `action` is not `wait`."""
    summary: str
    """A sentence that states the advice and its reason."""


HealthCode = Literal[
    "count_mismatch",
    "unmatched_rewards",
    "expired_rewards",
    "rejected_rewards",
    "rejected_browser_rewards",
    "no_rewards",
    "rewards_stopped",
    "zero_rewards",
    "wrong_goal",
    "unmatched_context",
    "hidden_experiment",
    "invalid_unit",
    "dominant_client",
    "guardrail_single_client",
    "webhook_bad_signature",
    "webhook_missing_unit",
    "webhook_unusable",
    "segment_rejected",
    "unconverted_currency",
    "linking_bias",
    "mixed_exposure",
]


class HealthCheck(OutputModel):
    """A warning that the experiment may be integrated incorrectly."""

    code: HealthCode
    message: str
    """The cause and the fix."""
    affects_result: bool = True
    """Whether the cause could change the result. Only then does the warning outrank the verdict."""


class AttributeReport(OutputModel):
    name: str
    matters: bool
    """Whether the differences between the variants depend on the value of this attribute."""
    probability: float
    """The posterior probability that this attribute matters. The model weights its effects by it."""


class SegmentReport(OutputModel):
    context: dict[str, str]
    count: int
    """The number of decisions."""
    leader: str | None
    """The variant with the best estimate in this segment."""
    q: dict[str, float]
    """The sample mean reward of each variant in this segment."""
    weights: dict[str, float]
    """The fraction of this segment's new units that is assigned to each variant."""


class ContextReport(OutputModel):
    attributes: list[AttributeReport]
    segments: list[SegmentReport]
    """The segments that have decisions, in descending order of their number."""


class LevelReport(OutputModel):
    """One level of a factor, over all the combinations that have it."""

    count: int
    """The number of decisions."""
    weight: float
    """The fraction of new units that get this level."""
    lift: float | None
    """The relative difference from the factor's first level, with equal weight on every combination of the
    other factors' levels. Null for the first level."""
    lift_interval: Interval | None
    """A 95% interval for the lift, widened to allow for repeated looks at the results."""
    probability_best: float | None


class FactorReport(OutputModel):
    leader: str | None
    """The level with the best estimate, whether or not its lead is significant."""
    matters: bool
    """Whether `probability` is at least 0.95."""
    probability: float = 0.5
    """The posterior probability that its level changes the reward, which is 0.5 without data."""
    levels: dict[str, LevelReport]
    lift_provisional: bool = False
    """Whether the lifts can still change by any amount, because no reward window has closed."""


class LinkingReport(OutputModel):
    """The people who had several decisions before their ids were linked."""

    two_variant_people: int = 0
    """The number of people who saw more than one variant."""
    later_decisions: int = 0
    """The decisions that people had besides their earliest. `count` includes them."""


class Report(OutputModel):
    variants: list[VariantReport]
    epsilon: float | None = None
    """The fraction of traffic used for exploration. Null if the policy has no ε."""
    verdict: Verdict
    count: int
    """The number of decisions over all variants."""
    pending: int
    """The estimated number of decisions whose reward window is still open."""
    gain: float | None = None
    """The reward gained over serving only the control, by the decisions whose reward window has closed."""
    gain_interval: Interval | None = None
    """A 95% interval for the gain, widened to allow for repeated looks at the results."""
    linking: LinkingReport = LinkingReport()
    order_cap: float | None = None
    """The value to which the largest orders are limited in the model. Null if no order is capped."""
    lift_likelihood: list[float] | None = None
    """How well each scale of `lift_prior` explains the results, relative to the best. Later experiments learn
    their prior from it. Null for scores and rankings, and before the first reward."""
    health: list[HealthCheck]
    """The failed health checks. Empty if no problem is detected."""
    context: ContextReport | None = None
    factors: dict[str, FactorReport] = {}
    """The effect of each factor, if the variants are combinations of factors."""
    goals: dict[str, dict[str, GoalStats]] = {}
    """The secondary goals, by goal and by variant. The declared ones come first, in their order."""
