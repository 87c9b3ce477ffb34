"""Server processes that a test can start, stop, kill and freeze, and the ports that they listen on."""

import atexit
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

# The ephemeral range starts at 32768 on Linux and at 49152 on macOS.
PORT_RANGE = range(20_000, 32_000, 2)

_lock_sockets = {}


def find_free_port():
    """Return an unused port, reserved until `release_port` is called or this process exits.

    Binding to port 0 and closing the socket is not enough: until the server binds the port, and whenever
    it restarts, the kernel can give that port to another process. Instead, servers use even ports below
    the ephemeral range, and the process that owns port N keeps port N + 1 bound as an inter-process lock.
    """
    for port in random.SystemRandom().sample(PORT_RANGE, len(PORT_RANGE)):
        lock_socket = socket.socket()
        try:
            lock_socket.bind(("127.0.0.1", port + 1))
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            lock_socket.close()
            continue
        _lock_sockets[port] = lock_socket
        return port
    raise RuntimeError(f"no free port between {PORT_RANGE.start} and {PORT_RANGE.stop}")


def release_port(port):
    if lock_socket := _lock_sockets.pop(port, None):
        lock_socket.close()


@atexit.register
def _release_all_ports():
    for port in list(_lock_sockets):
        release_port(port)


def wait_until(condition, timeout_seconds=15):
    """Poll `condition` until it returns a truthy value without failing an assertion, and return the value."""
    deadline, delay_seconds = time.monotonic() + timeout_seconds, 0.02
    while True:
        try:
            result = condition()
            assert result, f"condition still returns {result!r} after {timeout_seconds} s"
            return result
        except AssertionError:
            if time.monotonic() > deadline:
                raise
        time.sleep(delay_seconds)
        delay_seconds = min(1.2 * delay_seconds, 0.1)


def is_alive(process):
    """Return whether any thread of a `psutil.Process` has not exited.

    A process is a zombie once its main thread has exited, but its sockets stay open until the last one has.
    """
    try:
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


class Server:
    """A context manager that runs a server. Its temporary directory and port persist across restarts."""

    stop_signal = signal.SIGTERM

    def __init__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="banditd-test-"))
        self.port = find_free_port()
        self.process = None
        self.extra_environment = {}

    def build_command(self):
        raise NotImplementedError

    def is_ready(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), timeout=1):
            return True
        return False

    def get_popen_options(self):
        """Return additional keyword arguments for `subprocess.Popen`."""
        return {}

    def launch(self):
        """Start the process without waiting for it to be ready."""
        with (self.directory / "log").open("ab") as log:
            command = [str(argument) for argument in self.build_command()]
            options = self.get_popen_options()
            options["env"] = {**options.get("env", os.environ), **self.extra_environment}
            self.process = self.create_process(command, stdout=log, stderr=log, cwd=self.directory, **options)
        return self

    def create_process(self, command, **options):
        return subprocess.Popen(command, **options)

    def wait_until_ready(self):
        wait_until(lambda: self.process.poll() is not None or self.is_ready(), timeout_seconds=90)
        exit_code = self.process.poll()
        assert exit_code is None, f"{type(self).__name__} exited with code {exit_code}:\n{self.log}"
        return self

    def start(self):
        return self.launch().wait_until_ready()

    @property
    def log(self):
        """The stdout and stderr of every run so far."""
        return (self.directory / "log").read_text()

    def list_processes(self):
        """Return the server process followed by its descendants, or an empty list if it is not running."""
        if self.process is None or self.process.poll() is not None:
            return []
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def stop(self):
        """Send `stop_signal`, and kill the server if it is still running after 20 seconds."""
        if self.list_processes():
            self.process.send_signal(self.stop_signal)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(20)
            self.kill()

    def kill(self):
        """Kill the server and its descendants, and wait until all of them have exited."""
        if processes := self._suspend_processes():
            _send_signal(processes, signal.SIGKILL)
            self.process.wait()
            # A surviving child would block a restart by holding the port or Postgres' shared memory.
            wait_until(lambda: not any(map(is_alive, processes)))

    @contextmanager
    def freeze(self):
        """Suspend the server and its descendants for the duration of the block."""
        processes = self._suspend_processes()
        try:
            yield
        finally:
            _send_signal(processes, signal.SIGCONT)

    def _suspend_processes(self):
        # Suspend the parent before listing its children, so that it cannot fork one that the list misses.
        _send_signal(self.list_processes()[:1], signal.SIGSTOP)
        processes = self.list_processes()
        _send_signal(processes, signal.SIGSTOP)
        return processes

    def __enter__(self):
        try:
            return self if self.process else self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self.stop()
        release_port(self.port)
        shutil.rmtree(self.directory, ignore_errors=True)


def _send_signal(processes, signal_number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)
