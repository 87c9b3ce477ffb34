import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from banditd.cli.commands import apply
from banditd.cli.manifest.planner import plan_manifest
from banditd.client import AsyncClient, Client, Refused
from tests.support.cli_runner import invoke_cli
from tests.support.service import ADMIN_KEY


@pytest.mark.parametrize(
    ("method", "suffix", "body"),
    [
        ("PATCH", "", {"traffic": 0.5}),
        ("POST", "/variants", {"id": "green"}),
        ("DELETE", "/variants/orange", None),
        ("POST", "/pause", None),
        ("POST", "/restart", None),
        ("POST", "/finish", {"winner": "orange"}),
        ("DELETE", "", None),
    ],
)
def test_change_requires_current_etag_when_if_match_is_sent(embedded, method, suffix, body):
    api = embedded.api
    path = f"/experiments/{api.create_experiment()}"
    outdated_etag = api.get(path).headers["etag"]
    current_etag = api.patch(path, json={"description": "concurrent"}).headers["etag"]
    refusal = api.request(method, path + suffix, json=body, headers={"if-match": outdated_etag})
    assert (refusal.status_code, api.get(path).headers["etag"]) == (412, current_etag)
    assert api.request(
        method, path + suffix, json=body, headers={"if-match": f'"0", {current_etag}'}
    ).is_success


def test_one_of_concurrent_changes_succeeds_when_they_send_the_same_etag(api):
    experiment = api.create_experiment(["a", {"id": "b", "payload": {"z": 1.0, "é": [1e22]}}])
    headers = {"if-match": api.request_json("GET", "/experiments")["etags"][experiment]}

    def change_description(index):
        return api.patch(f"/experiments/{experiment}", json={"description": str(index)}, headers=headers)

    with ThreadPoolExecutor() as pool:
        statuses = sorted(response.status_code for response in pool.map(change_description, range(6)))
    assert statuses == [200] + [412] * 5
    assert api.patch(f"/experiments/{experiment}", json={}, headers={"if-match": "*"}).is_success


def test_python_clients_refuse_change_when_etag_is_outdated(embedded):
    experiment = embedded.api.create_experiment()

    async def update_traffic(etag):
        async with AsyncClient(embedded.url, ADMIN_KEY) as async_client:
            return await async_client.update(experiment, {"traffic": 0.5}, if_match=etag)

    with Client(embedded.url, ADMIN_KEY) as client:
        outdated_etag = client.experiment(experiment)["etag"]
        current_etag = client.update(experiment, {"traffic": 0.1}, if_match=outdated_etag)["etag"]
        with pytest.raises(Refused, match="has changed since"):
            client.restart(experiment, if_match=outdated_etag)
    with pytest.raises(Refused, match="has changed since"):
        asyncio.run(update_traffic(outdated_etag))
    assert asyncio.run(update_traffic(current_etag))["traffic"] == 0.5


def test_apply_stops_when_experiment_changes_after_planning(embedded, monkeypatch):
    experiment = embedded.api.create_experiment()

    def plan_and_change_concurrently(*arguments):
        plans_and_errors = plan_manifest(*arguments)
        embedded.api.request_json("PATCH", f"/experiments/{experiment}", {"traffic": 0.05})
        return plans_and_errors

    monkeypatch.setattr(apply, "plan_manifest", plan_and_change_concurrently)
    manifest = f"{{id: {experiment}, variants: [blue, orange], traffic: 0.5}}"
    assert "has changed since" in invoke_cli(embedded, "apply", "-", stdin=manifest, exit_code=1).output
    assert embedded.api.request_json("GET", f"/experiments/{experiment}")["traffic"] == 0.05
