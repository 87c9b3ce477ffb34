import pytest

from tests.support.process import wait_until


def test_new_experiment_is_running_with_default_settings(api):
    name = api.create_experiment()
    experiment = api.request_json("GET", f"/experiments/{name}")

    assert experiment in api.request_json("GET", "/experiments")["experiments"]
    assert (experiment["state"], experiment["policy"]["type"]) == ("running", "thompson")
    assert (experiment["reward"]["type"], experiment["reward"]["window"]) == ("binary", 604800)
    stats = api.get_stats(name)
    assert [(variant["id"], variant["count"], variant["q"]) for variant in stats["variants"]] == [
        ("blue", 0, 0),
        ("orange", 0, 0),
    ]
    assert [variant["weight"] for variant in stats["variants"]] == pytest.approx([0.5, 0.5])
    assert (stats["epsilon"], stats["verdict"]["state"]) == (None, "collecting")
    assert api.post("/experiments", json={"id": name, "variants": ["a", "b"]}).status_code == 409


def test_policy_change_keeps_the_data_and_applies_immediately(api):
    experiment = api.create_experiment()
    rewarded_variant = api.choose(experiment, "u")["variant"]
    api.reward(experiment, unit_id="u")

    policy = {"type": "epsilon_decreasing", "epsilon": 0.5, "decay": 0.5, "min_epsilon": 0.01}
    api.request_json("PATCH", f"/experiments/{experiment}", {"policy": policy})

    stats = api.get_stats(experiment)
    assert stats["epsilon"] == 0.25
    assert {variant["id"]: variant["weight"] for variant in stats["variants"]}[rewarded_variant] == 0.875
    decision = api.choose(experiment, "v")
    assert decision["probability"] == (0.875 if decision["variant"] == rewarded_variant else 0.125)


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"reward": {"type": "amount"}}, "reward.type"),
        ({"reward": {"window": "P1D"}}, "reward.window"),
        ({"reward": {"goal": "signup"}}, "reward.goal"),
        ({"context": {"device": ["mobile"]}}, "context"),
        ({"variants": [{"id": "orange", "payload": 1}]}, "payload of 'orange'"),
    ],
)
def test_incompatible_change_is_rejected_when_decisions_exist(api, change, field):
    unused, used = (api.create_experiment(visibility="server") for _ in range(2))
    api.choose(used, "u")

    assert api.patch(f"/experiments/{unused}", json=change).status_code == 200
    assert api.choose(unused, "u")["reason"] == "assigned"
    response = api.patch(f"/experiments/{used}", json=change)
    assert response.status_code == 409
    assert field in response.json()["detail"]


def test_change_preserves_omitted_settings(embedded):
    api = embedded.api
    name = api.create_experiment(
        ["a", {"id": "b", "payload": 1}], reward={"type": "amount", "window": 60}, traffic=0.9
    )
    api.choose(name)

    changed = api.request_json(
        "PATCH", f"/experiments/{name}", {"reward": {"margin": 0.1}, "variants": ["b", "c"]}
    )

    assert changed["reward"].items() >= {"type": "amount", "window": 60, "margin": 0.1}.items()
    assert [(variant["id"], variant["payload"]) for variant in changed["variants"]] == [
        ("a", None),
        ("b", 1),
        ("c", None),
    ]
    assert changed["traffic"] == 0.9


def test_payload_true_differs_from_1(embedded):
    api = embedded.api
    name = api.create_experiment([{"id": "a", "payload": 1}])
    api.request_json("PATCH", f"/experiments/{name}", {"variants": [{"id": "a", "payload": True}]})

    assert api.choose(name)["payload"] is True
    assert (
        api.patch(f"/experiments/{name}", json={"variants": [{"id": "a", "payload": 1}]}).status_code == 409
    )


def test_added_variant_is_served_immediately(api):
    experiment = api.create_experiment(policy={"type": "fixed", "weights": [1, 1]})
    api.choose(experiment)
    path = f"/experiments/{experiment}/variants"

    assert api.post(path, json={"id": "light/dark green"}).status_code == 201

    assert api.choose(experiment)["probability"] == pytest.approx(1 / 3)
    assert api.post(path, json={"id": "blue"}).status_code == 409
    assert api.delete(f"{path}/blue").status_code == 409
    assert api.delete(f"{path}/absent").status_code == 404
    assert api.delete(f"{path}/light%2Fdark%20green").status_code == 200
    assert api.choose(experiment)["probability"] == 0.5


def test_pause_resume_and_finish_change_the_served_variant(api):
    experiment = api.create_experiment(policy={"type": "fixed", "weights": [0, 1]})
    path = f"/experiments/{experiment}"
    decision = api.choose(experiment, "u")

    def get_served_variants():
        choices = [api.choose(experiment, unit) for unit in ("u", "newcomer")]
        return {(choice["variant"], choice["reason"], choice["decision_id"]) for choice in choices}

    assert (
        api.request_json("POST", f"{path}/pause")["state"]
        == api.request_json("POST", f"{path}/pause")["state"]
        == "paused"
    )
    assert get_served_variants() == {("blue", "paused", None)}
    assert [variant["weight"] for variant in api.get_stats(experiment)["variants"]] == [1, 0]
    api.request_json("POST", f"{path}/resume")
    assert api.choose(experiment, "u") == decision | {"reason": "sticky"}
    assert api.post(f"{path}/finish", json={"winner": "green"}).status_code == 422
    assert api.request_json("POST", f"{path}/finish", {"winner": "orange"})["winner"] == "orange"
    assert get_served_variants() == {("orange", "finished", None)}
    assert api.get_stats(experiment)["verdict"]["summary"].endswith("everyone gets orange.")
    assert api.delete(f"{path}/variants/orange").status_code == 409
    assert api.get_total(experiment, "count") == 1

    changes = api.request_json("GET", f"{path}/changes")["changes"]
    assert [change["action"] for change in changes] == ["finish", "resume", "pause", "create"]
    assert changes[0]["detail"]["winner"] == {"from": None, "to": "orange"}
    assert "BANDITD_ADMIN_KEY" in changes[0]["actor"]


def test_recreated_experiment_starts_empty(service, api):
    name = api.create_experiment(reward={"type": "amount"})
    old_decision_id = api.choose(name, "u")["decision_id"]
    api.reward(name, unit_id="u", value=20, event_id=name)

    assert api.delete(f"/experiments/{name}").status_code == 204
    assert api.post(f"/experiments/{name}/choose").status_code == 404
    api.create_experiment(id=name)

    assert api.get_total(name, "count") == 0
    assert api.reward(name, decision_id=old_decision_id) == "unmatched"
    assert api.choose(name, "u")["reason"] == "assigned"
    wait_until(lambda: not service.execute_sql(f"SELECT 1 FROM decisions WHERE id = '{old_decision_id}'"))
    assert not service.execute_sql(f"SELECT 1 FROM rewards WHERE decision_id = '{old_decision_id}'")
    assert not service.execute_sql(f"SELECT 1 FROM orders WHERE event_id = '{name}'")


def test_rankings_count_once_and_update_the_weights(api):
    experiment = api.create_experiment("abc", reward={"type": "preference"})
    path = f"/experiments/{experiment}/preferences"

    statuses = [
        api.request_json("POST", path, {"ranking": ["c", "a", "b"], "event_id": n % 15})["status"]
        for n in range(20)
    ]

    assert statuses == ["counted"] * 15 + ["duplicate"] * 5
    a, b, c = api.get_stats(experiment)["variants"]
    assert c["q"] > a["q"] > b["q"]
    assert c["weight"] > 0.9
    for ranking in (["a", "a"], ["a", "z"], ["a"]):
        assert api.post(path, json={"ranking": ranking, "event_id": "bad"}).status_code == 422
    response = api.post(
        f"/experiments/{api.create_experiment('ab')}/preferences", json={"ranking": ["a", "b"], "event_id": 1}
    )
    assert "binary" in response.json()["detail"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"id": "a/b"}, "id: "),
        ({"variants": []}, "variants: "),
        ({"variants": ["a", "a"]}, "'a' is listed twice"),
        ({"variants": ["a", {"id": "b", "color": 1}]}, "color: unknown field"),
        ({"policy": {"type": "magic"}}, "thompson"),
        ({"policy": {"type": "epsilon_decreasing", "decay": 1.5}}, "decay"),
        ({"policy": {"type": "fixed", "weights": [1]}}, "one share to each variant"),
        ({"reward": {"window": 0}}, "reward.window"),
        ({"reward": {"window": "a week"}}, "ISO 8601"),
        ({"reward": {"type": "amount", "direction": "minimize"}}, "minimize"),
        ({"reward": {"type": "amount", "source": "browser"}}, "binary"),
        ({"traffic": 10}, "traffic"),
    ],
)
def test_invalid_settings_are_rejected_with_their_cause(embedded, settings, cause):
    response = embedded.api.post("/experiments", json={"id": "refused", "variants": ["a", "b"], **settings})
    assert (response.status_code, response.headers["content-type"]) == (422, "application/problem+json")
    assert cause in response.json()["detail"]
