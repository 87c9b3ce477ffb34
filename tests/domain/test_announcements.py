from datetime import UTC, datetime

from banditd.domain.announcements import MIN_ABSENCE_SECONDS, Announcements, update_announcements
from banditd.domain.experiment import Experiment
from banditd.domain.notifications import compute_retry_delay
from banditd.domain.settings import NewExperiment
from banditd.learning.analysis.report import HealthCheck, Report, Verdict


def test_warning_is_announced_once_per_occurrence():
    experiment = Experiment.from_settings(NewExperiment(id="shop", variants=["a", "b"]), datetime.now(UTC))
    verdict = Verdict(state="collecting", margin=0.05, summary="Wait.")
    steps = [
        (1, "1 order in AED", True),
        (2, "2 orders in AED", False),
        (3, None, False),
        (4, "1 order in XOF", True),
        (5, None, False),
        (6, "1,000 order in XOF", False),
        (7, None, False),
        (8, None, False),
        (7 + MIN_ABSENCE_SECONDS, "1 order in XOF", True),
    ]
    announcements = Announcements()
    for now, message, is_announced in steps:
        health = [HealthCheck(code="unconverted_currency", message=message)] if message else []
        report = Report(variants=[], verdict=verdict, count=0, pending=0, health=health)
        announcements, notifications = update_announcements(announcements, experiment, report, now)
        assert len(notifications) == is_announced, now


def test_retry_delays_grow_to_five_minutes_and_never_end():
    delays = [compute_retry_delay(count) for count in (1, 2, 10, 100, 1_000_000)]
    assert (delays[0], delays[-1], delays == sorted(delays)) == (1, 300, True)
