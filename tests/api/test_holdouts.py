import pytest

ORANGE_ONLY = {"type": "fixed", "weights": {"blue": 0, "orange": 1}}


def create_holdout(api, **settings):
    return api.create_experiment(["held", "programme"], policy={"type": "fixed"}, **settings)


def set_holdout_weights(api, holdout, weights):
    api.request_json("PATCH", f"/experiments/{holdout}", {"policy": {"type": "fixed", "weights": weights}})


def choose_outcome(api, experiment, unit_id, **fields):
    decision = api.choose(experiment, unit_id, **fields)
    return decision["variant"], decision["reason"]


@pytest.fixture
def programme(api):
    """A holdout and an experiment under it, in which `ann` is held out and `bob` takes part."""
    holdout = create_holdout(api)
    experiment = api.create_experiment(policy=ORANGE_ONLY, holdout=holdout)
    set_holdout_weights(api, holdout, [1, 0])
    assert choose_outcome(api, experiment, "ann") == ("blue", "holdout")
    set_holdout_weights(api, holdout, [0, 1])
    assert choose_outcome(api, experiment, "bob") == ("orange", "assigned")
    return holdout, experiment


def test_held_out_unit_gets_the_control_also_after_finish(api, programme):
    holdout, experiment = programme
    assert choose_outcome(api, experiment, "ann") == ("blue", "holdout")
    assert api.get_stats(experiment)["count"] == 1

    api.request_json("POST", f"/experiments/{experiment}/finish", {"winner": "orange"})

    assert choose_outcome(api, experiment, "ann") == ("blue", "holdout")
    assert choose_outcome(api, experiment, "cat") == ("orange", "finished")
    assert choose_outcome(api, experiment, "undefined") == ("orange", "finished")
    assert [variant["count"] for variant in api.get_stats(holdout)["variants"]] == [1, 2]


def test_holdout_keeps_its_units_while_paused_and_releases_them_when_finished(api, programme):
    holdout, experiment = programme

    api.request_json("POST", f"/experiments/{holdout}/pause")
    assert choose_outcome(api, experiment, "ann") == ("blue", "holdout")
    assert choose_outcome(api, experiment, "cat") == ("orange", "assigned")

    api.request_json("POST", f"/experiments/{holdout}/finish", {"winner": "held"})
    assert choose_outcome(api, experiment, "ann") == ("orange", "assigned")
    assert api.get_stats(holdout)["count"] == 2


def test_unit_is_counted_once_in_a_holdout_that_a_batch_needs_several_times(api):
    outer = create_holdout(api)
    inner = create_holdout(api, holdout=outer)
    first, second = (api.create_experiment(holdout=inner) for _ in range(2))

    for unit_id in (None, *range(15)):
        body = {"experiments": [first, outer, second, inner], "unit_id": unit_id}
        decisions = api.request_json("POST", "/choose", body)["decisions"]

        expected_reason = "holdout" if decisions[3]["variant"] == "held" else "assigned"
        assert decisions[0]["reason"] == decisions[2]["reason"] == expected_reason
        assert (decisions[3]["reason"] == "holdout") == (decisions[1]["variant"] == "held")
    assert api.get_stats(outer)["count"] == 16


def test_invalid_holdout_is_refused_by_name(api):
    outer = create_holdout(api, exclusion_group=f"holdouts-{id(api)}", traffic=0)
    inner = create_holdout(api, holdout=outer)
    adaptive = api.create_experiment()

    for method, experiment, body, status, message in (
        ("PATCH", outer, {"holdout": inner}, 422, f"cycle: {outer} -> {inner} -> {outer}"),
        ("PATCH", outer, {"holdout": outer}, 422, f"cycle: {outer} -> {outer}"),
        ("PATCH", outer, {"holdout": "missing"}, 422, "there is no experiment 'missing'"),
        ("PATCH", outer, {"holdout": adaptive}, 422, f"policy fixed, and {adaptive} has thompson"),
        ("PATCH", outer, {"policy": {"type": "ucb"}}, 409, f"{outer} is the holdout of {inner}"),
        ("PATCH", inner, {"exclusion_group": f"holdouts-{id(api)}"}, 422, "share all units"),
        ("DELETE", outer, None, 409, f"{outer} is the holdout of {inner}"),
    ):
        response = api.request(method, f"/experiments/{experiment}", json=body)
        assert (response.status_code, message in response.json()["detail"]) == (status, True), response.text

    assert api.request_json("GET", f"/experiments/{outer}")["holdout"] is None
    api.request_json("PATCH", f"/experiments/{inner}", {"holdout": None})
    api.request_json("DELETE", f"/experiments/{outer}")
