"""Store evidence as a checkpoint plus a log, so that a few events do not rewrite megabytes.

An aggregation appends its deltas to the log. Once the log has reached a share of the checkpoint's size, the
checkpoint is rewritten and the log is emptied. The bytes written are therefore proportional to the events.
"""

from collections.abc import Sequence
from contextlib import suppress

import orjson
from sqlalchemy import Connection

from banditd.database import consistency, evidence_log
from banditd.domain.experiment import Experiment
from banditd.engine.results.aggregates import Aggregates

MAX_LOG_SHARE = 0.25
"""The size of the log, relative to the checkpoint, from which the checkpoint is rewritten."""


def load_aggregates(
    experiment: Experiment, checkpoint: bytes | None, entries: Sequence[str], counters_json: str = "{}"
) -> Aggregates:
    """Replay the log's entries onto the checkpoint. `counters_json` already includes their deltas."""
    if not entries:
        return Aggregates(experiment, checkpoint, counters_json)
    aggregates = Aggregates(experiment, checkpoint)
    parsed = [orjson.loads(entry) for entry in entries]
    aggregates.add_deltas(delta for entry in parsed for delta in entry["deltas"])
    aggregates.learner.restore_policy_memory(parsed[-1]["policy"], parsed[-1]["memory"])
    aggregates.load_counters(counters_json)
    return aggregates


def build_log_entry(aggregates: Aggregates, deltas_json: str) -> str:
    """Return the entry for deltas that have just been added, with the policy's memory after them."""
    learner = aggregates.learner
    entry = {"deltas": orjson.Fragment(deltas_json), "policy": learner.policy.type, "memory": learner.memory}
    return orjson.dumps(entry, option=orjson.OPT_SERIALIZE_NUMPY).decode()


def is_checkpoint_due(checkpoint: bytes | None, entries: Sequence[str]) -> bool:
    return sum(map(len, entries)) >= MAX_LOG_SHARE * len(checkpoint or b"")


def read_stored_aggregates(
    connection: Connection, experiment_key: int, experiment: Experiment
) -> tuple[bytes | None, str]:
    """Return the serialized evidence, including its log, and the reward counters.

    If either part of the evidence is corrupt, the checkpoint is returned alone, and fails the comparison
    with the events.
    """
    evidence, counters_json = consistency.get_stored_aggregates(connection, experiment_key)
    if entries := evidence_log.list_entries(connection, [experiment_key])[experiment_key]:
        with suppress(Exception):  # Corrupt data can raise any type of exception.
            evidence = load_aggregates(experiment, evidence, entries).serialize_evidence()
    return evidence, counters_json
