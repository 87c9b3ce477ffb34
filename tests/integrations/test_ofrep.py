import pytest
from openfeature import api as openfeature
from openfeature.contrib.provider.ofrep import OFREPProvider
from openfeature.evaluation_context import EvaluationContext

from tests.integrations.flags import create_flag
from tests.integrations.node import run_node_script
from tests.support.process import wait_until

FLAGS_PATH = "/ofrep/v1/evaluate/flags"
VISITOR = EvaluationContext("visitor-42")


@pytest.fixture
def api(embedded):
    return embedded.api


@pytest.fixture(scope="module")
def flag_client(embedded):
    """The unmodified OpenFeature Python client."""
    headers = {"authorization": f"Bearer {embedded.api.create_key('server')}"}
    provider = OFREPProvider(embedded.url, headers_factory=lambda: headers)
    with provider.session:
        openfeature.set_provider_and_wait(provider)
        yield openfeature.get_client()
        openfeature.shutdown()


def evaluate_flags(api, **context):
    return {flag["key"]: flag for flag in api.request_json("POST", FLAGS_PATH, {"context": context})["flags"]}


def is_enrolled(api, experiment, unit):
    return api.choose(experiment, unit, record=False)["decision_id"] is not None


def test_flag_is_the_units_decision_and_can_be_rewarded(api, flag_client):
    experiment = api.create_experiment()
    first, repeated = (flag_client.get_string_details(experiment, "none", VISITOR) for _ in range(2))
    chosen = api.choose(experiment, "visitor-42")
    assert (first.value, first.variant, first.reason) == (chosen["variant"], chosen["variant"], "SPLIT")
    assert repeated == first
    assert first.flag_metadata == {"decision_id": chosen["decision_id"], "probability": 0.5}
    assert api.reward(experiment, decision_id=first.flag_metadata["decision_id"]) == "counted"


@pytest.mark.parametrize(
    ("kind", "payloads", "default", "expected"),
    [
        ("string", [None, None], "default", "b"),
        ("string", ["Buy", ""], "default", ""),
        ("boolean", [True, False], True, False),
        ("integer", [5, 0], 9, 0),
        ("float", [0.5, 2], 9.0, 2.0),
        ("object", [{}, {"color": "#f60"}], {}, {"color": "#f60"}),
        ("object", [[], [1, 2]], [], [1, 2]),
        ("string", ["Buy", None], "default", "default"),
        ("integer", [5, None], 9, 9),
    ],
)
def test_flag_value_has_the_type_of_the_payloads(api, flag_client, kind, payloads, default, expected):
    details = getattr(flag_client, f"get_{kind}_details")(create_flag(api, payloads, "b"), default, VISITOR)
    assert (details.error_code, details.variant, details.value) == (None, "b", expected)


def test_added_variant_changes_no_other_value(api, flag_client):
    experiment = create_flag(api, [None, None], "b", visibility="server")
    assert flag_client.get_string_value(experiment, "default", VISITOR) == "b"
    api.request_json("POST", f"/experiments/{experiment}/variants", {"id": "c", "payload": "Buy"})
    assert flag_client.get_string_value(experiment, "default", VISITOR) == "b"


def test_unrecorded_flag_states_its_reason(api, flag_client):
    def evaluate_flag(context=VISITOR):
        details = flag_client.get_string_details(experiment, "default", context)
        return details.value, details.reason, details.flag_metadata

    experiment = api.create_experiment(traffic=0)
    assert evaluate_flag() == ("blue", "STATIC", {"reason": "excluded"})
    crawler = EvaluationContext("visitor-42", {"userAgent": "Googlebot/2.1"})
    assert evaluate_flag(crawler) == ("blue", "TARGETING_MATCH", {"reason": "bot"})
    api.request_json("POST", f"/experiments/{experiment}/pause")
    assert evaluate_flag() == ("blue", "DISABLED", {"reason": "paused"})
    api.request_json("POST", f"/experiments/{experiment}/finish", {"winner": "orange"})
    assert evaluate_flag() == ("orange", "STATIC", {"reason": "finished"})


def test_provider_parses_each_error(api, flag_client):
    experiment = api.create_experiment()
    for flag, context, code, cause in [
        ("missing", VISITOR, "FLAG_NOT_FOUND", "no experiment 'missing'"),
        (experiment, None, "TARGETING_KEY_MISSING", "targetingKey"),
        (experiment, EvaluationContext("x" * 300), "INVALID_CONTEXT", "context.targetingKey"),
    ]:
        details = flag_client.get_string_details(flag, "default", context)
        assert (details.value, details.error_code) == ("default", code)
        assert cause in details.error_message


def test_errors_use_the_ofrep_format(api, embedded):
    experiment = api.create_experiment()
    for path in (FLAGS_PATH, f"{FLAGS_PATH}/{experiment}"):
        for body, code in {
            "{": "PARSE_ERROR",
            "[]": "INVALID_CONTEXT",
            '{"context": 5}': "INVALID_CONTEXT",
        }.items():
            response = api.post(path, content=body)
            assert (response.status_code, response.json()["errorCode"]) == (400, code)
            assert response.json().get("key") == (None if path == FLAGS_PATH else experiment)
        assert embedded.create_client(None).post(path).status_code == 401
        assert embedded.create_client(api.create_key("reader")).post(path).status_code == 403
    response = api.post(f"{FLAGS_PATH}/team%2Fbutton", json={"context": {"targetingKey": "v"}})
    assert response.status_code == 404
    assert (response.json()["key"], response.json()["errorCode"]) == ("team/button", "FLAG_NOT_FOUND")


def test_declared_attributes_are_used_and_others_are_ignored(api, flag_client):
    experiment = api.create_experiment(context={"device": ["mobile"], "member": ["true"]})
    attributes = {"device": "mobile", "member": True, "cart": {"items": [1]}, "ratio": 1.5}
    assert (
        flag_client.get_string_details(experiment, "", EvaluationContext("v", attributes)).reason == "SPLIT"
    )
    evaluate_flags(api, targetingKey="w", experiments=[experiment], **attributes)
    wait_until(lambda: api.get_stats(experiment)["count"] == 2)
    [segment] = api.get_stats(experiment)["context"]["segments"]
    assert segment["context"] == {"device": "mobile", "member": "true"}


def test_bulk_evaluation_enrols_only_in_named_experiments(api):
    named, other = create_flag(api, [None, None], "b"), create_flag(api, [None, None], "b")
    assert evaluate_flags(api, targetingKey="v")[named]["variant"] == "a"
    assert not is_enrolled(api, named, "v")
    results = evaluate_flags(api, targetingKey="v", experiments=f"{named}, missing")
    assert list(results) == [named, "missing"]
    assert (results[named]["variant"], results["missing"]["errorCode"]) == ("b", "FLAG_NOT_FOUND")
    results = evaluate_flags(api, targetingKey="v")
    assert (results[named]["variant"], results[other]["variant"]) == ("b", "a")
    assert not is_enrolled(api, other, "v")
    assert api.post(FLAGS_PATH, json={"context": {"experiments": ["a"] * 101}}).status_code == 400


def test_etag_changes_with_the_response(api):
    experiment = api.create_experiment()
    body = {"context": {"targetingKey": "v", "experiments": [experiment]}}
    etag = api.post(FLAGS_PATH, json=body).headers["etag"]
    unchanged = api.post(FLAGS_PATH, json=body, headers={"if-none-match": f"W/{etag}"})
    assert (unchanged.status_code, unchanged.content) == (304, b"")
    api.request_json("POST", f"/experiments/{experiment}/pause")
    assert api.post(FLAGS_PATH, json=body, headers={"if-none-match": etag}).status_code == 200


@pytest.mark.parametrize("payload", [12.5, "large", True])
def test_variant_is_refused_when_it_would_change_the_flags_type(api, payload):
    experiment = create_flag(api, [10, 20], "b")
    response = api.post(f"/experiments/{experiment}/variants", json={"id": "c", "payload": payload})
    assert response.status_code == 422
    assert "the others are of type integer" in response.json()["detail"]


def test_integer_flag_becomes_a_float_flag_when_its_payloads_are_rewritten(api, flag_client):
    experiment = create_flag(api, [10, 20], "b")
    assert flag_client.get_integer_value(experiment, 0, VISITOR) == 20
    variants = [{"id": "a", "payload": 10.0}, {"id": "b", "payload": 20.0}, {"id": "c", "payload": 12.5}]
    api.request_json("PATCH", f"/experiments/{experiment}", {"variants": variants})
    assert flag_client.get_float_value(experiment, 0.0, VISITOR) == 20


def test_flag_values_are_variant_ids_when_payloads_have_no_common_type(api, flag_client):
    mixed = create_flag(api, ["Buy", {"size": 2}], "b")
    extended = create_flag(api, [None, None], "b", visibility="server")
    api.request_json("POST", f"/experiments/{extended}/variants", {"id": "c", "payload": {"size": 2}})
    api.request_json("POST", f"/experiments/{extended}/finish", {"winner": "c"})
    assert [flag_client.get_string_value(flag, "", VISITOR) for flag in (mixed, extended)] == ["b", "c"]


@pytest.mark.parametrize(
    ("user_agent", "payloads", "expected_reason"),
    [
        ("node", [None, 20], "SPLIT"),
        ("node", [None, "Buy now"], "SPLIT"),
        ("node", [None, [1]], "SPLIT"),
        ("Go-http-client/1.1", [None, {"size": 2}], "DISABLED"),
    ],
)
def test_control_without_payload_has_no_invented_value(api, user_agent, payloads, expected_reason):
    path, body = (
        f"{FLAGS_PATH}/{create_flag(api, payloads, 'a')}",
        {"context": {"targetingKey": "visitor-42"}},
    )
    flag = api.post(path, json=body, headers={"user-agent": user_agent}).json()
    assert ("value" in flag, flag["variant"], flag["reason"]) == (False, "a", expected_reason)


def test_node_provider_reads_control_without_payload(api, embedded):
    cases = [
        ("Object", {"color": "#f60"}, {"color": "blue"}, {}, {}),
        ("Boolean", True, False, {}, False),
        ("Number", 20, 10, {"defaultValue": 10}, 10),
    ]
    evaluations = [
        (kind, create_flag(api, [None, payload], "a"), default, context)
        for kind, payload, default, context, _ in cases
    ]
    evaluations.append(("String", "team/button", "default", {}))
    options = {"baseUrl": embedded.url, "key": api.create_key("server"), "evaluations": evaluations}
    assert run_node_script("evaluate_flags.js", options) == [
        *([None, "a", expected] for *_, expected in cases),
        ["FLAG_NOT_FOUND", None, "default"],
    ]
