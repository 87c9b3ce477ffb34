import json

import pytest

from tests.support.process import wait_until


@pytest.fixture
def experiment(embedded):
    api = embedded.api
    policy = {"type": "fixed", "weights": [0, 1]}
    experiment_id = api.create_experiment(
        policy=policy, context={"device": ["mobile"]}, reward={"other_goals": ["signup"]}
    )
    for unit in range(4):
        wait_until(
            lambda unit=unit: api.choose(experiment_id, unit, context={"device": "mobile"})["decision_id"]
        )
    api.reward(experiment_id, unit_id=1, goal="signup")
    api.reward(experiment_id, unit_id=0)
    wait_until(lambda: api.get_total(experiment_id, "conversions") == 1)
    return experiment_id


def test_stats_prints_variants_verdict_goals_and_segments(run_command, experiment):
    text = run_command("stats", experiment)
    rows = {line.split()[0]: line.split()[1:] for line in reversed(text.splitlines()) if line}
    assert rows["orange"][:4] == ["100%", "4", "1", "0.25"]
    assert rows["device=mobile"][0] == "4"
    assert "signup conv. estimate (95%) lift (95%)" in " ".join(text.split())
    assert run_command("stats", experiment, "--json")["verdict"]["summary"] in text


@pytest.mark.parametrize("output_mode", ["json", "pipe", "terminal"])
def test_stats_watch_prints_updates_until_interrupted(run_command, embedded, monkeypatch, output_mode):
    experiment = embedded.api.create_experiment()
    sleep_durations = []

    def fake_sleep(seconds):
        sleep_durations.append(seconds)
        if len(sleep_durations) > 1:
            raise KeyboardInterrupt
        embedded.api.request_json("POST", f"/experiments/{experiment}/pause")

    monkeypatch.setattr("banditd.cli.commands.results.sleep", fake_sleep)
    json_option = ["--json"] if output_mode == "json" else []
    environment = {"FORCE_COLOR": "1", "TERM": "xterm"} if output_mode == "terminal" else {}
    text = run_command("stats", experiment, "--watch", "--every", 5, *json_option, **environment)
    assert sleep_durations == [5, 5]
    if output_mode == "json":
        assert [json.loads(line)["state"] for line in text.splitlines()] == ["running", "paused"]
    else:
        assert text.index(": running") < text.index(": paused")
        assert ("\x1b[" in text) == (output_mode == "terminal")


def test_changes_prints_actor_and_details(run_command, embedded):
    experiment = embedded.api.create_experiment()
    run_command(
        "update", experiment, "--traffic", "50%", BANDITD_KEY=embedded.api.create_key("admin", name="deploy")
    )
    latest, detail, *earlier = run_command("changes", experiment).splitlines()
    assert f"change {experiment}, by deploy (" in latest
    assert detail == "  traffic: 1 → 0.5"
    assert "  variants: blue, orange" in earlier
    assert "create_key" in run_command("changes", "--limit", 2)
