"""The server client, from the package's tarball, in Node.js and in workerd."""

import json
import re
import shutil
import subprocess
from contextlib import closing
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from pathlib import Path

import httpx
import pytest

from banditd.client import Client
from tests.support.process import Server, find_free_port
from tests.support.programs import ROOT

AMOUNT_REWARD = {"type": "amount"}


class Runtime(Server):
    def __init__(self, build_command):
        super().__init__()
        self.build_command = lambda: build_command(self.port)
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{self.port}", timeout=60, trust_env=False)


class RemoteError(Exception):
    def __init__(self, fields):
        super().__init__(f"{fields['name']}: {fields['message']}")
        self.fields = fields


class RemoteClient:
    """Forwards each method call to a JavaScript client in `runtime`."""

    def __init__(self, runtime, options):
        self._runtime, self._options, self.warnings = runtime, options, []

    def __getattr__(self, method):
        def call_method(*parameters):
            body = {"options": self._options, "method": method, "parameters": parameters}
            response = self._runtime.http.post("/", json=body).json()
            if "error" in response:
                raise RemoteError(response["error"])
            self.warnings += response["warnings"]
            return response.get("result")

        return call_method


@pytest.fixture(scope="module", params=["node", "workerd"])
def runtime(request, project_directory):
    directory, programs = project_directory / request.param, ROOT / "node_modules/.bin"
    shutil.copytree(Path(__file__).parent / "runtime", directory)
    if request.param == "node":
        server = Runtime(lambda port: ["node", directory / "node_server.js", port])
    else:
        options = ["--bundle", "--format=esm", "--log-level=warning", "--outfile=worker.bundle.js"]
        subprocess.run([programs / "esbuild", "worker.js", *options], cwd=directory, check=True)
        command = [programs / "workerd", "serve", directory / "workerd.capnp"]
        server = Runtime(lambda port: [*command, f"--socket-addr=http=127.0.0.1:{port}"])
    with server, server.http:
        yield server
        server.kill()


@pytest.fixture
def create_client(runtime, relay, server_key, request):
    """The runtime shares clients that have equal options, so `test` keeps each test's own."""
    defaults = {"url": relay.url, "key": server_key, "timeout": 15_000, "test": request.node.name}
    return lambda **options: RemoteClient(runtime, defaults | options)


def test_choose_reward_and_refund_reach_the_results(create_client, api):
    client, variant = create_client(), {"id": "only", "payload": {"size": 2}}
    experiment, other = api.create_experiment([variant], reward=AMOUNT_REWARD), api.create_experiment()
    unit_id = f"{experiment}/é?"
    decision = client.choose(
        experiment, unit_id, {"context": {"device": "mobile"}, "userAgent": "Mozilla/5.0"}
    )
    assert decision == api.choose(experiment, unit_id) | {"reason": "assigned"}
    decisions = client.chooseMany({experiment: "x", other: "x", "__proto__": "x"}, unit_id)
    assert [decision["reason"] for decision in decisions.values()] == ["sticky", "assigned", "fallback"]
    assert "there is no experiment" in client.warnings[0]

    outcomes = client.rewardUnit(unit_id, {"value": "59.90", "eventId": experiment})
    assert {name: outcome["status"] for name, outcome in outcomes.items()} == {
        experiment: "counted",
        other: "counted",
    }
    reward = {"decisionId": decision["decision_id"], "value": 10, "eventId": f"{experiment}-2"}
    assert client.reward(experiment, reward)["status"] == "counted"
    assert client.refund(experiment, {"refundedTotal": 9.9})["status"] == "counted"
    assert client.reward(experiment, {"unitId": "", "value": 1})["status"] == "unmatched"
    assert client.stats(experiment)["variants"][0]["reward_sum"] == pytest.approx(60)


def test_ranking_and_link_are_recorded(create_client, embedded, api, key):
    client, experiment = create_client(), api.create_experiment(reward={"type": "preference"})
    assert client.prefer(experiment, ["orange", "blue"], {"eventId": 1})["status"] == "counted"
    assert [client.link(experiment, f"{experiment}-alias") for _ in range(2)] == ["linked", "duplicate"]
    assert client.link(f"{experiment}-other", f"{experiment}-alias") == "conflict"
    unit_id, alias = f"{experiment}-é", experiment[-8:] * 3 + "ba4d17d0"
    body = {"unit_id": unit_id, "alias": alias, "token": client.createLinkToken(unit_id)}
    assert embedded.create_client(key).request_json("POST", "/units/link", body) == {"status": "linked"}


def test_imported_decisions_stay_in_their_run(create_client, api):
    client, experiment = create_client(), api.create_experiment()
    decisions = [{"experiment": experiment, "unitId": 1, "variant": name} for name in ("orange", "blue")]
    assert [result["status"] for result in client.importDecisions(decisions)] == ["recorded", "conflict"]
    api.request_json("POST", f"/experiments/{experiment}/restart")
    assert [client.stats(experiment, options)["count"] for options in ({"run": 1}, {})] == [1, 0]


def test_batch_is_split_and_keeps_valid_events(create_client, relay, api):
    client, experiment = create_client(), api.create_experiment(reward=AMOUNT_REWARD)
    api.choose(experiment, "buyer")
    events = [{"experiment": experiment, "unitId": "buyer", "value": 1, "eventId": n} for n in range(501)]
    outcomes = client.rewardBatch([*events, {"unitId": "buyer", "eventID": 1}])
    assert [outcome["status"] for outcome in outcomes] == ["counted"] * 501 + ["rejected"]
    assert [len(body["events"]) for body in relay.bodies] == [500, 2]
    assert "1 rejected" in client.warnings[0]


def test_choose_returns_the_decision_when_the_service_is_slow(create_client, relay, api):
    relay.fault = "slow"
    assert create_client().choose(api.create_experiment(), 7, {"fallback": "x"})["reason"] == "assigned"


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("hold", "timed out"), ("down", "cannot reach"), (502, "status 502"), (301, "status 301")],
)
def test_choose_returns_the_fallback_or_throws_when_the_service_fails(create_client, relay, fault, cause):
    relay.fault = fault
    url = f"http://127.0.0.1:{find_free_port()}" if fault == "down" else relay.url
    client = create_client(url=url, timeout=50 if fault == "hold" else 15_000)
    decision = client.choose("button", "visitor", {"fallback": "blue"})
    assert (decision["variant"], decision["reason"], decision["decision_id"]) == ("blue", "fallback", None)
    assert cause in client.warnings[0]
    with pytest.raises(RemoteError, match=f"Unreachable: .*{cause}"):
        client.chooseMany(["button"], "visitor")


def test_circuit_opens_after_three_failures_and_closes_after_recovery(create_client, relay, api):
    client, experiment, relay.faults = create_client(), api.create_experiment(), [502] * 3
    assert {client.choose(experiment, 1, {"fallback": "x"})["reason"] for _ in range(4)} == {"fallback"}
    assert len(relay.bodies) == 3
    # A call without a fallback is always sent.
    assert client.choose(experiment, 1)["reason"] == "assigned"
    assert client.choose(experiment, 1, {"fallback": "x"})["reason"] == "sticky"


def test_reward_is_retried_with_its_original_time_and_counted_once(create_client, relay, api):
    client, experiment = create_client(), api.create_experiment(reward=AMOUNT_REWARD)
    client.choose(experiment, "buyer")
    relay.faults = [429, "drop", "lose"]
    assert client.reward(experiment, {"unitId": "buyer", "value": 5})["status"] == "duplicate"
    first, *retries = relay.bodies[1:]
    assert "occurred_at" not in first
    assert len(retries) == 3
    assert len({body["occurred_at"] for body in retries}) == 1
    assert api.get_total(experiment, "reward_sum") == 5


def test_refused_request_is_not_retried(create_client, relay):
    with pytest.raises(RemoteError, match="Refused: there is no experiment"):
        create_client().reward("missing", {"unitId": 1})
    assert len(relay.bodies) == 1


@pytest.mark.parametrize("fault", ["hold", "busy"])
def test_undelivered_reward_can_be_resent_by_either_client(
    create_client, embedded, server_key, relay, api, fault
):
    experiment, relay.fault = api.create_experiment(reward=AMOUNT_REWARD), fault
    api.choose(experiment, experiment)
    with pytest.raises(RemoteError, match="Undelivered") as error:
        create_client(retryTimeout=100).rewardUnit(experiment, {"value": 5, "eventId": experiment})
    pending, relay.fault = error.value.fields["pending"], None
    assert server_key not in pending
    create_client().resend(pending)
    assert api.get_total(experiment, "reward_sum") == 5
    with closing(Client(embedded.url, server_key)) as python_client:
        python_client.resend(pending)
    assert api.get_total(experiment, "reward_sum") == 5


def test_pending_reward_has_the_time_of_the_service_when_clocks_differ(create_client, relay, api):
    client, service_time = create_client(), datetime.now(UTC) - timedelta(hours=2)
    relay.date = format_datetime(service_time, usegmt=True)
    client.choose(api.create_experiment(), 1)
    relay.fault = "busy"
    with pytest.raises(RemoteError) as error:
        client.rewardUnit(1)
    [(_, body)] = json.loads(error.value.fields["pending"])
    assert abs(datetime.fromisoformat(body["occurred_at"]) - service_time) < timedelta(minutes=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"url": "localhost:8000"}, "url must start with http"),
        ({"url": "http://user:secret@127.0.0.1"}, "url must not contain"),
        ({"key": "secret\nkey"}, "key must contain only printable"),
        ({"timeout": 0.5}, "timeout must be a number of milliseconds"),
    ],
)
def test_constructor_names_an_invalid_option(create_client, options, message):
    with pytest.raises(RemoteError, match=message) as error:
        create_client(**options).stats("button")
    assert "secret" not in str(error.value)


def test_visitor_is_read_from_the_cookie_and_not_enrolled_in_a_preview(runtime, create_client, api):
    new_visitor = runtime.http.get("/").json()
    unit_id = new_visitor["unitId"]
    assert re.fullmatch("[0-9a-f]{24}ba4d17d0", unit_id)
    assert re.fullmatch(f"banditd_unit={unit_id}; .*; Domain=shop.example", new_visitor["cookie"])
    headers = {"cookie": f"x_banditd_unit=other; banditd_unit={unit_id}; cart=1", "user-agent": "Mozilla/5.0"}
    assert runtime.http.get("/", headers=headers).json()["unitId"] == unit_id

    forced, other = api.create_experiment(), api.create_experiment()
    query = f"?banditd.{forced}=orange&banditd.elsewhere=x"
    for path, referrer in ((query, ""), ("", f"{runtime.http.base_url}/{query}")):
        tester = runtime.http.get(f"/{path}", headers=headers | {"referer": referrer}).json()
        decisions = create_client().chooseMany([forced, other], tester["unitId"], tester["options"])
        assert [decision["reason"] for decision in decisions.values()] == ["forced", "excluded"]
        assert (tester["unitId"] == unit_id, tester["cookie"]) == (False, new_visitor["cookie"])
    other_site = {"referer": f"http://other.localhost/{query}"}
    assert runtime.http.get("/", headers=other_site).json()["options"]["record"]
