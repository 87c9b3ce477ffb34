"""Audiences, placeholder ids, the spellings of ids and context, and explanations."""

import uuid

import pytest

ORANGE_ONLY = {"type": "fixed", "weights": {"blue": 0, "orange": 1}}
AUDIENCE = {"country": ["de", "at"], "plan": {"not_in": ["staff"]}, "cart_total": {"gte": 50}}
MATCHING = {"country": "DE", "cart_total": 59.9}
PLACEHOLDERS = ["undefined", "null", "None", "NaN", "[object Object]", "  ", str(uuid.UUID(int=0))]


def choose_outcome(api, experiment, unit_id, **fields):
    decision = api.choose(experiment, unit_id, **fields)
    return decision["variant"], decision["reason"]


def explain(api, experiment, unit_id, **fields):
    return api.request_json("POST", f"/experiments/{experiment}/explain", {"unit_id": unit_id, **fields})


def count_decision_rows(service, experiment):
    key = service.get_experiment_key(experiment)
    return service.execute_sql(f"SELECT count(*) FROM decisions WHERE experiment = {key}")[0][0]


def test_audience_enrols_only_matching_units_and_keeps_enrolled_ones(service, api):
    experiment = api.create_experiment(policy=ORANGE_ONLY, audience=AUDIENCE)

    for context in (None, {"country": "de"}, MATCHING | {"plan": "Staff"}, MATCHING | {"country": "fr"}):
        assert choose_outcome(api, experiment, "ann", context=context) == ("blue", "ineligible")
    assert choose_outcome(api, experiment, None) == ("blue", "ineligible")
    assert choose_outcome(api, experiment, "ann", force="orange") == ("orange", "forced")
    assert count_decision_rows(service, experiment) == 0

    assert choose_outcome(api, experiment, "ann", context=MATCHING) == ("orange", "assigned")
    assert choose_outcome(api, experiment, "ann", context={"country": "fr"}) == ("orange", "sticky")

    api.request_json("POST", f"/experiments/{experiment}/finish", {"winner": "orange"})
    assert choose_outcome(api, experiment, "ann", context={"country": "fr"}) == ("blue", "ineligible")
    assert choose_outcome(api, experiment, "bob", context=MATCHING) == ("orange", "finished")

    api.request_json("PATCH", f"/experiments/{experiment}", {"audience": None})
    assert choose_outcome(api, experiment, "bob") == ("orange", "finished")


def test_audience_applies_to_batch_choose_and_ofrep(embedded):
    api = embedded.api
    targeted = api.create_experiment(policy=ORANGE_ONLY, audience=AUDIENCE)
    untargeted = api.create_experiment(policy=ORANGE_ONLY)

    batch = api.request_json("POST", "/choose", {"experiments": [targeted, untargeted], "unit_id": "ann"})
    path = f"/ofrep/v1/evaluate/flags/{targeted}"
    refused = api.request_json("POST", path, {"context": {"targetingKey": "ann"}})
    admitted = api.request_json("POST", path, {"context": {"targetingKey": "ann", **MATCHING}})

    assert [decision["reason"] for decision in batch["decisions"]] == ["ineligible", "assigned"]
    assert (refused["variant"], refused["metadata"]) == ("blue", {"reason": "ineligible"})
    assert (admitted["variant"], admitted["reason"]) == ("orange", "SPLIT")


def test_rewards_of_ineligible_units_raise_no_warning(embedded):
    api = embedded.api
    experiment = api.create_experiment(audience=AUDIENCE)

    assert {api.reward(experiment, unit_id=unit) for unit in range(15)} == {"unmatched"}
    assert api.get_stats(experiment)["health"] == []


def test_unknown_operator_is_refused_and_changes_nothing(embedded):
    api = embedded.api
    experiment = api.create_experiment(audience=AUDIENCE)

    response = api.patch(
        f"/experiments/{experiment}", json={"traffic": 0.5, "audience": {"a": {"like": "x"}}}
    )

    assert response.status_code == 422
    assert "unknown operator 'like'" in response.text
    stored = api.request_json("GET", f"/experiments/{experiment}")
    assert (stored["audience"], stored["traffic"]) == (AUDIENCE, 1)


def test_declared_context_matches_in_any_letter_case_beside_undeclared_values(embedded):
    api = embedded.api
    experiment = api.create_experiment(context={"country": ["de"], "items": ["2"]})

    context = {"country": "DE", "items": 2.0, "cart_total": 19.99, "tags": ["a"], "user": {"age": 3}}
    assert api.choose(experiment, "ann", context=context)["reason"] == "assigned"

    [segment] = api.get_stats(experiment)["context"]["segments"]
    assert segment["context"] == {"country": "de", "items": "2"}


def test_placeholder_id_gets_the_control_unrecorded_and_raises_a_warning(service, api):
    experiment = api.create_experiment(policy=ORANGE_ONLY)

    outcomes = {choose_outcome(api, experiment, unit_id) for unit_id in PLACEHOLDERS}

    assert outcomes == {("blue", "invalid_unit")}
    assert count_decision_rows(service, experiment) == 0
    assert api.reward(experiment, unit_id="undefined") == "unmatched"
    assert "invalid_unit" in [check["code"] for check in api.get_stats(experiment)["health"]]
    assert api.post(f"/experiments/{experiment}/choose", json={"unit_id": ""}).status_code == 422
    assert choose_outcome(api, experiment, "Nan") == ("orange", "assigned")


def test_uuid_is_one_unit_in_any_letter_case(api):
    experiment, unit_id = api.create_experiment(), f"abcdefab{str(uuid.uuid4())[8:]}"

    first, second = api.choose(experiment, unit_id.upper()), api.choose(experiment, unit_id)

    assert (second["reason"], second["decision_id"]) == ("sticky", first["decision_id"])
    assert api.reward(experiment, unit_id=unit_id.title()) == "counted"
    assert [api.choose(experiment, name)["reason"] for name in ("ann", "ANN")] == ["assigned", "assigned"]


@pytest.mark.parametrize(
    "user_agent",
    [
        "okhttp/4.12.0",
        "Dalvik/2.1.0 (Linux; U; Android 14)",
        "Shop/1 CFNetwork/1494 Darwin/23.4.0",
        "Dart/3.3 (dart:io)",
    ],
)
def test_mobile_app_is_enrolled(embedded, user_agent):
    experiment = embedded.api.create_experiment()
    assert embedded.api.choose(experiment, "ann", user_agent=user_agent)["reason"] == "assigned"


def test_fixed_weight_of_zero_stays_zero_when_the_only_weighted_variant_is_retired(embedded):
    api = embedded.api
    experiment = api.create_experiment("abc", policy={"type": "fixed", "weights": [0, 0, 100]})

    api.request_json("DELETE", f"/experiments/{experiment}/variants/c")

    assert [variant["weight"] for variant in api.get_stats(experiment)["variants"]] == [1, 0, 0]
    assert {api.choose(experiment, unit)["variant"] for unit in range(20)} == {"a"}


def test_fixed_weights_may_omit_a_retired_variant(embedded):
    api = embedded.api
    experiment = api.create_experiment("abc", policy={"type": "fixed"})
    api.request_json("DELETE", f"/experiments/{experiment}/variants/b")

    path = f"/experiments/{experiment}"
    api.request_json("PATCH", path, {"policy": {"type": "fixed", "weights": {"a": 30, "c": 70}}})

    assert [variant["weight"] for variant in api.get_stats(experiment)["variants"]] == [0.3, 0, 0.7]
    assert api.patch(path, json={"policy": {"type": "fixed", "weights": {"a": 1, "b": 1}}}).status_code == 422


def test_explanation_predicts_choose_and_records_nothing(service, api):
    holdout = api.create_experiment(policy={"type": "fixed", "weights": [1, 3]})
    experiment = api.create_experiment(
        policy={"type": "fixed"}, audience=AUDIENCE, holdout=holdout, exclusion_group=holdout, traffic=0.6
    )
    requests = [(unit, MATCHING if unit % 4 else {"country": "fr"}) for unit in range(20)] + [("null", {})]

    explanations = [explain(api, experiment, unit, context=context) for unit, context in requests]

    assert count_decision_rows(service, experiment) == count_decision_rows(service, holdout) == 0
    assert api.get_stats(experiment)["health"] == []
    assert [(explanation["variant"], explanation["reason"]) for explanation in explanations] == [
        choose_outcome(api, experiment, unit, context=context) for unit, context in requests
    ]


def test_explanation_names_the_decisive_check(embedded):
    api = embedded.api
    experiment = api.create_experiment(policy=ORANGE_ONLY, audience=AUDIENCE)
    decision = api.choose(experiment, "ann", context=MATCHING)

    refused = explain(api, experiment, "bob", context=MATCHING | {"cart_total": 19.99})
    enrolled = explain(api, experiment, "ann")

    assert [step["check"] for step in refused["steps"]] == [
        "state",
        "crawler",
        "unit_id",
        "decision",
        "audience",
    ]
    assert refused["summary"] == (
        "The unit gets blue. The audience requires that cart_total is at least 50, and the context has 19.99."
    )
    assert (enrolled["steps"][-1]["check"], enrolled["decision_id"]) == ("decision", decision["decision_id"])
