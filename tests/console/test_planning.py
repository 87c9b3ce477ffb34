import pytest

from tests.console.console_client import get_results_path

PLAN_FIELDS = {"daily_visitors": "10 000", "base_rate": "3%", "lift": "+12"}


def request_plan(client, inputs):
    page = client.open_page("/console/new")
    fields = {field["name"]: field["value"] for field in page.select("main input:not([type=radio])")}
    fields |= {"policy": "thompson", "reward.type": "binary"} | PLAN_FIELDS | inputs
    return client.post("/console/new/plan", data=fields).raise_for_status().text


def test_plan_uses_the_traffic_variants_window_and_policy_of_the_form(admin_client, api):
    inputs = {f"variants.{index}.id": name for index, name in enumerate("abc")}
    inputs |= {"traffic": "50", "reward.window": "1 day", "policy.thompson.control_share": "40"}
    body = {"daily_visitors": 5000, "base_rate": 0.03, "lift": 0.12, "variant_count": 3, "window": "P1D"}
    plan = api.request_json("POST", "/plan", body | {"policy": {"type": "thompson", "control_share": 0.4}})
    assert request_plan(admin_client, inputs) == plan["summary"]
    assert f"about {round(plan['days'])} days" in plan["summary"]


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ({"lift": ""}, "Fill in all three"),
        ({"lift": "much"}, "Expected lift: Enter a percentage"),
        ({"base_rate": "0"}, "Conversion rate: Enter a percentage above 0"),
        ({"daily_visitors": "0"}, "Visitors a day: This should be greater than 0"),
        ({"traffic": "0"}, "Traffic: No visitor"),
        ({"daily_visitors": "5"}, "A verdict would take over 365 days"),
        ({"policy": "ucb"}, "reserves no traffic"),
        ({"reward.type": "amount"}, "This estimate is for conversions"),
    ],
)
def test_plan_states_why_there_is_no_estimate(admin_client, inputs, expected):
    assert expected in request_plan(admin_client, inputs)


def test_control_share_is_edited_as_a_percentage(admin_client, api):
    experiment, field = api.create_experiment(), "policy.thompson.control_share"
    path = f"{get_results_path(experiment)}/settings"
    assert admin_client.open_page(path).get_field_value(field) == "25"
    errors = admin_client.submit_form(path, "Save changes", {field: "60"}).get_field_errors()
    assert errors == {field: "Enter a percentage from 0 to 50."}
    page = admin_client.submit_form(path, "Save changes", {field: "12.5%"})
    assert api.request_json("GET", f"/experiments/{experiment}")["policy"]["control_share"] == 0.125
    assert "policy.control_share: 25% → 12.5%" in page.read_text("#changes")
