"""The value of a programme: the experiments that share a holdout, compared with that holdout's control."""

from collections.abc import Sequence

from banditd.domain.experiment import Experiment, State
from banditd.domain.stats import Stats
from banditd.learning.analysis.report import Interval
from banditd.validation import OutputModel


class ProgrammeMember(OutputModel):
    id: str
    state: State
    winner: str | None


class Programme(OutputModel):
    holdout: str
    experiments: list[ProgrammeMember]
    """The experiments that name this holdout."""
    held_out_count: int
    """The number of decisions for the holdout's control."""
    participant_count: int
    held_out_mean: float
    participant_mean: float
    """The plain mean reward of `variant`. `lift` is more cautious than the ratio of the two means."""
    variant: str | None
    """The holdout's variant whose lift is stated: the one with the most decisions besides the control."""
    lift: float | None
    lift_interval: Interval | None
    lift_provisional: bool
    gain: float | None
    """The reward gained over holding everyone out, by the decisions whose reward window has closed."""
    gain_interval: Interval | None
    currency: str | None
    """The unit of `gain`, if the holdout's reward is an amount and its currency is known."""


def build_programme(holdout: Experiment, stats: Stats, experiments: Sequence[Experiment]) -> Programme:
    """Summarize `stats`, the holdout's results, for those of `experiments` that name it."""
    members = [experiment for experiment in experiments if experiment.holdout == holdout.id]
    control, *others = stats.variants
    largest = max(others, key=lambda variant: variant.count, default=control)
    revenue = stats.revenue.get(holdout.reward.goal)
    return Programme(
        holdout=holdout.id,
        experiments=[
            ProgrammeMember(id=member.id, state=member.state, winner=member.winner) for member in members
        ],
        held_out_count=control.count,
        participant_count=stats.count - control.count,
        held_out_mean=control.q,
        participant_mean=largest.q,
        variant=largest.id if others else None,
        lift=largest.lift,
        lift_interval=largest.lift_interval,
        lift_provisional=largest.lift_provisional,
        gain=stats.gain,
        gain_interval=stats.gain_interval,
        currency=(revenue and revenue.currency) or holdout.reward.currency,
    )
