"""Guardrails in the running service: suspension on every worker, the override, and reports from browsers."""

import time

from tests.support.guardrails import ERROR_GUARDRAIL, enroll_units, send_rewards
from tests.support.process import wait_until
from tests.support.service import LongTimeoutService


def list_actions(api, experiment):
    changes = api.request_json("GET", f"/experiments/{experiment}/changes")["changes"]
    return [change["action"] for change in reversed(changes)]


def test_variant_is_suspended_once_when_its_window_closes_without_further_events(production, replica):
    api = production.api
    reward = {"other_goals": [ERROR_GUARDRAIL | {"window": 2}]}
    experiment = api.create_experiment(policy={"type": "fixed"}, reward=reward)
    started_at = time.time()
    units = enroll_units(api, experiment, 100)
    send_rewards(
        api, experiment, units["orange"][:40] + units["blue"][:2], goal="error", occurred_at=started_at
    )

    def get_reasons():
        return {
            instance.api.choose(experiment, units["orange"][0])["reason"]
            for instance in (production, replica)
        }

    wait_until(lambda: get_reasons() == {"suspended"})
    assert time.time() > started_at + 2
    assert {replica.api.choose(experiment, unit)["variant"] for unit in [*range(10), units["orange"][0]]} == {
        "blue"
    }
    stats = replica.api.get_stats(experiment)
    assert [(row["suspended"], row["weight"]) for row in stats["variants"]] == [(False, 1), (True, 0)]
    assert stats["goals"]["error"]["orange"]["guardrail"] == "breached"
    assert stats["verdict"]["action"] == "keep_control"
    assert "orange is suspended for breaching the guardrail error" in stats["verdict"]["summary"]
    assert (
        f'banditd_variant_suspended{{experiment="{experiment}",variant="orange"}} 1'
        in api.get("/metrics").text
    )
    assert api.post(f"/experiments/{experiment}/finish", json={"winner": "orange"}).status_code == 409
    assert list_actions(api, experiment) == ["create", "suspend_variant"]


def test_resume_overrides_every_breached_guardrail_and_the_verdict_still_objects(embedded):
    api = embedded.api
    reward = {"window": 1, "other_goals": [ERROR_GUARDRAIL, ERROR_GUARDRAIL | {"id": "crash"}]}
    experiment = api.create_experiment(policy={"type": "fixed"}, reward=reward)
    occurred_at = time.time() - 30
    units = enroll_units(api, experiment, 200, age_seconds=30)
    send_rewards(api, experiment, units["orange"][:150] + units["blue"][:10], occurred_at=occurred_at)
    for goal in ("error", "crash"):
        send_rewards(api, experiment, units["orange"][:40], goal=goal, occurred_at=occurred_at)
        assert api.get_stats(experiment)["variants"][1]["suspended"]

    assert embedded.run_cli("variant", "resume", experiment, "orange").returncode == 0
    send_rewards(api, experiment, units["orange"][40:80], goal="error", occurred_at=occurred_at)
    stats = api.get_stats(experiment)
    assert not stats["variants"][1]["suspended"]
    assert api.choose(experiment, units["orange"][0])["variant"] == "orange"
    assert (stats["verdict"]["action"], stats["verdict"]["waiting_for_guardrails"]) == (
        "wait",
        ["error", "crash"],
    )
    assert list_actions(api, experiment) == ["create", "suspend_variant", "resume_variant"]


def test_one_browser_client_cannot_suspend_a_variant_but_many_can():
    with LongTimeoutService(trusted_proxies="127.0.0.1") as service:
        api, started_at = service.api, time.time()
        goal = ERROR_GUARDRAIL | {"source": "browser", "window": 600}
        browser = service.create_client(api.create_key("browser"))
        experiments = []
        for address_count in (1, 30):
            reward = {"type": "amount", "other_goals": [goal]}
            experiments.append(experiment := api.create_experiment(reward=reward, visibility="server"))
            for index, unit in enumerate(enroll_units(api, experiment, 30)["orange"]):
                browser.headers["x-forwarded-for"] = f"203.0.113.{index % address_count}"
                assert browser.reward(experiment, unit_id=unit, goal="error") == "counted"
        # This window covers the reports however long they took. The clients' counts must survive the rebuild.
        body = {"reward": {"other_goals": [goal | {"window": max(time.time() - started_at, 1)}]}}
        for experiment in experiments:
            api.request_json("PATCH", f"/experiments/{experiment}", body)

        wait_until(lambda: api.get_stats(experiments[1])["variants"][1]["suspended"])
        stats = api.get_stats(experiments[0])
        assert not stats["variants"][1]["suspended"]
        assert stats["goals"]["error"]["orange"]["guardrail"] == "undecided"
        assert "guardrail_single_client" in [check["code"] for check in stats["health"]]
