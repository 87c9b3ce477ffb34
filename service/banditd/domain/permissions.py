"""What an editor may change: experiments that match its patterns, and only where no other one is affected."""

from collections.abc import Iterable, Mapping

from banditd.domain.experiment import Experiment
from banditd.domain.keys import Key
from banditd.domain.settings import Settings
from banditd.errors import ForbiddenError


def check_can_change(key: Key, experiment_id: str, experiments: Iterable[Experiment]) -> None:
    """Raise `ForbiddenError` unless `key` covers the experiment and all `experiments` that depend on it."""
    if key.role == "admin":
        return
    _check_covered(key, experiment_id)
    holdouts = {other.id: other.holdout for other in experiments}
    for other_id, holdout in holdouts.items():
        if experiment_id in _list_holdout_chain(holdout, holdouts):
            _check_covered(key, other_id, f"{experiment_id!r} is a holdout of {other_id!r}")


def check_can_set(
    key: Key, settings: Settings, previous: Settings | None, experiments: Iterable[Experiment]
) -> None:
    """Raise `ForbiddenError` if the change from `previous` affects an experiment that `key` does not cover.

    `previous` is None for a new experiment. Leaving an exclusion group or taking less of it affects no other.
    """
    if key.role == "admin":
        return
    _check_covered(key, settings.id, field="id")
    others = list(experiments)
    previous_holdout = previous.holdout if previous else None
    if settings.holdout != previous_holdout:
        holdouts = {other.id: other.holdout for other in others}
        for first in (settings.holdout, previous_holdout):
            for holdout in _list_holdout_chain(first, holdouts):
                _check_covered(key, holdout, f"this would change the results of {holdout!r}", field="holdout")
    group = settings.exclusion_group
    is_member = previous is not None and previous.exclusion_group == group
    if group and not (previous and is_member and settings.traffic <= previous.traffic):
        for other in others:
            if other.exclusion_group == group:
                reason = f"this would take units of the group {group!r}, to which {other.id!r} belongs"
                _check_covered(key, other.id, reason, field="traffic" if is_member else "exclusion_group")


def _list_holdout_chain(first: str | None, holdouts: Mapping[str, str | None]) -> list[str]:
    """Return `first`, its holdout, and so on. `holdouts` maps each experiment's id to its holdout."""
    chain: list[str] = []
    while first and first not in chain:
        chain.append(first)
        first = holdouts.get(first)
    return chain


def _check_covered(key: Key, experiment_id: str, reason: str = "", field: str | None = None) -> None:
    if not key.can_change(experiment_id):
        raise ForbiddenError(
            f"{reason or f'you may not change {experiment_id[:100]!r}'}:"
            f" you are an editor only of {', '.join(key.experiments or ())[:500]}",
            field=field,
        )
