import secrets

import pytest

from tests.console.console_client import ADVERSARIAL_NAMES, HtmlPage, get_results_path
from tests.support.process import wait_until


def create_experiment(admin_client, inputs):
    fields = {
        "id": f"form-{secrets.token_hex(4)}",
        "variants.0.id": "blue",
        "variants.1.id": "orange",
    } | inputs
    return fields["id"], admin_client.submit_form("/console/new", "Create and start", fields)


def get_settings(api, experiment):
    definition = api.request_json("GET", f"/experiments/{experiment}")
    variants = [(variant["id"], variant["payload"]) for variant in definition["variants"]]
    return definition | {"id": None, "created_at": None, "variants": variants}


def save_settings(admin_client, experiment, inputs=None):
    return admin_client.submit_form(f"{get_results_path(experiment)}/settings", "Save changes", inputs)


def test_creation_form_defaults_match_api_defaults(admin_client, api):
    experiment, page = create_experiment(admin_client, {})
    assert page.read_text("h1") == experiment
    assert get_settings(api, experiment) == get_settings(api, api.create_experiment())


def test_creation_form_parses_informal_input_formats(admin_client, api):
    inputs = {
        "description": "Two\r\nlines",
        "traffic": " 12,5 % ",
        "variants.2.id": "",
        "variants.3.id": " grün ",
        "variants.3.payload": '{"color": "#0a0"}',
        "reward.type": "amount",
        "reward.window": "1.5 Days",
        "reward.currency": "eur",
        "reward.source": "browser",
        "reward.margin": "7",
        "goals.0.id": "sign-up",
        "goals.0.type": "name",
        "goals.1.id": "",
        "goals.2.id": "error",
        "goals.2.direction": "minimize",
        "goals.2.window": "1 hour",
        "goals.2.guardrail": "10%",
        "policy.thompson.horizon": "100,000",
        "policy.thompson.half_life": "2w",
        "context.0.name": "city",
        "context.0.values": 'Berlin, "Washington, DC"\tParis\t"a;b"',
    }
    expected = api.create_experiment(
        ["blue", "orange", {"id": "grün", "payload": {"color": "#0a0"}}],
        description="Two\nlines",
        traffic=0.125,
        reward={
            "type": "amount",
            "window": "PT36H",
            "currency": "EUR",
            "margin": 0.07,
            "other_goals": [
                "sign-up",
                {"id": "error", "direction": "minimize", "window": 3600, "guardrail": 0.1},
            ],
        },
        policy={"type": "thompson", "horizon": 100_000, "half_life": "P14D"},
        context={"city": ["Berlin", "Washington, DC", "Paris", "a;b"]},
    )
    assert get_settings(api, create_experiment(admin_client, inputs)[0]) == get_settings(api, expected)

    assert "Nothing was changed" in save_settings(admin_client, expected).read_text(".toasts")
    assert [
        change["action"] for change in api.request_json("GET", f"/experiments/{expected}/changes")["changes"]
    ] == ["create"]


@pytest.mark.parametrize(
    ("inputs", "field", "expected_message"),
    [
        ({"id": "two words"}, "id", "no spaces"),
        ({"id": "x" * 101}, "id", "at most 100"),
        ({"traffic": "150"}, "traffic", "0 to 100"),
        ({"variants.1.id": "blue"}, "variants", "listed twice"),
        ({"variants.1.id": "a\x00b"}, "variants.1.id", "control characters"),
        ({"variants.1.payload": "{color: red}"}, "variants.1.payload", "not JSON"),
        ({"variants.1.payload": "[" * 40 + "]" * 40}, "variants.1.payload", "levels deep"),
        ({"reward.window": "7"}, "reward.window", "Add a unit"),
        ({"reward.window": "9999 weeks"}, "reward.window", "Enter at most 522 weeks."),
        ({"reward.window": "0 days"}, "reward.window", "at least 1 second"),
        ({"variants.1.id": ""}, "variants", "at least two variants"),
        ({"policy": "ppo", "policy.ppo.epochs": "1.5"}, "policy.ppo.epochs", "Enter a whole number."),
        ({"reward.window": "5 ms"}, "reward.window", "duration"),
        ({"reward.window": "1 month"}, "reward.window", "one unit: seconds"),
        ({"goals.0.id": "error", "goals.0.guardrail": "10"}, "goals.0.id", "its own window"),
        ({"goals.0.id": "error", "goals.0.window": "soon"}, "goals.0.window", "a number and one unit"),
        ({"goals.0.id": "error", "goals.1.id": "error"}, "goals.1.id", "listed twice"),
        ({"context.0.name": "city", "context.0.values": "a; b"}, "context.0.values", "commas between"),
        ({"reward.type": "amount", "reward.currency": "€"}, "reward.currency", "three letters"),
        (
            {"policy": "epsilon_decreasing", "policy.epsilon_decreasing.decay": "nan"},
            "policy.epsilon_decreasing.decay",
            "finite",
        ),
        ({"policy": "fixed", "policy.fixed.weights": "1, 2, 3"}, "policy", "one share to each"),
        (
            {"policy": "fixed", "policy.fixed.weights": "1, -2"},
            "policy.fixed.weights",
            "greater than or equal to 0",
        ),
        ({"policy": "ucb", "reward.type": "preference"}, "policy", "cannot serve"),
        ({"context.0.name": "device"}, "context.0.values", "1 to 50 values"),
        ({"context.0.name": "a b", "context.0.values": "x"}, "context.0.name", "no spaces"),
        (
            {f"context.{n}.{part}": f"a{n}" for n in range(7) for part in ("name", "values")},
            "context",
            "at most 6",
        ),
    ],
)
def test_creation_form_shows_field_error_and_preserves_input_when_invalid(
    admin_client, api, inputs, field, expected_message
):
    changes_before = api.request_json("GET", "/changes?limit=1")
    _, page = create_experiment(admin_client, inputs | {"description": ADVERSARIAL_NAMES[1]})
    assert (page.status, list(page.get_field_errors())) == (422, [field])
    assert expected_message in page.get_field_errors()[field]
    assert page.read_text("textarea") == ADVERSARIAL_NAMES[1]
    for name, text in inputs.items():
        assert page.select_one(f'[name="{name}"]:is([checked], :not([type=radio]))')["value"] == text
    assert api.request_json("GET", "/changes?limit=1") == changes_before


def test_creation_form_reports_all_field_errors_and_duplicate_id(admin_client, api):
    inputs = {
        "id": "",
        "traffic": "x",
        "variants.0.payload": "x",
        "reward.window": "soon",
        "context.0.values": "x",
    }
    assert set(create_experiment(admin_client, inputs)[1].get_field_errors()) == set(inputs) - {
        "context.0.values"
    } | {"context.0.name"}
    assert (
        "already exists"
        in create_experiment(admin_client, {"id": api.create_experiment()})[1].get_field_errors()["id"]
    )


def test_form_is_rejected_when_it_has_too_many_fields(admin_client):
    page = HtmlPage.from_response(admin_client.post("/console/new", content="a=1&" * 2000))
    assert (page.status, "1000 fields" in page.read_text()) == (413, True)


def test_policy_form_offers_every_api_policy_and_parameter(admin_client, api):
    experiment = api.create_experiment()
    schemas = api.request_json("GET", "/openapi.json")["components"]["schemas"]
    page = admin_client.open_page(f"{get_results_path(experiment)}/settings")
    for name in schemas["NewExperiment"]["properties"]["policy"]["discriminator"]["mapping"]:
        expected = api.request_json("PATCH", f"/experiments/{experiment}", {"policy": {"type": name}})[
            "policy"
        ]
        fields = {field["name"]: field["value"] for field in page.select(f'[name^="policy.{name}."]')}
        assert set(fields) == {f"policy.{name}.{parameter}" for parameter in expected if parameter != "type"}
        form = {
            "token": page.get_field_value("token"),
            "policy": page.select_one(f"[name=policy][value={name}]")["value"],
        }
        assert (
            admin_client.post(
                f"{get_results_path(experiment)}/settings", data=form | fields, follow_redirects=False
            ).status_code
            == 303
        )
        assert get_settings(api, experiment)["policy"] == expected


@pytest.mark.parametrize(
    ("name", "parameter", "text", "value"),
    [
        ("ppo", "epochs", "8", 8),
        ("epsilon_greedy", "epsilon", "0,5", 0.5),
        ("epsilon_greedy", "epsilon", "7 %", 0.07),
        ("epsilon_decreasing", "decay", "0,999", 0.999),
        ("thompson", "half_life", "1,5 days", 129_600),
        ("thompson", "horizon", "28 days", "P28D"),
        ("thompson", "half_life", "36 hrs", 129_600),
        ("thompson", "half_life", "p2d", 172_800),
        ("fixed", "weights", "70%, 30%", [70, 30]),
        ("fixed", "weights", '{"blue": 1, "orange": 3}', {"blue": 1, "orange": 3}),
    ],
)
def test_policy_parameter_survives_form_round_trip(admin_client, api, name, parameter, text, value):
    experiment = api.create_experiment()
    for inputs in ({"policy": name, f"policy.{name}.{parameter}": text}, {}):
        assert save_settings(admin_client, experiment, inputs).status == 200
        assert get_settings(api, experiment)["policy"][parameter] == value


def test_reward_form_locks_only_incompatible_settings_when_decisions_exist(admin_client, api):
    experiment = api.create_experiment(reward={"type": "score", "direction": "minimize", "window": 90})
    api.choose(experiment)
    wait_until(
        lambda: admin_client.open_page(f"{get_results_path(experiment)}/settings").select(
            "[name='reward.window'][disabled]"
        )
    )
    assert save_settings(admin_client, experiment, {"reward.margin": "1"}).status == 200
    rejected_page = save_settings(admin_client, experiment, {"reward.window": "1 day"})
    assert (
        rejected_page.status,
        "already has decisions" in rejected_page.read_text("[role=alert]"),
    ) == (
        409,
        True,
    )
    reward = get_settings(api, experiment)["reward"]
    assert (reward["margin"], reward["window"], reward["direction"]) == (0.01, 90, "minimize")


@pytest.mark.parametrize("name", ADVERSARIAL_NAMES)
def test_variant_is_added_and_retired_when_name_is_adversarial(admin_client, api, name):
    experiment = api.create_experiment(visibility="server")
    save_settings(admin_client, experiment, {"variant.id": name, "variant.payload": "[1]"})
    duplicate_page = save_settings(admin_client, experiment, {"variant.id": name})
    assert "already has" in duplicate_page.get_field_errors()["variant.id"]
    admin_client.submit_form(duplicate_page.select("#variants a")[-1]["href"], "Retire variant")
    added = api.request_json("GET", f"/experiments/{experiment}")["variants"][-1]
    assert (added["id"], added["payload"], bool(added["retired_at"])) == (name, [1], True)


def test_pause_resume_and_ship_affect_decisions_and_are_logged(anonymous_client, api):
    experiment = api.create_experiment(reward={"window": 7200})
    anonymous_client.sign_in(api.create_key("admin", name="night shift"))
    assert "Resume to learn more" in anonymous_client.submit_form(
        get_results_path(experiment), "Pause"
    ).read_text("#verdict")
    assert api.choose(experiment)["reason"] == "paused"
    anonymous_client.submit_form(get_results_path(experiment), "Resume")
    assert api.choose(experiment)["reason"] == "assigned"
    assert (
        "Pick"
        in anonymous_client.submit_form(
            f"{get_results_path(experiment)}/ship", "Ship to everyone"
        ).get_field_errors()["winner"]
    )
    page = anonymous_client.submit_form(
        f"{get_results_path(experiment)}/ship", "Ship to everyone", {"winner": "orange"}
    )
    assert "Everyone gets orange" in page.read_text("#verdict")
    assert api.choose(experiment)["variant"] == "orange"
    log = anonymous_client.open_page(f"{get_results_path(experiment)}/changes")
    assert [label.get_text() for label in log.select(".log strong")] == [
        "Shipped a variant",
        "Resumed",
        "Paused",
        "Created",
    ]
    assert "winner: none → orange" in log.read_text(".log li")
    assert "reward.window: 2 hours" in log.read_text(".log")
    assert "night shift" in log.read_text(".log li")


def test_deletion_requires_typing_experiment_id(admin_client, api):
    experiment = api.create_experiment()
    assert (
        "id"
        in admin_client.submit_form(
            f"{get_results_path(experiment)}/delete", "Delete permanently", {"id": "yes"}
        ).get_field_errors()
    )
    assert api.get(f"/experiments/{experiment}").status_code == 200
    admin_client.submit_form(
        f"{get_results_path(experiment)}/delete", "Delete permanently", {"id": experiment}
    )
    assert api.get(f"/experiments/{experiment}").status_code == 404


def test_key_is_shown_once_and_can_be_revoked(admin_client, embedded, api):
    inputs = {"role": "browser", "name": ADVERSARIAL_NAMES[0], "origins": "https://shop.example/cart"}
    assert (
        "no path"
        in admin_client.submit_form("/console/keys", "Create key", inputs).get_field_errors()["origins"]
    )
    page = admin_client.submit_form(
        "/console/keys", "Create key", inputs | {"origins": "https://Shop.example/\r\nhttp://a.example"}
    )
    secret, key = page.read_text("#secret"), api.request_json("GET", "/keys")["keys"][-1]
    assert (key["name"], key["origins"]) == (
        ADVERSARIAL_NAMES[0],
        ["https://shop.example", "http://a.example"],
    )
    assert secret not in admin_client.get("/console/keys").text + admin_client.get("/console/changes").text
    shop, choose = embedded.create_client(secret), f"/experiments/{api.create_experiment()}/choose"
    assert shop.post(choose).status_code == 200
    admin_client.submit_form(page.select("table a")[-1]["href"], "Revoke key")
    assert shop.post(choose).status_code == 401


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (("blue, orange", ""), ["blue", "orange"]),
        (("Buy now, pay later", "Buy"), ["Buy now, pay later", "Buy"]),
    ],
)
def test_creation_form_splits_name_at_commas_when_it_is_the_only_one(admin_client, api, names, expected):
    experiment, _ = create_experiment(admin_client, {"variants.0.id": names[0], "variants.1.id": names[1]})
    assert [name for name, _ in get_settings(api, experiment)["variants"]] == expected


def test_payloads_are_editable_before_the_first_decision(admin_client, api):
    experiment = api.create_experiment([{"id": name, "payload": 1} for name in "abc"])
    assert list(save_settings(admin_client, experiment, {"payloads.1": "{"}).get_field_errors()) == [
        "payloads.1"
    ]
    save_settings(admin_client, experiment, {"payloads.0": "", "payloads.1": "true"})
    assert str(get_settings(api, experiment)["variants"]) == "[('a', None), ('b', True), ('c', 1)]"


def test_shipped_variant_is_replaced_only_after_confirmation(admin_client, api):
    experiment = api.create_experiment()
    path = get_results_path(experiment)
    api.request_json("POST", f"/experiments/{experiment}/pause")
    paused_page, ship_page = admin_client.open_page(path), admin_client.open_page(f"{path}/ship")
    api.request_json("POST", f"/experiments/{experiment}/finish", {"winner": "orange"})
    assert admin_client.submit_html(ship_page, "Ship to everyone", {"winner": "blue"}).status == 409
    confirmation = admin_client.submit_html(paused_page, "Resume")
    assert (
        confirmation.read_text()
        == admin_client.open_page(admin_client.open_page(path).select_one("#resume")["href"]).read_text()
    )
    assert get_settings(api, experiment)["winner"] == "orange"
    admin_client.submit_html(confirmation, "Resume the experiment")
    assert get_settings(api, experiment)["state"] == "running"


def test_settings_describe_what_visitors_get_when_variant_is_shipped(admin_client, api):
    experiment = api.create_experiment(["blue", "orange", "green"], audience={"country": ["de"]})
    api.request_json("POST", f"/experiments/{experiment}/finish", {"winner": "orange"})
    page = admin_client.open_page(f"{get_results_path(experiment)}/settings")
    assert "get orange . The exception is visitors outside the audience" in page.read_text("#serving")
    assert "The others get the control" not in page.read_text("#general")
    assert "gets no traffic" in page.read_text("#variants")
    assert "keep getting orange" in admin_client.open_page(page.select("#variants a")[-1]["href"]).read_text()


def test_error_message_keeps_letter_case_of_experiment_id(admin_client, api):
    experiment = api.create_experiment(id="lowercase")
    running_page = admin_client.open_page(get_results_path(experiment))
    api.request_json("POST", f"/experiments/{experiment}/finish", {"winner": "orange"})
    assert "lowercase is finished" in admin_client.submit_html(running_page, "Pause").read_text()
