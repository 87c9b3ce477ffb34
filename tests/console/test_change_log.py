from tests.console.console_client import get_results_path


def test_change_log_omits_deleted_experiment_with_the_same_id(service):
    api = service.api
    experiment = api.create_experiment()
    api.request_json("POST", f"/experiments/{experiment}/pause")
    api.request_json("DELETE", f"/experiments/{experiment}")
    api.create_experiment(id=experiment)
    changes = api.request_json("GET", f"/experiments/{experiment}/changes")["changes"]
    assert [change["action"] for change in changes] == ["create"]
    assert api.request_json("GET", "/changes?limit=2")["changes"][1]["action"] == "delete"


def test_change_log_shows_shares_as_percentages(admin_client, api):
    experiment = api.create_experiment()
    api.request_json("PATCH", f"/experiments/{experiment}", {"traffic": 0.05, "reward": {"margin": 0.07}})
    text = admin_client.open_page(f"{get_results_path(experiment)}/changes").read_text(".log li")
    assert "reward.margin: 5% → 7% traffic: 100% → 5%" in text


def test_change_log_names_revoked_key_and_its_role(admin_client, api):
    key = api.request_json("POST", "/keys", {"role": "server", "name": "checkout"})
    api.request_json("DELETE", f"/keys/{key['id']}")
    assert "role: server name: checkout" in admin_client.open_page("/console/changes").read_text(".log li")


def test_change_log_shows_corrected_payload_and_guardrail_in_form_units(admin_client, api):
    experiment = api.create_experiment(visibility="server")
    goal = {"id": "error", "type": "binary", "window": 3600, "guardrail": 0.1}
    change = {"variants": [{"id": "orange", "payload": [1]}], "reward": {"other_goals": [goal]}}
    api.request_json("PATCH", f"/experiments/{experiment}", change)
    text = admin_client.open_page(f"{get_results_path(experiment)}/changes").read_text(".log li")
    assert "window=1 hour guardrail=10%" in text
    assert "payload of orange: [1]" in text
