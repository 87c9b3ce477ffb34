"""The size of an experiment, and the limits on the totals, which determine a worker's memory."""

from collections.abc import Iterable
from typing import NamedTuple

from pydantic_core import to_json

from banditd import limits
from banditd.domain.experiment import Experiment
from banditd.errors import InvalidInputError
from banditd.learning.design import Segments


class ExperimentSize(NamedTuple):
    variant_count: int = 0
    cell_count: int = 0
    """Segments times variants."""
    settings_bytes: int = 0
    """This omits the state and the policy, so that a change to either is never refused."""


_LABELS = "variants", "segments times variants", "bytes of payloads and other settings"


def measure_experiment(experiment: Experiment) -> ExperimentSize:
    variants = experiment.variants
    settings = experiment.description, experiment.context, experiment.audience, experiment.reward
    return ExperimentSize(
        len(variants),
        len(variants) * Segments(experiment.context).count,
        len(to_json(settings)) + sum(len(variant.id) + len(variant.encode_payload()) for variant in variants),
    )


def check_total_size(
    updated: Experiment, previous: Experiment | None, other_sizes: Iterable[ExperimentSize]
) -> None:
    """Raise `InvalidInputError` if `updated` raises a total above its limit.

    Stored experiments may exceed a limit together, and then accept every change that adds nothing to it.
    """
    size = measure_experiment(updated)
    previous_size = measure_experiment(previous) if previous else ExperimentSize()
    totals = map(sum, zip(size, *other_sizes, strict=True))
    maxima = limits.MAX_TOTAL_VARIANTS, limits.MAX_TOTAL_CELLS, limits.MAX_TOTAL_SETTINGS_BYTES
    for label, before, after, total, maximum in zip(
        _LABELS, previous_size, size, totals, maxima, strict=True
    ):
        if after > before and total > maximum:
            raise InvalidInputError(
                f"all experiments together may have {maximum:,} {label} at most, and this change would make"
                f" {total:,}; delete a finished experiment first"
            )
