"""Drafts, schedules, runs, owners and tags, through the commands and `banditd apply`."""

from datetime import UTC, datetime, timedelta

from tests.support.process import wait_until


def test_commands_edit_start_and_restart_draft(run_command, embedded, experiment_id):
    labels = "--owner", "Growth", "--tag", "q1", "--tag", "web"
    output = run_command("create", experiment_id, "a", "bb", "--starts-at", "2900-03-01 09:00", *labels)
    assert "(draft)" in output
    assert "2900-03-01 09:00" in output
    assert "q1, web" in output

    run_command("variant", "set", experiment_id, "b", "a")
    run_command("update", experiment_id, "--starts-at", "", "--tag", "", "--auto-finish")
    run_command("update", experiment_id, "--reward", "amount", "--context", "device=phone")
    settings = run_command("show", experiment_id, "--json")
    assert (settings["reward"]["type"], settings["context"]) == ("amount", {"device": ["phone"]})
    assert [variant["id"] for variant in settings["variants"]] == ["b", "a"]
    assert [settings[name] for name in ("starts_at", "tags", "auto_finish", "owner")] == [
        None,
        [],
        True,
        "Growth",
    ]
    assert "is not a time" in run_command("update", experiment_id, "--ends-at", "1/2/2900", exit_code=2)

    run_command("start", experiment_id)
    assert "only a draft" in run_command("variant", "set", experiment_id, "c", "d", exit_code=1)
    embedded.api.choose(experiment_id, "u")
    assert f"Run 2 of {experiment_id} is a draft" in run_command("restart", experiment_id, "--draft")
    assert "Preview it" in run_command("stats", experiment_id)
    assert run_command("stats", experiment_id, "--run", "1", "--json")["count"] == 1


def test_apply_replaces_variants_of_draft_and_starts_it(run_command, embedded, experiment_id):
    def apply(settings):
        return run_command("apply", "-", stdin=f"{{id: {experiment_id}, tags: [2030], {settings}}}")

    assert "as a draft" in apply("state: draft, variants: [a, bb, c]")
    assert "variants: b, a" in apply("state: draft, variants: [b, a]")
    assert "unchanged" in apply("variants: [b, a]")
    assert "start" in apply("state: running, variants: [b, a]")
    assert "unchanged" in apply("state: draft, variants: [b, a]")
    settings = run_command("show", experiment_id, "--json")
    assert (settings["state"], settings["tags"], len(settings["variants"])) == ("running", ["2030"], 2)


def test_apply_changes_nothing_when_scheduled_times_have_passed(run_command, embedded, experiment_id):
    starts_at = datetime.now(UTC) + timedelta(seconds=2)
    ends_at = starts_at + timedelta(milliseconds=1)
    manifest = f"id: {experiment_id}\nvariants: [a, b]\nstarts_at: {starts_at}\nends_at: {ends_at}\n"
    run_command("apply", "-", stdin=manifest)
    wait_until(lambda: embedded.api.get_stats(experiment_id)["state"] == "finished")
    assert "unchanged" in run_command("apply", "-", stdin=manifest)

    for command in ("resume", "restart"):
        run_command(command, experiment_id)
        assert "unchanged" in run_command("apply", "-", stdin=manifest)
    assert embedded.api.get_stats(experiment_id)["state"] == "running"

    output = run_command("apply", "-", stdin=manifest.replace(str(ends_at), "2020-01-01T00:00Z"), exit_code=1)
    assert ":4: ends_at: 2020-01-01 00:00:00 UTC is in the past" in output
