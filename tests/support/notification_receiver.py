"""An HTTP server that receives notifications, and verifies them with the Standard Webhooks library."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from standardwebhooks import Webhook

SECRET = "whsec_c2lnbmluZyBrZXkgb2YgdGhlIHRlc3Rz"
SECRET_PATH = "/services/private-token"


class NotificationReceiver(ThreadingHTTPServer):
    """A context manager. It responds with `status`, and only while `may_respond` is set."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.settings = {
            "notify_url": f"http://127.0.0.1:{self.server_port}{SECRET_PATH}",
            "notify_secret": SECRET,
        }
        self.status = 200
        self.may_respond = threading.Event()
        self.may_respond.set()
        self.requests = []
        """The `webhook-id` and the verified body of each request."""

    def list_bodies(self, notification_type=None):
        return [body for _, body in self.requests if notification_type in (None, body["type"])]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *_):
        self.may_respond.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = Webhook(SECRET).verify(
            self.rfile.read(int(self.headers["content-length"])), dict(self.headers)
        )
        self.server.requests.append((self.headers["webhook-id"], body))
        self.server.may_respond.wait()
        self.send_response(self.server.status)
        self.send_header("location", "/redirected")
        self.end_headers()

    def log_message(self, *_):
        pass
