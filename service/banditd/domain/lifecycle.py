"""Start a draft, begin a new run, and decide what an experiment's schedule requires."""

from datetime import datetime
from typing import Literal, NamedTuple

from banditd import limits
from banditd.domain.experiment import Experiment
from banditd.domain.schedule import format_time
from banditd.domain.variants import Variant
from banditd.errors import ConflictError
from banditd.learning.analysis.report import Report


class Cause(NamedTuple):
    """Why the service made a transition by itself."""

    setting: Literal["starts_at", "ends_at", "auto_finish"]
    explanation: str
    """One or more sentences, for the change log and the notification."""


def start_draft(experiment: Experiment, now: datetime) -> Experiment:
    """Start a draft on request. A running experiment is returned unchanged, so that a retry is harmless."""
    if experiment.state == "running":
        return experiment
    if experiment.state != "draft":
        raise ConflictError(f"{experiment.id} is {experiment.state}, not a draft; resume or restart it")
    if experiment.ends_at and experiment.ends_at <= now:
        message = f"{format_time(experiment.ends_at)} is in the past; change or clear it before the start"
        raise ConflictError(message, field="ends_at")
    return _enter_run(experiment.clear_time("starts_at"), "running", now)


def is_start_due(experiment: Experiment, now: datetime) -> bool:
    return experiment.state == "draft" and experiment.starts_at is not None and experiment.starts_at <= now


def start_if_due(experiment: Experiment, now: datetime) -> Experiment:
    return _enter_run(experiment, "running", now) if is_start_due(experiment, now) else experiment


def is_end_due(experiment: Experiment, now: datetime) -> bool:
    is_unfinished = experiment.state in ("running", "paused")
    return is_unfinished and experiment.ends_at is not None and experiment.ends_at <= now


def can_auto_finish(experiment: Experiment, report: Report) -> bool:
    """A paused experiment never finishes early, since someone has stopped it on purpose."""
    return (
        experiment.auto_finish
        and experiment.state == "running"
        and _find_advised_variant(experiment, report) is not None
        and not any(check.affects_result for check in report.health)
    )


def finish_as_advised(experiment: Experiment, report: Report, now: datetime) -> Experiment:
    """Finish with the verdict's `variant`, or else with the control."""
    return experiment.finish(_find_advised_variant(experiment, report) or experiment.variants[0].id, now)


def explain_scheduled_end(report: Report) -> Cause:
    sentences = [
        "It reached its scheduled end" + ("." if report.verdict.variant else " without a verdict."),
        *([report.verdict.summary] if report.verdict.variant else []),
        *(f"Warning: {check.message}" for check in report.health if check.affects_result),
    ]
    return Cause("ends_at", " ".join(sentences))


def build_next_run(experiment: Experiment, now: datetime, state: Literal["draft", "running"]) -> Experiment:
    """Return the run that follows `experiment`, with its settings and none of its history."""
    if experiment.state == "draft":
        raise ConflictError(f"{experiment.id} is a draft, and has no run to replace; start it instead")
    if experiment.run >= limits.MAX_RUNS:
        raise ConflictError(f"an experiment may have {limits.MAX_RUNS} runs at most; create a new experiment")
    next_run = experiment.clear_time("starts_at").model_copy(
        update={"run": experiment.run + 1, "has_case_sensitive_ids": False}
    )
    if experiment.ends_at and experiment.ends_at <= now:
        next_run = next_run.clear_time("ends_at")
    return _enter_run(next_run, state, now)


def supersede_run(experiment: Experiment, now: datetime) -> Experiment:
    """Return the final definition of a run that the next one replaces."""
    finished = experiment.finish(experiment.winner or experiment.variants[0].id, now)
    return finished.model_copy(update={"superseded_at": now})


def _enter_run(experiment: Experiment, state: Literal["draft", "running"], now: datetime) -> Experiment:
    variants = [
        Variant(id=variant.id, payload=variant.payload, added_at=now, retired_at=variant.retired_at and now)
        for variant in experiment.variants
    ]
    fields = {"state": state, "variants": variants, "winner": None, "pauses": [], "start_error": None}
    return experiment.model_copy(update=fields | {"started_at": now if state == "running" else None})


def _find_advised_variant(experiment: Experiment, report: Report) -> str | None:
    """Return the verdict's `variant`, unless it has been retired or suspended since the report."""
    active_ids = {item.id for item in experiment.variants if not (item.retired_at or item.suspended)}
    return report.verdict.variant if report.verdict.variant in active_ids else None
