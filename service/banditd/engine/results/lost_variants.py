"""Handle events of a variant that the experiment's definition lacks.

A failover or a restore can lose the commit that added a variant, while a worker that has not noticed yet
still assigns it. Those decisions were returned to callers, so they are kept, under a retired placeholder.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime

import orjson
from sqlalchemy import Connection

from banditd.database import change_log, deltas, experiments, results
from banditd.database.revisions import increment_revision, lock_catalog
from banditd.domain.deltas import ResultDelta
from banditd.domain.differences import diff_settings
from banditd.domain.experiment import Experiment
from banditd.learning.design import MAX_VARIANTS
from banditd.runtime.clock import get_datetime

ACTOR = "banditd"


def include_lost_variants(connection: Connection, experiment_key: int, experiment: Experiment) -> Experiment:
    """Return `experiment` with a placeholder for each unknown variant in its pending deltas.

    No aggregation can consume such a delta, so the events themselves need not be searched.
    """
    variant_count, first_time = len(experiment.variants), math.inf
    for chunk in deltas.stream_deltas(connection, experiment_key):
        for delta_json in chunk:
            with suppress(ValueError, TypeError, AttributeError):  # `banditd check` reports a corrupt delta.
                for event_time, index in _iterate_variant_indexes(orjson.loads(delta_json)):
                    if len(experiment.variants) <= index < MAX_VARIANTS:
                        variant_count, first_time = max(variant_count, index + 1), min(first_time, event_time)
    if variant_count == len(experiment.variants):
        return experiment
    return experiment.add_placeholders(variant_count, datetime.fromtimestamp(first_time, UTC), get_datetime())


def store_lost_variants(connection: Connection, experiment_key: int) -> bool:
    """Add the placeholders to the stored definition, and return whether there were any."""
    lock_catalog(connection)
    if not (previous := experiments.find_experiment(connection, experiment_key)):
        return False
    updated = include_lost_variants(connection, experiment_key, previous)
    if updated is previous:
        return False
    results.lock_results(connection, [experiment_key], wait=True)
    experiments.update_experiment(connection, experiment_key, updated, increment_revision(connection))
    change_log.record_change(connection, ACTOR, "add_variant", updated.id, diff_settings(updated, previous))
    return True


def _iterate_variant_indexes(delta: ResultDelta) -> Iterator[tuple[float, int]]:
    for decided_at, variant_index, *_ in delta.get("decisions", ()):
        yield decided_at, variant_index
    for received_at, ranking in delta.get("rankings", ()):
        yield received_at, max(ranking)
