"""Keep the failure of one experiment's automatic step from blocking those of the others."""

from collections.abc import Iterator
from contextlib import contextmanager

from banditd.engine.catalog.loaded_experiment import LoadedExperiment
from banditd.errors import NotFoundError, UnavailableError
from banditd.runtime.faults import record_fault


@contextmanager
def isolate_failure(experiment: LoadedExperiment) -> Iterator[None]:
    """Suppress any error of the block. The job's next round repeats the step if it is still due."""
    try:
        yield
    except NotFoundError, UnavailableError:
        pass  # The experiment has just been deleted, or the store's client has recorded the fault.
    except Exception:
        record_fault("internal", "an automatic step failed", experiment=experiment.id, exc_info=True)
