"""Decide which of a report's verdict and warnings are new, so that each occurrence is announced once."""

import re
from collections.abc import Iterator

from pydantic import BaseModel

from banditd.domain.experiment import Experiment
from banditd.domain.notifications import Notification, build_notification
from banditd.learning.analysis.report import Report

MIN_ABSENCE_SECONDS = 3600
"""An unchanged finding that returns sooner continues its occurrence, since a statistic that is near its
threshold crosses it repeatedly."""

_FIGURE_PATTERN = re.compile(r"[\d.,]+")


class Occurrence(BaseModel, frozen=True):
    signature: str
    """Distinguishes a recurrence from a new finding of the same kind. It has no figures."""
    absent_since: float | None = None

    def is_continued_by(self, signature: str, now: float) -> bool:
        return signature == self.signature and now - (self.absent_since or now) < MIN_ABSENCE_SECONDS


class Announcements(BaseModel):
    """The findings of one run that have been announced. It is stored in `results.announcements_json`."""

    occurrences: dict[str, Occurrence] = {}


def update_announcements(
    previous: Announcements, experiment: Experiment, report: Report, now: float
) -> tuple[Announcements, list[Notification]]:
    """Return the record to store after `report`, and the notifications to send. `now` is a Unix time."""
    occurrences = {
        name: Occurrence(signature=occurrence.signature, absent_since=occurrence.absent_since or now)
        for name, occurrence in previous.occurrences.items()
    }
    notifications = []
    findings = {name: (signature, item) for name, signature, item in _iterate_findings(experiment, report)}
    for name, (signature, notification) in findings.items():
        known = previous.occurrences.get(name)
        if known and known.absent_since is None:
            occurrences[name] = known
            continue
        occurrences[name] = Occurrence(signature=signature)
        if not (known and known.is_continued_by(signature, now)):
            notifications.append(notification)
    return Announcements(occurrences=occurrences), notifications


def _iterate_findings(experiment: Experiment, report: Report) -> Iterator[tuple[str, str, Notification]]:
    """Yield the name, the signature and the notification of each warning, and of a verdict."""
    for check in report.health:
        text = f"{experiment.id} has a warning{' that could change its result' * check.affects_result}."
        notification = build_notification(
            "health.warning", experiment, f"{text} {check.message}", **check.model_dump()
        )
        yield f"health:{check.code}", _FIGURE_PATTERN.sub("", check.message), notification
    verdict = report.verdict
    if verdict.action != "wait":
        text = f"{experiment.id} has a verdict. {verdict.summary}"
        if any(check.affects_result for check in report.health):
            text += " A warning could change this result, so fix its cause first."
        challenger = next((variant for variant in report.variants if variant.id == verdict.challenger), None)
        data = verdict.model_dump(include={"action", "variant", "challenger"})
        data |= challenger.model_dump(include={"lift", "lift_interval"}) if challenger else {}
        yield (
            f"verdict:{verdict.variant}",
            "",
            build_notification("verdict.reached", experiment, text, **data),
        )
