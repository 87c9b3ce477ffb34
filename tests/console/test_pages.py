import secrets
import subprocess
from functools import partial
from urllib.parse import quote

import pytest

from banditd.client import Client
from banditd.presentation.numbers import format_lift
from tests.console.console_client import ADVERSARIAL_NAMES, get_results_path, send_visitors
from tests.support.process import wait_until
from tests.support.programs import find_program
from tests.support.service import ADMIN_KEY


def read_verdict_values(page):
    return [element.get_text(strip=True) for element in page.select("#verdict .verdict-value")]


def list_experiment_ids(page):
    return [element.get_text() for element in page.select("#experiments th a")]


def test_verdict_recommends_shipping_when_winner_is_proven(admin_client, api, proven_experiment):
    page, stats = (
        admin_client.open_page(get_results_path(proven_experiment)),
        api.get_stats(proven_experiment),
    )
    assert read_verdict_values(page) == ["Ship orange", format_lift(stats["variants"][1]["lift"]), "None"]
    assert page.read_text("#ship.primary") == "Ship orange…"
    assert "beats the control" in page.read_text(".variants .leader-row")
    assert page.read_text(".summary") == stats["verdict"]["summary"]
    for row, variant in zip(page.select(".variants tbody tr"), stats["variants"], strict=True):
        assert row.select_one("[data-label=Decisions]").get_text() == str(variant["count"])
        assert row.select_one("[data-label=Conversions]").get_text().split()[0] == str(variant["conversions"])
    assert (
        admin_client.open_page(f"{get_results_path(proven_experiment)}/ship").select_one("[checked]")["value"]
        == "orange"
    )
    assert "Running Ship orange" in admin_client.open_page(
        f"/console?q={proven_experiment}&view=attention"
    ).read_text("#experiments tbody")


def test_verdict_recommends_connecting_code_when_there_is_no_data(admin_client, api):
    page = admin_client.open_page(get_results_path(api.create_experiment()))
    assert read_verdict_values(page) == ["Wait", "No lift", "Unknown"]
    assert "No data yet: connect your code" in page.read_text("#verdict")
    assert page.read_text("#ship:not(.primary)") == "Ship a variant…"


def test_ship_form_objects_to_every_variant_but_the_advised_one(admin_client, api, proven_experiment):
    def list_objections(experiment):
        page = admin_client.open_page(f"{get_results_path(experiment)}/ship")
        return [element.get_text() for element in page.select(".option + .objection")]

    assert list_objections(proven_experiment) == [
        "Shipping blue is against the advice, which is to ship orange."
    ]
    assert len(list_objections(api.create_experiment())) == 2


def test_health_warning_overrides_verdict(admin_client, api):
    experiment = api.create_experiment()
    events = [{"experiment": experiment, "unit_id": f"customer-{index}"} for index in range(100)]
    api.request_json("POST", "/rewards/batch", {"events": events})
    page = admin_client.open_page(get_results_path(experiment))
    assert read_verdict_values(page)[0] == "Fix the warning first"
    assert api.get_stats(experiment)["health"][0]["message"] in page.read_text("#verdict .warning")
    assert "Unmatched 100" in page.read_text(".outcomes")


def test_health_warning_that_cannot_change_the_result_leaves_the_verdict(admin_client, api):
    experiment = api.create_experiment(context={"device": ["phone"]})
    for unit in range(200):
        api.choose(experiment, unit, context={"devise": "phone"})
    page = admin_client.open_page(get_results_path(experiment))
    assert "No: check the data" not in read_verdict_values(page)
    assert "'device'" in page.read_text("[data-health-check=unmatched_context]")


def test_segments_show_significant_attribute_and_leaders(admin_client, api):
    best_variants = {"mobile": "blue", "desktop": "orange"}
    devices = list(best_variants)
    experiment = api.create_experiment(policy={"type": "fixed"}, context={"device": devices})
    send_visitors(
        api,
        experiment,
        160,
        lambda variant, unit: variant == best_variants[devices[unit % 2]] and {"value": 1},
        lambda unit: {"device": devices[unit % 2]},
    )
    page = admin_client.open_page(get_results_path(experiment))
    assert "Wait The best variant depends on device" in page.read_text("#verdict")
    list_path = f"/console?q={experiment}"  # The list shows the stored report, which can be seconds older.
    wait_until(
        lambda: "Depends on device" in admin_client.open_page(list_path).read_text("#experiments tbody")
    )
    assert page.read_text(".attributes").startswith("device Matters")
    assert (
        dict([name.get_text() for name in row.select("bdi")] for row in page.select("#segments tbody tr"))
        == best_variants
    )


def test_verdict_does_not_recommend_shipping_unproven_leader(admin_client, api):
    experiment = api.create_experiment(reward={"type": "preference"})
    for index in range(100):
        ranking = ["blue", "orange"] if index % 25 < 9 else ["orange", "blue"]
        api.request_json(
            "POST", f"/experiments/{experiment}/preferences", {"ranking": ranking, "event_id": index}
        )
    page = admin_client.open_page(get_results_path(experiment))
    assert page.read_text(".summary").startswith("Wait")
    assert (
        len(admin_client.get(page.find("a", string="Export rankings as CSV")["href"]).text.splitlines())
        == 201
    )


def test_other_goals_are_reported_by_variant(admin_client, api):
    experiment = api.create_experiment(["blue"], reward={"other_goals": ["sign-up"]})
    send_visitors(api, experiment, 4, lambda _, unit: unit == 0 and {"goal": "sign-up"})
    table = admin_client.open_page(get_results_path(experiment)).read_text("#goals table")
    assert table.startswith("Variant sign-up blue 25.0% (1)")


def test_variant_table_lists_control_and_leader_first_and_escapes_names(admin_client, large_experiment):
    page = admin_client.open_page(get_results_path(large_experiment))
    names = [element.get_text() for element in page.select(".variants th bdi")]
    assert (len(names), names[:2]) == (41, [ADVERSARIAL_NAMES[1], ADVERSARIAL_NAMES[0]])
    assert len(page.select(".variants tr.collapsed-row")) == 33
    for path in ("", "/settings", "/ship", "/changes", f"/retire?variant={quote(ADVERSARIAL_NAMES[0])}"):
        page = admin_client.open_page(get_results_path(large_experiment) + path)
        assert (page.status, page.select("main :is(img, script, b)")) == (200, [])


def test_exports_match_api_exports(admin_client, api, proven_experiment):
    for table in ("decisions", "rewards"):
        link = admin_client.open_page(get_results_path(proven_experiment)).find(
            "a", string=f"Export {table} as CSV"
        )["href"]
        assert (
            admin_client.get(link).text
            == api.get(f"/experiments/{proven_experiment}/export/{table}.csv").raise_for_status().text
        )


@pytest.mark.parametrize("reward", ["amount", "score", "preference"])
@pytest.mark.parametrize("language", ["Python", "curl"])
def test_snippet_runs_when_key_is_filled_in(admin_client, api, monkeypatch, language, reward):
    experiment = api.create_experiment(
        ADVERSARIAL_NAMES[1::-1], reward={"type": reward}, context={"device": [ADVERSARIAL_NAMES[1]]}
    )
    snippet = (
        admin_client.open_page(get_results_path(experiment))
        .select_one(f"#snippet-{language}")
        .get_text()
        .replace("SERVER_KEY", ADMIN_KEY)
    )
    if language == "Python":
        monkeypatch.setattr("banditd.client.Client", partial(Client, timeout=30))
        names = {}
        exec(snippet, names)
        names["banditd"].close()
    else:
        subprocess.run(
            ["/bin/sh", "-ec", snippet],
            check=True,
            capture_output=True,
            env={"PATH": str(find_program("curl", "curl").parent)},
        )
    assert [segment["context"] for segment in api.get_stats(experiment)["context"]["segments"]] == [
        {"device": ADVERSARIAL_NAMES[1]}
    ]
    table = "rankings" if reward == "preference" else "rewards"
    assert len(api.get(f"/experiments/{experiment}/export/{table}.csv").text.splitlines()) > 1


def test_experiment_list_supports_search_filters_and_pagination(admin_client, api):
    search_term = secrets.token_hex(4)
    experiments = [api.create_experiment(description=f"Batch {search_term}") for _ in range(51)]
    api.request_json("POST", f"/experiments/{experiments[7]}/pause")
    first = admin_client.open_page(f"/console?q={search_term.upper()}+batch")
    assert (
        list_experiment_ids(first)
        + list_experiment_ids(admin_client.open_page(first.select_one("#next")["href"]))
        == experiments[::-1]
    )
    assert first.read_text("#views") == "All 51 Needs attention 0 Running 50 Paused 1 Finished 0"
    assert list_experiment_ids(admin_client.open_page(f"/console?q={search_term}&view=paused&page=9")) == [
        experiments[7]
    ]
    assert (
        "No experiment matches"
        in admin_client.open_page(f"/console?q={search_term}x&view=x&page=-1").read_text()
    )


def test_unknown_path_renders_not_found_page(admin_client, proven_experiment):
    for path in (
        get_results_path("nothing"),
        "/console/nowhere",
        "/console/keys/0/revoke",
        f"{get_results_path(proven_experiment)}/export/keys.csv",
    ):
        page = admin_client.open_page(path)
        assert (page.status, page.read_text("h1")) == (404, "Not found")


def test_pages_restrict_sources_and_assets_are_compressed_and_cacheable(admin_client, api, proven_experiment):
    response = admin_client.get(get_results_path(proven_experiment))
    policy = response.headers["content-security-policy"]
    assert {"default-src 'none'", "script-src 'self'", "frame-ancestors 'none'"} <= set(policy.split("; "))
    assert "unsafe" not in policy
    assert response.headers["cache-control"] == "no-store"
    script = admin_client.get(
        admin_client.open_page(get_results_path(proven_experiment)).select_one("[data-plotly]")["data-plotly"]
    )
    assert script.num_bytes_downloaded < len(script.content) / 2
    assert "immutable" in script.headers["cache-control"]
    assert admin_client.get("/console/assets/older/base.css").headers["cache-control"] == "no-store"
    assert admin_client.get("/console/assets/older/session.py").status_code == 404
    assert not [path for path in api.request_json("GET", "/openapi.json")["paths"] if "console" in path]
