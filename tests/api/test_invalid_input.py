"""Each error response names its cause, and an invalid request does not affect concurrent requests."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

CHOOSE, REWARD = "/experiments/{}/choose", "/experiments/{}/reward"
EXPERIMENT_TEMPLATE = '{"id": "never", "variants": ["a", %s]}'
INVALID_REQUESTS = [
    *(
        (path, body, 400, "not valid JSON")
        for path in (CHOOSE, REWARD, "/experiments", "/units/erase")
        for body in ('{"unit_id": ', "{'unit_id': 1}", "{} {}", b'{"unit_id": "\xff"}', "{}".encode("utf-16"))
    ),
    (CHOOSE, '{"unit_id": "\\ud800"}', 400, "not valid JSON"),
    ("/experiments", EXPERIMENT_TEMPLATE % '"\\udfff"', 400, "not valid JSON"),
    (CHOOSE, "[" * 100_000, 400, "recursion limit"),
    ("/experiments", '{"a":' * 100_000, 400, "recursion limit"),
    (CHOOSE, '{"unit_id": %s}' % ("9" * 5000), 400, "out of range"),
    (CHOOSE, "[]", 422, "object"),
    (CHOOSE, "null", 422, "object"),
    *(
        (path, f'{{"unit_id": {unit}}}', 422, "unit_id")
        for path in (CHOOSE, REWARD, "/rewards", "/units/erase")
        for unit in ("true", "1.5", "[]", "{}", '""', '"a\\u0000b"', "NaN", json.dumps("x" * 257))
    ),
    (CHOOSE, '{"unit_id": ""}', 422, "unit_id: Text should not be empty or contain NUL"),
    (CHOOSE, '{"force": "a\\t"}', 422, "force: Text should not be empty or have control codes"),
    (CHOOSE, '{"unitId": "u"}', 422, "unitId: unknown field"),
    (CHOOSE, '{"a\\u0000": 1}', 422, "unknown field"),
    (CHOOSE, '{"record": "no"}', 422, "record"),
    (CHOOSE, '{"context": ["device"]}', 422, "context"),
    (CHOOSE, '{"force": "absent"}', 422, "absent"),
    (CHOOSE, " " * 2_100_000, 413, "bytes at most"),
    (REWARD, "{}", 422, "decision_id or a unit_id"),
    (REWARD, '{"decision_id": "\\u0000"}', 422, "decision_id"),
    *(
        (REWARD, f'{{"unit_id": "u", "value": {value}}}', 422, "value")
        for value in ("NaN", "Infinity", "-Infinity", "1e999", "1e300", "-1", '"five"', "true", "null")
    ),
    *(
        (REWARD, json.dumps({"unit_id": "u", "value": 1, field: value}), 422, field)
        for field, value in (
            ("event_id", "\0"),
            ("goal", "a\0"),
            ("currency", "euro"),
            ("occurred_at", "yesterday"),
            ("occurred_at", "2020-01-01T00:00:00"),
            ("occurred_at", "9999-12-31T23:59:59-23:00"),
        )
    ),
    ("/refunds", '{"event_id": "o", "refunded_total": NaN}', 422, "refunded_total"),
    ("/refunds", '{"event_id": "o"}', 422, "refunded_total"),
    ("/rewards/batch", '{"events": {}}', 422, "events"),
    ("/experiments", "", 422, "body"),
    ("/experiments", EXPERIMENT_TEMPLATE % '{"id": "b", "payload": NaN}', 422, "payload"),
    ("/experiments", EXPERIMENT_TEMPLATE % '"\\u0000"', 422, "variants.1"),
    ("/experiments", '{"id": "never", "variants": ["a"], "traffic": NaN}', 422, "traffic"),
    ("/keys", '{"role": "root"}', 422, "role"),
    ("/experiments/absent/choose", "{}", 404, "absent"),
]


def test_invalid_requests_name_their_cause_and_do_not_affect_valid_ones(service, api):
    experiment = api.create_experiment(reward={"type": "amount"})

    def send_invalid_then_valid(index):
        path, body, status, cause = INVALID_REQUESTS[index]
        response = api.post(path.format(experiment), content=body)
        assert response.headers["content-type"] == "application/problem+json", (path, body[:80])
        assert (response.status_code, cause in response.json()["detail"]) == (status, True), (
            body[:80],
            response.text,
        )
        if api.choose(experiment, index)["reason"] == "degraded":
            return 0
        assert api.reward(experiment, unit_id=index, value=1) == "counted"
        return 1

    with ThreadPoolExecutor(8) as pool:
        reward_count = sum(pool.map(send_invalid_then_valid, range(len(INVALID_REQUESTS))))
    assert api.get_total(experiment, "reward_sum") == reward_count > len(INVALID_REQUESTS) / 2


def test_batch_keeps_valid_events_when_others_are_invalid(api):
    experiment = api.create_experiment(reward={"type": "amount"})
    api.choose(experiment, "u")
    valid_event = {"experiment": experiment, "unit_id": "u", "value": 1}
    invalid_fields = [{"value": float("nan")}, {"event_id": "\0"}, {"unit_id": "x" * 257}, {"colour": 1}]
    events = [*(valid_event | fields for fields in invalid_fields), None, 7, valid_event]

    results = api.post("/rewards/batch", content=json.dumps({"events": events})).json()["results"]

    assert [result["status"] for result in results] == ["rejected"] * 6 + ["counted"]
    assert [result["detail"].partition(":")[0] for result in results[:4]] == [
        next(iter(fields)) for fields in invalid_fields
    ]


def test_unusual_valid_text_is_stored_unchanged(api):
    experiment = api.create_experiment(reward={"type": "amount"})
    texts = ["😀" * 256, "'; DROP TABLE decisions; --", '{"a",NULL}\\', "NULL", "%s $1 :x ?", " ", "\n\uffff"]
    for text in texts:
        unit_id = f"{text}."[-256:]  # Some of the texts alone are placeholders, which are not enrolled.
        event = {"unit_id": unit_id, "event_id": text, "value": 1}
        api.choose(experiment, unit_id)
        assert [api.reward(experiment, **event) for _ in range(2)] == ["counted", "duplicate"]
    assert (
        api.reward(experiment, unit_id=" .", value=1, occurred_at="0001-01-01T00:00:00+23:00") == "unmatched"
    )
    assert api.get_total(experiment, "conversions") == len(texts)


@pytest.mark.parametrize(
    "name", ["%00", "%ff%fe", "%ed%a0%80", "a%2Fb", "%2e%2e", "a%0a", "x" * 5000], ids=len
)
def test_unusual_path_parameter_returns_404(api, name):
    for route in (
        "POST /experiments/{}/choose",
        "GET /experiments/{}/stats",
        "GET /experiments/{}/export/decisions.csv",
        "DELETE /experiments/{}",
        "DELETE /keys/{}",
        "GET /{}",
    ):
        response = api.request(*route.format(name).split())
        assert (response.status_code, response.json()["status"]) == (404, 404), route


def test_path_with_trailing_newline_does_not_match_the_id(embedded):
    experiment = embedded.api.create_experiment()
    embedded.api.choose(experiment, experiment)
    assert embedded.api.delete(f"/units/{experiment}%0a").status_code == 404
    assert embedded.api.choose(experiment, experiment)["reason"] == "sticky"


def test_wrong_method_and_invalid_query_name_their_cause(embedded):
    wrong_method, invalid_query = embedded.api.get("/choose"), embedded.api.get("/changes?limit=many")
    assert (wrong_method.status_code, wrong_method.headers["allow"]) == (405, "POST")
    assert (invalid_query.status_code, invalid_query.json()["detail"].partition(":")[0]) == (422, "limit")
