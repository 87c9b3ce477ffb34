"""An HTTP proxy in front of the real service that injects delays, lost responses and error statuses."""

import json
import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SLOW_DELAY_SECONDS = 0.2


class Relay(ThreadingHTTPServer):
    """Applies the next item of `faults` to each POST request, or `fault` once that list is empty.

    "hold" delays the request until `release` is set, "late" delays the response until then, "slow" delays
    the request by SLOW_DELAY_SECONDS, "drop" discards the request, "lose" discards the response, "busy"
    responds 503 with a Retry-After of one hour, and an integer responds with that status.
    `script_fault` applies to each GET request.
    """

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = upstream
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.faults, self.fault, self.script_fault = [], None, None
        self.release = threading.Event()
        self.methods, self.bodies = [], []
        self.date = None

    def handle_error(self, request, client_address):
        """Ignore errors, which occur when a client times out and closes its connection."""


class _Handler(BaseHTTPRequestHandler):
    def forward_request(self):
        relay = self.server
        fault = relay.script_fault if self.command == "GET" else None
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        relay.methods.append(self.command)
        if self.command == "POST":
            relay.bodies.append(json.loads(body))
            fault = relay.faults.pop(0) if relay.faults else relay.fault
        if fault == "drop":
            return
        if fault == "busy":
            self.send_response_only(503)
            self.send_header("retry-after", "3600")
            self.end_headers()
            return
        if isinstance(fault, int):
            self.send_error(fault)
            return
        if fault == "hold":
            relay.release.wait(20)
        if fault == "slow":
            time.sleep(SLOW_DELAY_SECONDS)
        with closing(HTTPConnection("127.0.0.1", relay.upstream)) as service:
            service.request(self.command, self.path.removeprefix("/behind/a/proxy"), body, self.headers)
            response = service.getresponse()
            content = response.read()
        if fault == "late":
            relay.release.wait(20)
        if fault != "lose":
            self.send_response_only(response.status)
            for name, value in response.headers.items():
                self.send_header(name, (name == "date" and relay.date) or value)
            self.send_header("connection", "close")
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST = do_OPTIONS = forward_request

    def send_error(self, code, *_):
        """Respond as a proxy does that allows cross-origin requests."""
        self.send_response_only(code)
        self.send_header("access-control-allow-origin", "*")
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def run_relay(upstream_port):
    with Relay(upstream_port) as relay:
        threading.Thread(target=relay.serve_forever, args=[0.005]).start()
        try:
            yield relay
        finally:
            relay.release.set()
            relay.shutdown()
