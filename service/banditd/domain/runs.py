"""How the runs of one experiment are identified in storage.

Each run is stored like a separate experiment, with its own key and salt. The first run's key is random, and
each later run takes the next integer. A worker can therefore tell from two keys alone that they belong to one
experiment, even if it has not loaded the later run, or is replaying a journal entry.
"""

from banditd import limits

RUN_SEPARATOR = "@"
"""No experiment id can contain it."""


def are_runs_of_one_experiment(experiment_key: int, other_key: int) -> bool:
    return abs(experiment_key - other_key) < limits.MAX_RUNS


def format_run_id(experiment_id: str, run: int) -> str:
    """Return the id under which an earlier run is stored."""
    return f"{experiment_id}{RUN_SEPARATOR}{run}"


def get_experiment_id(storage_id: str) -> str:
    """Return the experiment's id, given the id under which any of its runs is stored."""
    return storage_id.partition(RUN_SEPARATOR)[0]
