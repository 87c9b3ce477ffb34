"""Run a `banditd` command in a fork of a process that has imported the service already.

Imports are three quarters of the time that the service takes to start, and the suite starts it often.
"""

import atexit
import gc
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from multiprocessing import forkserver
from unittest.mock import patch

lazy from banditd.cli import main

PRELOADED_MODULES = [
    __name__,
    "alembic.command",
    "banditd.cli",
    "banditd.database.backends.postgres",
    "banditd.database.backends.sqlite",
    "banditd.server.app",
    "banditd.server.run",
    "banditd.server.startup",
    "uvloop",
]


class ForkedCommand:
    """The part of `subprocess.Popen` that the tests use. `stdout` and `stderr` must be files with a path."""

    def __init__(self, arguments, *, stdout, stderr, cwd, env):
        self._arguments = arguments
        self._process = _start_fork_server().Process(
            target=_run_command, args=(arguments, stdout.name, stderr.name, cwd, env)
        )
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self._arguments, timeout)
        return self.returncode

    def send_signal(self, signal_number):
        if self.returncode is None:
            os.kill(self.pid, signal_number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()


def run_forked_command(arguments, environment, timeout_seconds):
    """Run a command to its end, and return a `subprocess.CompletedProcess` with its output as text."""
    with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
        command = ForkedCommand(arguments, stdout=stdout, stderr=stderr, cwd=os.curdir, env=environment)
        try:
            exit_code = command.wait(timeout_seconds)
        finally:
            command.kill()
        return subprocess.CompletedProcess(arguments, exit_code, stdout.read(), stderr.read())


@cache
def _start_fork_server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES, on_error="fail")
    # prometheus-client selects its multiprocess mode on import. Each fork then moves to its own directory.
    metrics_directory = tempfile.mkdtemp(prefix="banditd-test-")
    atexit.register(shutil.rmtree, metrics_directory, ignore_errors=True)
    with patch.dict(os.environ, PROMETHEUS_MULTIPROC_DIR=metrics_directory):
        forkserver.ensure_running()
    return context


def _run_command(arguments, stdout_path, stderr_path, working_directory, environment):
    gc.freeze()  # A collection would copy every page that the fork shares with its parent.
    for descriptor, path in (1, stdout_path), (2, stderr_path):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.stdin = None  # uvicorn would pass its descriptor, which is not inheritable, to the workers.
    os.chdir(working_directory)
    metrics_directory = os.environ["PROMETHEUS_MULTIPROC_DIR"]
    os.environ.clear()
    os.environ.update(environment, PROMETHEUS_MULTIPROC_DIR=metrics_directory)
    main(arguments, prog_name="banditd")
