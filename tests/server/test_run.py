import json
import re
import subprocess
from contextlib import ExitStack

import httpx
import psutil
import pytest

from tests.support.forked_command import run_forked_command
from tests.support.process import find_free_port
from tests.support.service import ADMIN_KEY, LongTimeoutService
from tests.support.stores import Redis


def test_first_start_prints_working_examples_and_restart_keeps_the_data():
    with LongTimeoutService(admin_key=None) as service:
        commands = [line for line in service.log.splitlines() if line.startswith("  curl ")]
        responses = [json.loads(subprocess.check_output(f"{command} -s", shell=True)) for command in commands]
        keys = dict(re.findall(r"^  (\w+) +(bd_\w+)$", service.log, re.MULTILINE))
        listening = {
            connection.laddr.ip
            for connection in service.list_processes()[0].net_connections()
            if connection.status == psutil.CONN_LISTEN
        }

        assert [responses[1]["reason"], responses[2]["status"], responses[3]["count"]] == [
            "assigned",
            "counted",
            1,
        ]
        assert set(keys) == {"admin", "server", "browser"}
        assert listening == {"127.0.0.1"}

        service.stop()
        assert service.process.returncode == 0
        (service.directory / "log").write_text("")
        client = service.start().create_client(keys["server"])

        assert "bd_" not in service.log
        assert client.choose("button", "visitor-42") == responses[1] | {"reason": "sticky"}
        assert client.reward("button", unit_id="visitor-42") == "duplicate"


@pytest.mark.parametrize("collector", ["container", "journal"])
def test_first_start_prints_no_keys_when_its_output_is_collected(monkeypatch, collector):
    service = LongTimeoutService(admin_key=None, print_keys="false" if collector == "container" else None)
    if collector == "journal":
        (log_path := service.directory / "log").touch()
        monkeypatch.setenv("JOURNAL_STREAM", f"{log_path.stat().st_dev}:{log_path.stat().st_ino}")
    with service:
        assert "banditd keys recover" in service.log
        admin = service.create_client(service.run_cli("keys", "recover").stdout.strip())
        assert len(admin.request_json("GET", "/keys")["keys"]) == 1
        assert "bd_" not in service.log


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_concurrent_starts_migrate_once_and_print_keys_once(request, tmp_path, store):
    url = request.getfixturevalue("postgres").create_database() if store == "postgres" else None
    # The URL form that hosting providers use.
    url = url and url.replace("postgresql://", "postgres://") + "?sslmode=prefer"
    with ExitStack() as stack:
        services = [
            stack.enter_context(
                LongTimeoutService(admin_key=None, database_url=url, data_dir=tmp_path).launch()
            )
            for _ in "ab"
        ]
        logs = "".join(service.wait_until_ready().log for service in services)
        [key] = re.findall(r"^  admin +(\w+)$", logs, re.MULTILINE)
        experiment = services[0].create_client(key).create_experiment()
        assert services[1].create_client(key).choose(experiment)["reason"] == "assigned"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"database_url": "mysql://user:s3cret@127.0.0.1/shop"}, "must start with postgresql://"),
        ({"database_url": "s3cret"}, "not a URL"),
        ({"database_url": "postgresql://user:s3cret@127.0.0.1:{closed}/shop"}, "cannot connect to Postgres"),
        (
            {"database_url": "postgresql://banditd:s3cret@127.0.0.1:{postgres}/absent"},
            '"absent" does not exist',
        ),
        ({"redis_url": "127.0.0.1:6379"}, "BANDITD_REDIS_URL"),
        ({"redis_url": "redis://:s3cret/x@127.0.0.1:{closed}/0"}, "percent-encode"),
        ({"database_url": "postgresql://user:top@s3cret@127.0.0.1:{closed}/shop"}, "%40"),
        ({"reader_key": ADMIN_KEY}, "BANDITD_READER_KEY"),
        ({"data_dir": "/dev/null/banditd"}, "BANDITD_DATA_DIR"),
        ({"trusted_proxies": "10.0.0.1/8"}, "BANDITD_TRUSTED_PROXIES"),
        ({"cache_ttl": "soon"}, "BANDITD_CACHE_TTL"),
    ],
)
def test_invalid_setting_stops_startup_with_its_cause(embedded, postgres, settings, cause):
    ports = {"closed": find_free_port(), "postgres": postgres.port}
    environment = embedded.environment | {
        f"BANDITD_{name.upper()}": text.format(**ports) for name, text in settings.items()
    }

    result = run_forked_command(["serve", "--port", "0"], environment, timeout_seconds=60)

    assert result.returncode == 1
    assert cause in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
    assert "s3cret" not in result.stderr + result.stdout


def test_startup_fails_when_redis_cannot_run_scripts():
    with (
        Redis("--rename-command", "EVAL", "") as redis,
        LongTimeoutService(redis_url=redis.url).launch() as service,
    ):
        assert service.process.wait(60) == 1
        assert "Redis 7" in service.log


def test_startup_warns_when_redis_is_not_persistent(production):
    assert "set appendonly yes" in production.log
    assert "evict" not in production.log


def test_local_command_creates_no_empty_database(embedded, tmp_path):
    environment = embedded.environment | {"BANDITD_DATA_DIR": str(tmp_path)}
    result = subprocess.run(
        [*embedded.build_command()[:3], "check"], env=environment, capture_output=True, text=True
    )
    assert (result.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "there is no database" in result.stderr


def test_port_in_use_is_reported(embedded):
    result = embedded.run_cli("serve", "--port", embedded.port)
    assert result.returncode == 1
    assert f"port {embedded.port}: Address already in use" in result.stderr


def test_probes_require_no_key(service):
    anonymous = service.create_client(None)
    assert anonymous.get("/healthz").json() == {"status": "ok"}
    assert anonymous.get("/readyz").json()["ledger"] == "up"


def test_api_docs_load_no_external_resources(embedded):
    anonymous = embedded.create_client(None)
    sources = re.findall(r'(?:src|href)="([^"]+)"', anonymous.get("/docs").text)
    assert len(sources) >= 2
    assert {httpx.URL(source).host for source in sources} <= {"", "127.0.0.1"}
    assert all(anonymous.get(source).is_success for source in sources)
    assert anonymous.get("/openapi.json").json()["components"]["schemas"]["Choose"]["examples"]
