"""Browser test support: Chromium, a static site on a separate origin, and files from npm packages."""

import mimetypes
import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from filelock import FileLock
from playwright.sync_api import expect, sync_playwright

from tests.support.programs import TOOLS_DIRECTORY, find_program

_EXECUTABLE_NAMES = ("chromium", "chromium-browser", "google-chrome")
_CHROMIUM_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost, EXCLUDE *.localhost",
]

expect.set_options(timeout=30_000)


@contextmanager
def launch_chromium():
    """Yield a Playwright `Browser` that resolves only loopback host names.

    Use it in module-scoped fixtures only: while it is open, Playwright keeps an event loop running
    in this thread, so `asyncio.run` and a second `launch_chromium()` fail.
    """
    with sync_playwright() as playwright:
        executable = next(filter(None, map(shutil.which, _EXECUTABLE_NAMES)), None)
        if not executable and not Path(playwright.chromium.executable_path).exists():
            _download_chromium()
        with playwright.chromium.launch(executable_path=executable, args=_CHROMIUM_ARGUMENTS) as browser:
            yield browser


def _download_chromium():
    command = [sys.executable, "-m", "playwright", "install", "chromium"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(
            "These tests need Chromium. None is on PATH, and Playwright could not download its own. "
            f"Install one, as with `apt-get install chromium`.\n{(result.stdout + result.stderr)[-600:]}"
        )


def extend_page_timers(page):
    """Multiply `setTimeout` delays by 30, so that a busy machine does not trigger client timeouts."""
    page.add_init_script(
        "{ const original = setTimeout; setTimeout = (callback, ms = 0) => original(callback, 30 * ms); }"
    )
    return page


@contextmanager
def serve_site(files):
    """Serve `files`, a dict of path to text that is read on each request, and yield the site's origin."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = urlsplit(self.path).path
            text = files.get(path, files.get(path.removeprefix("/")))
            body = (text or "").encode()
            # A 404 for the favicon would appear as an error in the browser console.
            missing_status = 204 if path == "/favicon.ico" else 404
            self.send_response(missing_status if text is None else 200)
            self.send_header("content-type", f"{mimetypes.guess_type(path)[0] or 'text/html'}; charset=utf-8")
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def fetch_npm_file(package, version, path):
    """Return the `Path` of a file in an npm package, downloading the package into .tools on first use."""
    package_directory = TOOLS_DIRECTORY / "npm" / f"{package.replace('/', '-')}-{version}"
    package_directory.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{package_directory}.lock"):
        if not (package_directory / "complete").exists():
            search_path = f"{find_program('node', 'nodejs').parent}{os.pathsep}{os.environ['PATH']}"
            archive = subprocess.check_output(
                ["npm", "pack", "--loglevel=error", f"{package}@{version}"],
                cwd=package_directory,
                env=os.environ | {"PATH": search_path},
                text=True,
            )
            subprocess.run(["tar", "xzf", archive.strip()], cwd=package_directory, check=True)
            (package_directory / "complete").touch()
    return (package_directory / "package" / path).resolve(strict=True)
