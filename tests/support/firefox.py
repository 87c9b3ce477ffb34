"""Firefox, driven by WebDriver. Playwright needs its own build, or commands that Firefox ESR lacks."""

import shutil
from contextlib import contextmanager

import httpx

from tests.support.process import Server, find_free_port, release_port
from tests.support.programs import find_program

_PREFERENCES = {
    # Every host name resolves to loopback, so that the browser's background services reach nothing.
    "network.dns.forceResolve": "127.0.0.1",
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    # One content process starts faster than one per site.
    "fission.autostart": False,
    "dom.ipc.processCount": 1,
    "dom.ipc.processPrelaunch.enabled": False,
}
_MOUSE_BUTTONS = {"left": 0, "middle": 1, "right": 2}


class _Geckodriver(Server):
    def __init__(self):
        super().__init__()
        self.websocket_port = find_free_port()

    def build_command(self):
        ports = ["--port", self.port, "--websocket-port", self.websocket_port]
        return [find_program("geckodriver", "geckodriver"), *ports, "--profile-root", self.directory]

    def stop(self):
        self.kill()
        release_port(self.websocket_port)


class FirefoxContext:
    """The part of Playwright's `BrowserContext` that tests of both browsers use."""

    def __init__(self, client):
        self._client = client
        self._current_handle = None

    def send_command(self, method, path, body=None, handle=None):
        """Send a WebDriver command, to the tab `handle` if given, and return its value."""
        if handle and handle != self._current_handle:
            self.send_command("POST", "window", {"handle": handle})
            self._current_handle = handle
        response = self._client.request(method, path, json=body)
        assert response.is_success, response.text
        return response.json()["value"]

    @property
    def pages(self):
        return [FirefoxPage(self, handle) for handle in self.send_command("GET", "window/handles")]

    def new_page(self):
        window = self.send_command("POST", "window/new", {"type": "tab"}, self.pages[0].handle)
        return FirefoxPage(self, window["handle"])


class FirefoxPage:
    """The part of Playwright's `Page` that tests of both browsers use."""

    def __init__(self, context, handle):
        self.context, self.handle = context, handle

    def _send_command(self, path, body):
        return self.context.send_command("POST", path, body, self.handle)

    def goto(self, url):
        self._send_command("url", {"url": url})

    def evaluate(self, expression, argument=None):
        script = (
            f"const value = ({expression}); return typeof value == 'function' ? value(arguments[0]) : value"
        )
        return self._send_command("execute/sync", {"script": script, "args": [argument]})

    def click(self, selector, button="left"):
        element = self._send_command("element", {"using": "css selector", "value": selector})
        actions = [
            {"type": "pointerMove", "origin": element, "x": 0, "y": 0},
            *({"type": kind, "button": _MOUSE_BUTTONS[button]} for kind in ("pointerDown", "pointerUp")),
        ]
        self._send_command("actions", {"actions": [{"type": "pointer", "id": "mouse", "actions": actions}]})

    def close(self):
        self.context.send_command("DELETE", "window", handle=self.handle)


@contextmanager
def launch_firefox():
    """Yield the `FirefoxContext` of a headless Firefox that reaches only loopback addresses."""
    executable = shutil.which("firefox-esr") or find_program("firefox", "firefox")
    options = {"binary": str(executable), "args": ["-headless"], "prefs": _PREFERENCES}
    with (
        _Geckodriver() as driver,
        httpx.Client(base_url=f"http://127.0.0.1:{driver.port}", timeout=120, trust_env=False) as client,
    ):
        context = FirefoxContext(client)
        capabilities = {"capabilities": {"alwaysMatch": {"moz:firefoxOptions": options}}}
        session_id = context.send_command("POST", "session", capabilities)["sessionId"]
        client.base_url = client.base_url.join(f"session/{session_id}/")
        yield context
