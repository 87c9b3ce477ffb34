import pytest

GROUP_MANIFEST = """
- {{id: NAME-a, variants: [x, y], exclusion_group: NAME, traffic: {}, holdout: NAME-q1}}
- {{id: NAME-b, variants: [x, y], exclusion_group: NAME, traffic: {},
   audience: {{app: {{version_gte: 2.10}}}}}}
- {{id: NAME-q1, variants: [held, programme], policy: fixed}}
"""


@pytest.fixture
def apply_manifest(run_command, experiment_id):
    def apply_text(text, *options, exit_code=0):
        output = run_command(
            "apply", "-", *options, stdin=text.replace("NAME", experiment_id), exit_code=exit_code
        )
        return output.replace(experiment_id, "NAME")

    return apply_text


def test_audience_group_and_holdout_are_set_shown_and_cleared(run_command, experiment_id):
    holdout = f"{experiment_id}-q1"
    run_command("create", holdout, "held", "programme", "--policy", "fixed", "--set", "weights=[0, 1]")
    conditions = "country=de, at", "plan!=staff", "total>=50", "total < 99.5", "app:version_gte=2.10"
    options = [f"--audience={condition}" for condition in conditions]
    options += ["--exclusion-group", experiment_id, "--holdout", holdout, "--traffic", "30%"]

    created = run_command("create", experiment_id, "blue", "orange", *options, "--json")

    assert created["audience"] == {
        "country": ["de", "at"],
        "plan": {"not_in": ["staff"]},
        "total": {"gte": 50, "lt": 99.5},
        "app": {"version_gte": "2.10"},
    }
    assert "country is one of de, at; plan is none of staff" in run_command("show", experiment_id)
    assert f"{experiment_id} (free) 70%" in " ".join(run_command("groups").split())
    assert f"is the holdout of 1 experiment: {experiment_id}" in run_command("programme", holdout)
    explanation = run_command("explain", experiment_id, "ann", "--context", "country=DE")
    assert "blue (ineligible)" in explanation
    assert "requires that total is at least 50, and the context has no such attribute" in explanation

    run_command("update", experiment_id, "--audience", "", "--exclusion-group", "", "--holdout", "")
    cleared = run_command("show", experiment_id, "--json")
    assert (cleared["audience"], cleared["exclusion_group"], cleared["holdout"]) == ({}, None, None)


def test_apply_orders_its_requests_by_holdouts_and_shares(apply_manifest, run_command, experiment_id):
    assert "1: holdout: there is no experiment" in apply_manifest(
        "{id: NAME, variants: [a], holdout: NAME-no}", exit_code=1
    )
    refusal = apply_manifest(GROUP_MANIFEST.format(0.6, 0.6), exit_code=1)
    assert "2: traffic: 0.6 is more than the 0.4 that is free" in refusal
    assert "nothing was changed" in refusal

    assert apply_manifest(GROUP_MANIFEST.format(0.2, 0.8)).count("created") == 3
    assert apply_manifest(GROUP_MANIFEST.format(0.8, 0.2)).count(": changed") == 2
    assert apply_manifest(GROUP_MANIFEST.format(0.8, 0.2)).count("unchanged") == 3
    assert run_command("show", f"{experiment_id}-b", "--json")["audience"] == {"app": {"version_gte": "2.10"}}


@pytest.mark.parametrize("state", ["running", "draft"])
def test_apply_changes_a_payload_from_one_to_true(apply_manifest, run_command, experiment_id, state):
    manifest = f"{{id: NAME, state: {state}, variants: [a, {{id: b, payload: PAYLOAD}}]}}"
    apply_manifest(manifest.replace("PAYLOAD", "1"))

    assert "NAME: changed" in apply_manifest(manifest.replace("PAYLOAD", "true"))
    assert run_command("show", experiment_id, "--json")["variants"][1]["payload"] is True


def test_factors_are_created_and_extended_by_options_and_by_apply(apply_manifest, run_command, experiment_id):
    run_command("create", experiment_id, "--factor", 'title=Hi,"Hi, you"', "--factor", "size=12,14")
    manifest = "{id: NAME, factors: {title: [Hi, 'Hi, you'], size: [LEVELS]}}"
    assert "unchanged" in apply_manifest(manifest.replace("LEVELS", "12, 14"))

    run_command("update", experiment_id, "--factor", "size=16")
    output = apply_manifest(manifest.replace("LEVELS", "12, 16, 18"), "--prune")

    assert "retire Hi, you|14" in output
    variants = run_command("show", experiment_id, "--json")["variants"]
    assert [variant["payload"]["size"] for variant in variants if not variant["retired_at"]] == [
        12,
        12,
        16,
        16,
        18,
        18,
    ]
    assert "unchanged" in apply_manifest(manifest.replace("LEVELS", "12, 16, 18"))
