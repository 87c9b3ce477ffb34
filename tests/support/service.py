"""Run `banditd serve` as a subprocess, and call its HTTP API."""

import os
import secrets
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress

import httpx
import psutil
import psycopg

from tests.support.forked_command import ForkedCommand, run_forked_command
from tests.support.process import Server

ADMIN_KEY = "the-admin-key-of-the-tests"
BANDITD_COMMAND = [sys.executable, "-m", "banditd"]


class ApiClient(httpx.Client):
    """An HTTP client whose convenience methods assert a 2xx status and return the parsed JSON."""

    def __init__(self, url, key=ADMIN_KEY):
        headers = {"authorization": f"Bearer {key}"} if key else {}
        super().__init__(base_url=url, headers=headers, timeout=30, trust_env=False, verify=False)

    def request_json(self, method, path, body=None):
        response = self.request(method, path, json=body)
        assert response.is_success, f"{response.status_code}: {response.text}"
        return response.json() if response.content else None

    def create_experiment(self, variants=("blue", "orange"), **settings):
        """Create an experiment and return its id, which is random unless `settings` has one."""
        body = {"id": f"test-{secrets.token_hex(4)}", "variants": list(variants), **settings}
        return self.request_json("POST", "/experiments", body)["id"]

    def choose(self, experiment, unit_id=None, **fields):
        return self.request_json("POST", f"/experiments/{experiment}/choose", {"unit_id": unit_id, **fields})

    def reward(self, experiment, **fields):
        """Send a reward and return its `status`."""
        return self.request_json("POST", f"/experiments/{experiment}/reward", fields)["status"]

    def get_stats(self, experiment):
        return self.request_json("GET", f"/experiments/{experiment}/stats")

    def get_total(self, experiment, field):
        return sum(variant[field] for variant in self.get_stats(experiment)["variants"])

    def create_key(self, role, **fields):
        return self.request_json("POST", "/keys", {"role": role, **fields})["key"]


class Service(Server):
    """`settings` are `BANDITD_*` variables, in lower case and without the prefix. The default is SQLite."""

    may_fork = False
    """Whether to use `ForkedCommand` where possible. The tests do, and the benchmarks do not."""

    def __init__(self, workers=1, **settings):
        super().__init__()
        self.workers = workers
        self.settings = {"data_dir": self.directory / "data", "admin_key": ADMIN_KEY, **settings}
        self.url = f"http://127.0.0.1:{self.port}"
        self._clients = []
        self.api = self.create_client(ADMIN_KEY)

    @property
    def environment(self):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("BANDITD_")}
        return inherited | {
            f"BANDITD_{name.upper()}": str(value) for name, value in self.settings.items() if value
        }

    def get_popen_options(self):
        return {"env": self.environment}

    def build_command(self):
        return [*BANDITD_COMMAND, "serve", "--port", self.port, "--workers", self.workers]

    @property
    def _is_forkable(self):
        """A subclass or an extra variable may select other code or libraries, which a fork would not load."""
        return self.may_fork and type(self) in (Service, LongTimeoutService) and not self.extra_environment

    def create_process(self, command, **options):
        if self._is_forkable:
            return ForkedCommand(command[len(BANDITD_COMMAND) :], **options)
        return super().create_process(command, **options)

    def is_ready(self):
        with suppress(httpx.TransportError):
            return self.api.get("/readyz").is_success
        return False

    def create_client(self, key):
        self._clients.append(ApiClient(self.url, key))
        return self._clients[-1]

    def list_workers(self):
        if self.workers == 1:
            return self.list_processes()[:1]
        workers = []
        for child in self.list_processes()[1:]:
            with suppress(psutil.NoSuchProcess):
                # Exclude the resource tracker of `multiprocessing`, which is also a child process.
                if any("spawn_main" in argument for argument in child.cmdline()):
                    workers.append(child)
        return workers

    def run_cli(self, *arguments, **options):
        """Run a `banditd` command against this service and its stores."""
        environment = self.environment | {"BANDITD_URL": self.url}
        arguments = list(map(str, arguments))
        if self._is_forkable and not options:
            return run_forked_command(arguments, environment, timeout_seconds=120)
        options = {"capture_output": True, "text": True, "timeout": 120, **options}
        return subprocess.run([*BANDITD_COMMAND, *arguments], env=environment, **options)

    def execute_sql(self, statement):
        """Execute `statement` directly on the service's database, and return its rows."""
        if url := self.settings.get("database_url"):
            connection = psycopg.connect(url, autocommit=True)
        else:
            connection = sqlite3.connect(self.settings["data_dir"] / "banditd.sqlite3", isolation_level=None)
        with closing(connection):
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def get_experiment_key(self, experiment):
        """Return the integer that identifies the experiment with the id `experiment` in the database."""
        [(key,)] = self.execute_sql(f"SELECT experiment FROM experiments WHERE id = '{experiment}'")
        return key

    def __exit__(self, *_):
        for client in self._clients:
            client.close()
        super().__exit__()


class LongTimeoutService(Service):
    """A service for tests without faults, where a slow commit must not cause a `degraded` response."""

    def __init__(self, workers=1, **settings):
        super().__init__(workers, **{"choose_timeout": 1.5, **settings})
