"""Drafts, schedules, runs, labels and notifications in the console."""

import secrets
import time
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs, urlsplit

from tests.console.console_client import ADVERSARIAL_NAMES, ConsoleClient, get_results_path
from tests.support.cli_runner import invoke_cli
from tests.support.notification_receiver import SECRET_PATH, NotificationReceiver
from tests.support.process import wait_until
from tests.support.service import LongTimeoutService


def test_draft_is_created_edited_previewed_and_started(admin_client, api):
    experiment, name = f"draft-{secrets.token_hex(4)}", ADVERSARIAL_NAMES[1]
    path = get_results_path(experiment)
    inputs = {"id": experiment, "variants.0.id": "a", "variants.1.id": "typo"}
    page = admin_client.submit_form("/console/new", "Save as draft", inputs | {"starts_at": "1.3.2900"})
    assert "year first" in page.get_field_errors()["starts_at"]
    page = admin_client.submit_html(page, "Save as draft", {"starts_at": "", "ends_at": "2020-01-01"})
    assert "in the past" in page.get_field_errors()["ends_at"]
    page = admin_client.submit_html(page, "Save as draft", {"ends_at": "2900-03-01 09:00+01:00"})
    assert "Ends 1 Mar 2900, 08:00 UTC" in page.read_text("#heading")

    edits = {"variants.0.id": name, "variants.1.id": "a", "variants.1.payload": "null", "ends_at": ""}
    edits["preview_url"] = "https://shop.example/cart?lang=de#top"
    page = admin_client.submit_form(f"{path}/settings", "Save changes", edits)
    link = urlsplit(page.select_one("#preview a")["href"])
    assert (parse_qs(link.query), link.fragment) == ({"lang": ["de"], f"banditd.{experiment}": [name]}, "top")

    settings_page = admin_client.open_page(f"{path}/settings")
    admin_client.submit_form(path, "Start now")
    for _ in range(2):
        settings_page = admin_client.submit_html(settings_page, "Save changes", {"variants.1.id": "late"})
        assert settings_page.status == 409
    stored = api.request_json("GET", f"/experiments/{experiment}")
    assert (stored["state"], stored["ends_at"]) == ("running", None)
    assert [variant["id"] for variant in stored["variants"]] == [name, "a"]


def test_restart_shows_earlier_run_and_refuses_outdated_pages(admin_client, api):
    experiment = api.create_experiment()
    path = get_results_path(experiment)
    api.choose(experiment, "u")
    outdated_page = admin_client.open_page(path)

    assert "0 decisions" in admin_client.submit_form(f"{path}/restart", "Begin run 2").read_text("#variants")
    assert "was restarted after" in admin_client.submit_html(outdated_page, "Pause").read_text()
    earlier = admin_client.open_page(f"{path}?run=1")
    assert "1 decision" in earlier.read_text("#variants")
    assert not earlier.select("#heading .actions > *")
    assert (
        admin_client.get(earlier.select_one("[data-history]")["data-history"]).json()["points"][-1]["count"]
        == 1
    )
    assert len(admin_client.get(earlier.select_one("#events a")["href"]).text.splitlines()) == 2


def test_list_is_filtered_by_owner_and_tag(admin_client, api):
    owner = f"{ADVERSARIAL_NAMES[0]} {secrets.token_hex(4)}"
    tagged, other = api.create_experiment(owner=owner, tags=["a & b"]), api.create_experiment(owner=owner)
    page = admin_client.open_page(
        admin_client.open_page(get_results_path(other)).select_one(".label")["href"]
    )
    assert {row["id"] for row in page.select("tbody tr")} == {f"experiment-{tagged}", f"experiment-{other}"}
    assert page.select_one("[name=owner] [selected]")["value"] == owner
    page = admin_client.open_page(f"{page.url}&tag=A+%26+B")
    assert [row["id"] for row in page.select("tbody tr")] == [f"experiment-{tagged}"]


def test_notifications_survive_a_crash_and_never_reveal_the_address():
    with (
        NotificationReceiver() as receiver,
        LongTimeoutService(**receiver.settings) as service,
        ConsoleClient(service) as client,
    ):
        receiver.status = 503
        ends_at = datetime.now(UTC) + timedelta(seconds=2)
        experiment = service.api.create_experiment(ends_at=ends_at.isoformat())
        wait_until(lambda: service.api.get("/notifications").json()["notifications"][-1]["error"])
        client.sign_in()
        page = client.open_page("/console/notifications")
        assert "HTTP 503" in page.read_text()
        metrics = service.api.get("/metrics").text
        assert "banditd_notifications_pending 0" not in metrics

        service.kill()
        receiver.status = 200
        wait_until(lambda: time.time() > ends_at.timestamp())
        service.start()
        wait_until(lambda: receiver.list_bodies("experiment.finished"))
        assert service.api.get_stats(experiment)["state"] == "finished"
        client.submit_html(page, "Retry now")
        client.submit_form("/console/notifications", "Send a test")
        wait_until(lambda: "banditd_notifications_pending 0" in service.api.get("/metrics").text, 30)
        assert len(dict(receiver.requests)) == 3

        output = invoke_cli(service, "notifications").output
        assert output.count("delivered") == 3
        assert SECRET_PATH not in service.log + metrics + output + str(page)
