import secrets

from tests.console.console_client import ADVERSARIAL_NAMES, get_results_path, send_visitors
from tests.support.process import wait_until


def build_rows(group, columns, *rows):
    return {
        f"{group}.{index}.{column}": text
        for index, row in enumerate(rows)
        for column, text in zip(columns, row, strict=True)
    }


def build_conditions(*rows):
    return build_rows("audience", ("attribute", "operator", "value"), *rows)


def build_factors(*rows):
    return build_rows("factors", ("name", "levels"), *rows)


def save_settings(client, experiment, inputs):
    return client.submit_form(f"{get_results_path(experiment)}/settings", "Save changes", inputs)


def test_audience_editor_saves_conditions_and_shows_the_free_share(admin_client, api):
    holdout, group = api.create_experiment(policy={"type": "fixed"}), secrets.token_hex(4)
    experiment = api.create_experiment(traffic=0.125)
    conditions = ("country", "", 'de, "a, b"'), ("total", "gte", "50"), ("total", "lt", "99.5"), ("", "", "")

    page = save_settings(
        admin_client,
        experiment,
        build_conditions(*conditions) | {"exclusion_group": group, "holdout": holdout},
    )

    stored = api.request_json("GET", f"/experiments/{experiment}")
    assert stored["audience"] == {"country": ["de", "a, b"], "total": {"gte": 50, "lt": 99.5}}
    assert stored["holdout"] == holdout
    assert f"Exclusion group {group} (87.5% free)" in page.read_text("#heading")
    assert f"{group} 87.5% free" in admin_client.open_page("/console/groups").read_text()
    assert "done=no_change" in str(save_settings(admin_client, experiment, {}).url)

    save_settings(
        admin_client,
        experiment,
        build_conditions(*[("", "", "")] * 3) | {"exclusion_group": "", "holdout": ""},
    )
    stored = api.request_json("GET", f"/experiments/{experiment}")
    assert (stored["audience"], stored["exclusion_group"], stored["holdout"]) == ({}, None, None)


def test_audience_editor_marks_each_invalid_row(admin_client, api):
    conditions = ("total", "gte", "many"), ("", "", "de"), ("plan", "", "a"), ("plan", "not_in", "b")

    page = save_settings(admin_client, api.create_experiment(), build_conditions(*conditions))

    assert list(page.get_field_errors()) == [
        "audience.0.value",
        "audience.1.attribute",
        "audience.3.attribute",
    ]
    assert page.get_field_value("audience.0.value") == "many"


def test_explanation_page_shows_the_failed_condition_as_text(admin_client, api):
    experiment = api.create_experiment(audience={"country": [ADVERSARIAL_NAMES[0]]})
    path = f"{get_results_path(experiment)}/explain"

    refused = admin_client.submit_form(path, "Explain", {"unit_id": "ann", "context.0.value": "fr"})
    admitted = admin_client.submit_form(
        path, "Explain", {"unit_id": "ann", "context.0.value": ADVERSARIAL_NAMES[0]}
    )

    assert f'is one of {ADVERSARIAL_NAMES[0]}, and the context has "fr"' in refused.read_text("#explanation")
    assert admitted.read_text("#explanation").startswith("Would get")
    assert list(admin_client.submit_form(path, "Explain").get_field_errors()) == ["unit_id"]
    assert api.get_stats(experiment)["count"] == 0


def test_programme_page_gives_the_gain_in_money(admin_client, api):
    reward = {"type": "amount", "currency": "EUR", "window": 2}
    holdout = api.create_experiment(["held", "programme"], policy={"type": "fixed"}, reward=reward)
    experiment = api.create_experiment(holdout=holdout)
    for unit in range(60):
        api.reward(
            holdout, unit_id=unit, value=10 if api.choose(experiment, unit)["reason"] == "holdout" else 30
        )
    wait_until(lambda: not api.get_stats(holdout)["pending"])

    programme = api.request_json("GET", f"/experiments/{holdout}/programme")
    page = admin_client.open_page(f"{get_results_path(holdout)}/programme")

    assert programme["gain_interval"][0] < 20 * programme["participant_count"] < programme["gain_interval"][1]
    assert programme["lift_interval"][0] < 2 < programme["lift_interval"][1]
    assert f"Gain in EUR {programme['gain']:+,.0f} 95% interval" in page.read_text("#programme")
    assert experiment in page.read_text("#members")


def test_factors_are_entered_extended_and_reported(admin_client, api):
    experiment = f"factors-{secrets.token_hex(4)}"
    factors = ("headline", f"short, {ADVERSARIAL_NAMES[0]}"), ("size", "12, 14")
    oversized = build_factors(*((name, "1, 2, 3, 4, 5") for name in "abc"))

    refusal = admin_client.submit_form("/console/new", "Create and start", {"id": experiment, **oversized})
    admin_client.submit_form(
        "/console/new", "Create and start", {"id": experiment, **build_factors(*factors)}
    )
    send_visitors(api, experiment, 8, lambda variant, unit: {"value": 1})
    removal = save_settings(admin_client, experiment, {"factors.1.levels": "12, 16"})
    page = save_settings(admin_client, experiment, {"factors.1.levels": "12, 14, 16"})

    assert "125 combinations" in refusal.get_field_errors()["factors"]
    assert "cannot lose the level 14" in removal.get_field_errors()["factors"]
    variants = api.request_json("GET", f"/experiments/{experiment}")["variants"]
    assert (len(variants), variants[4]["payload"]) == (6, {"headline": "short", "size": 16})
    assert "headline Not shown to matter" in page.read_text("#factors")
    assert ADVERSARIAL_NAMES[0] in page.read_text("#factors")
