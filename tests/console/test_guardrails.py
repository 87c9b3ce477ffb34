"""A suspended variant in the console."""

import time

from tests.console.console_client import get_results_path
from tests.support.guardrails import ERROR_GUARDRAIL, enroll_units, send_rewards


def test_suspension_is_shown_and_can_be_overridden(admin_client, api):
    experiment = api.create_experiment(reward={"other_goals": ["view", ERROR_GUARDRAIL]})
    occurred_at = time.time() - 30
    units = enroll_units(api, experiment, 50, age_seconds=30)
    send_rewards(api, experiment, units["orange"][:30], goal="error", occurred_at=occurred_at)
    assert api.get_stats(experiment)["variants"][1]["suspended"]

    page = admin_client.open_page(get_results_path(experiment))
    assert page.read_text("#goals thead").startswith("Variant view error Lower is better Guardrail of 10%")
    assert page.read_text("#goals .badge") == "Breached"
    page = admin_client.submit_form(page.select(".suspension a")[-1]["href"], "Resume variant")
    assert not page.select(".suspension")
    assert "Resumed a variant" in page.read_text("#changes")
