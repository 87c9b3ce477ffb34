"""Routes that start a draft, and begin a new run."""

from functools import partial
from typing import Literal

from fastapi import Response

from banditd.api.experiments import Nothing
from banditd.api.versions import apply_transition
from banditd.domain import lifecycle
from banditd.domain.experiment import Experiment
from banditd.validation import InputModel
from banditd.web.routing import EDITORS, ContextDependency, ExperimentId, Router

router = Router("experiments")


class Restart(InputModel):
    state: Literal["draft", "running"] = "running"
    """The state of the new run. As a draft, all its settings can be changed before it starts."""


@router.route("POST", "/experiments/{experiment_id}/start", EDITORS, name="start", response_model=Experiment)
async def start_experiment(
    context: ContextDependency, experiment_id: ExperimentId, body: Nothing | None = None
) -> Response:
    """Run a draft now."""
    return await apply_transition(context, "start", experiment_id, lifecycle.start_draft)


@router.route(
    "POST", "/experiments/{experiment_id}/restart", EDITORS, name="restart", response_model=Experiment
)
async def restart_experiment(
    context: ContextDependency, experiment_id: ExperimentId, body: Restart | None = None
) -> Response:
    """Begin a new, empty run. The earlier one stays readable with `?run=`, and still gets late rewards."""
    transition = partial(lifecycle.build_next_run, state=(body or Restart()).state)
    return await apply_transition(context, "restart", experiment_id, transition)
