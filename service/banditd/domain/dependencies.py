"""The rules between experiments: the shares of an exclusion group, and the use of a holdout."""

import secrets
from collections.abc import Callable, Iterable, Sequence

from banditd.domain.exclusion import (
    BUCKET_COUNT,
    Membership,
    convert_share_to_bucket_count,
    resize_ranges,
)
from banditd.domain.experiment import Experiment
from banditd.errors import ConflictError, InvalidInputError

MAX_NAMED_EXPERIMENTS = 10


def holds_share(experiment: Experiment) -> bool:
    return experiment.state in ("running", "paused")


def holds_units(experiment: Experiment, seed: str, now: float) -> bool:
    """Return whether the experiment's units are closed to the other members of the group with `seed`.

    A finished experiment holds them until its last reward window closes, since another experiment would
    affect their rewards until then.
    """
    if experiment.membership is None or experiment.membership.seed != seed:
        return False
    return experiment.state != "finished" or now <= experiment.last_window_closes_at


def compute_free_share(members: Iterable[Experiment]) -> float:
    held_share = sum(member.traffic for member in members if holds_share(member))
    return max(0.0, round(1 - held_share, 6))


def allocate_share(
    updated: Experiment, previous: Experiment | None, members: Sequence[Experiment], now: float
) -> Membership:
    """Return the membership of `updated` in its group, whose stored experiments and runs are `members`.

    Raises `ConflictError` if its `traffic` is more than the others leave, or if it cannot be resumed.
    """
    others = [member for member in members if member.id != updated.id]
    membership = (
        previous.membership if previous and previous.exclusion_group == updated.exclusion_group else None
    )
    if membership is None:
        seed = next(
            (member.membership.seed for member in members if member.membership), secrets.token_hex(16)
        )
        has_run = previous is not None and previous.state != "draft"
        membership = Membership(seed=seed, has_unkeyed_decisions=has_run)
    elif previous and holds_units(updated, membership.seed, now) > holds_units(
        previous, membership.seed, now
    ):
        if others:
            raise ConflictError(
                f"the last reward window of {updated.id} has closed, so its units were released to"
                f" {_name_experiments(others)}; create a new experiment, or take this one out of the group",
                field="exclusion_group",
            )
        membership = membership.model_copy(update={"has_unkeyed_decisions": True})
    check_share(updated, others)
    other_ranges = [
        held
        for other in others
        if holds_share(other) and other.membership
        for held in other.membership.buckets
    ]
    buckets = resize_ranges(membership.buckets, other_ranges, _count_held_buckets(updated))
    return membership.model_copy(update={"buckets": buckets})


def check_share(experiment: Experiment, members: Sequence[Experiment]) -> None:
    """Raise `ConflictError` if its `traffic` is more than the other members of its group leave free."""
    holders = [member for member in members if member.id != experiment.id and _count_held_buckets(member)]
    if holds_share(experiment) and sum(map(_count_held_buckets, [experiment, *holders])) > BUCKET_COUNT:
        shares = ", ".join(f"{other.id} has {other.traffic:g}" for other in holders[:MAX_NAMED_EXPERIMENTS])
        raise ConflictError(
            f"{experiment.traffic:g} is more than the {compute_free_share(holders):g} that is free in the"
            f" exclusion group {experiment.exclusion_group!r} ({shares}); lower a share, or finish an"
            " experiment",
            field="traffic",
        )


def check_late_join(experiment: Experiment, others_with_decisions: Sequence[Experiment]) -> None:
    """Raise `ConflictError` if an experiment with decisions may share units with its new group."""
    if others_with_decisions:
        raise ConflictError(
            f"{experiment.id} already has decisions, and may share units with"
            f" {_name_experiments(others_with_decisions)} in {experiment.exclusion_group!r};"
            " create a new experiment in the group",
            field="exclusion_group",
        )


def check_holdout(experiment: Experiment, find_experiment: Callable[[str], Experiment | None]) -> None:
    """Raise `InvalidInputError` unless the holdout exists, can be one, and does not lead back here."""
    path, current = [experiment.id], experiment
    while current.holdout:
        path.append(current.holdout)
        if current.holdout in path[:-1]:
            raise InvalidInputError(f"holdouts must not form a cycle: {' -> '.join(path)}", field="holdout")
        if not (holdout := find_experiment(current.holdout)):
            raise InvalidInputError(
                f"there is no experiment {current.holdout!r}; create it first, with the policy fixed",
                field="holdout",
            )
        current = holdout
    holdout = find_experiment(path[1])
    if holdout and (cause := _find_holdout_defect(holdout, experiment)):
        raise InvalidInputError(cause, field="holdout")


def check_holdout_change(holdout: Experiment, dependents: Sequence[Experiment]) -> None:
    """Raise `ConflictError` if the changed experiment can no longer be the holdout of `dependents`."""
    for dependent in dependents:
        if cause := _find_holdout_defect(holdout, dependent):
            raise ConflictError(f"{holdout.id} is the holdout of {_name_experiments(dependents)}: {cause}")


def check_deletion(experiment_id: str, dependents: Sequence[Experiment]) -> None:
    if dependents:
        raise ConflictError(
            f"{experiment_id} is the holdout of {_name_experiments(dependents)}; remove their holdout setting"
            " before you delete it"
        )


def _count_held_buckets(experiment: Experiment) -> int:
    return convert_share_to_bucket_count(experiment.traffic) if holds_share(experiment) else 0


def _find_holdout_defect(holdout: Experiment, dependent: Experiment) -> str | None:
    if holdout.policy.type != "fixed":
        return f"a holdout must have the policy fixed, and {holdout.id} has {holdout.policy.type}"
    if len(holdout.variants) < 2:
        return f"a holdout needs a second variant for the units that take part, and {holdout.id} has one"
    if holdout.exclusion_group and holdout.exclusion_group == dependent.exclusion_group:
        return (
            f"{dependent.id} and its holdout {holdout.id} share all units, so they cannot both be in the"
            f" exclusion group {holdout.exclusion_group!r}"
        )
    return None


def _name_experiments(experiments: Sequence[Experiment]) -> str:
    names = ", ".join(experiment.id for experiment in experiments[:MAX_NAMED_EXPERIMENTS])
    unnamed_count = len(experiments) - MAX_NAMED_EXPERIMENTS
    return f"{names} and {unnamed_count} more" if unnamed_count > 0 else names
