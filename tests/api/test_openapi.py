"""Valid and invalid requests generated from the OpenAPI schema cause no 500 and no undocumented response."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from tests.support.notification_receiver import NotificationReceiver
from tests.support.service import ADMIN_KEY, LongTimeoutService

CHECKS = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]
MAX_EXAMPLES = 8
MAX_RETRY_EXAMPLES = 80
REWARD_TYPES = ("binary", "amount", "score", "preference")


@pytest.fixture(scope="module")
def fuzz_service(postgres, redis):
    """A service on Postgres, which rejects more values than SQLite."""
    stores = {"database_url": postgres.create_database(), "redis_url": redis.url}
    with NotificationReceiver() as receiver, LongTimeoutService(**stores, **receiver.settings) as server:
        yield server
        assert "Traceback" not in server.log


def create_experiment_with_events(api, reward_type):
    experiment = api.create_experiment(reward={"type": reward_type}, context={"device": ["mobile"]})
    api.choose(experiment, "visitor-42")
    if reward_type != "preference":
        api.reward(experiment, unit_id="visitor-42", value=1)
    return experiment


def fuzz_operation(operation, mode, experiments, names, max_examples=MAX_EXAMPLES):
    """Send generated requests to `operation`, and return the set of response statuses."""
    statuses = set()
    if operation.path.endswith("/preferences"):
        experiments = experiments[::-1]  # The first example is the simplest, and should succeed.

    @settings(
        max_examples=max_examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(operation.as_strategy(generation_mode=mode), st.sampled_from(experiments), st.booleans())
    def send_case(case, experiment, as_generated):
        # Generated names do not exist, and would never get past a 404 or `unmatched`.
        existing_values = {"experiment_id": experiment} | (
            {} if as_generated else names | {"experiments": [experiment]}
        )
        for part in (case.path_parameters, case.body):
            if isinstance(part, dict):
                part.update({name: value for name, value in existing_values.items() if name in part})
        if operation.path == "/refunds" and not as_generated and isinstance(case.body, dict):
            # The schema does not express that a refund needs one of two combinations of fields.
            case.body = {"event_id": case.body.get("event_id"), "refunded_total": 1}
        response = case.call_and_validate(headers={"Authorization": f"Bearer {ADMIN_KEY}"}, checks=CHECKS)
        statuses.add(response.status_code)

    send_case()
    return statuses


def test_every_operation_responds_within_the_schema(fuzz_service):
    schema = schemathesis.openapi.from_dict(fuzz_service.api.get("/openapi.json").json())
    schema.config.update(base_url=fuzz_service.url)
    schema.config.generation.update(with_security_parameters=False)
    experiments = [
        create_experiment_with_events(fuzz_service.api, reward_type) for reward_type in REWARD_TYPES
    ]
    operations = [result.ok() for result in schema.get_all_operations()]
    key_id = fuzz_service.api.request_json("POST", "/keys", {"role": "reader"})["id"]
    names = {"unit_id": "visitor-42", "variant": "orange", "winner": "blue", "key_id": key_id}
    names["ranking"] = ["blue", "orange"]
    names["notification_id"] = fuzz_service.api.request_json("POST", "/notifications/test")["id"]
    unsigned = {"POST /webhooks/stripe", "POST /webhooks/shopify"}
    succeeded = set()

    for operation in sorted(
        operations, key=lambda operation: operation.label == "DELETE /experiments/{experiment_id}"
    ):
        statuses = fuzz_operation(operation, schemathesis.GenerationMode.POSITIVE, experiments, names)
        if min(statuses) >= 300 and operation.label not in unsigned:
            # The seed depends on the source code, and a few examples may all break a rule outside the schema.
            statuses |= fuzz_operation(
                operation, schemathesis.GenerationMode.POSITIVE, experiments, names, MAX_RETRY_EXAMPLES
            )
        if operation.body or operation.query:
            statuses |= fuzz_operation(operation, schemathesis.GenerationMode.NEGATIVE, experiments, names)
        if min(statuses) < 300:
            succeeded.add(operation.label)

    assert {operation.label for operation in operations} - succeeded == unsigned
