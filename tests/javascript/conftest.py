import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.javascript.visitor import Visitor
from tests.support.browser import launch_chromium, serve_site
from tests.support.firefox import launch_firefox
from tests.support.programs import ROOT
from tests.support.relay import run_relay

USER_AGENT = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 Chrome/150.0.0.0 Safari/537.36"
"""Headless Chromium's own is a crawler's, when a server forwards it."""


@pytest.fixture
def api(embedded):
    return embedded.api


@pytest.fixture
def relay(embedded):
    with run_relay(embedded.port) as relay:
        yield relay


@pytest.fixture(scope="session")
def key(embedded):
    return embedded.api.create_key("browser")


@pytest.fixture(scope="session")
def server_key(embedded):
    return embedded.api.create_key("server")


@pytest.fixture(scope="module")
def chromium_page():
    with launch_chromium() as browser, browser.new_context(user_agent=USER_AGENT) as context:
        yield context.new_page()


@pytest.fixture(scope="module")
def firefox_page():
    with launch_firefox() as context:
        yield context.pages[0]


@pytest.fixture(params=["chromium", "firefox"])
def page(request):
    """A module's tests share one tab per browser. Each site has its own origin, and so its own storage."""
    return request.getfixturevalue(f"{request.param}_page")


@pytest.fixture
def visitor(page, relay, key):
    files = {}
    with serve_site(files) as origin:
        visitor = Visitor(page, origin, files, relay, key)
        yield visitor
        for other_page in page.context.pages[1:]:
            other_page.close()
        visitor.assert_no_errors()
        # A later site may get the same port, and cookies are shared by all ports.
        page.evaluate("""() => {
          try { window.banditd?.consent(false); localStorage.clear(); sessionStorage.clear(); } catch {}
        }""")


@pytest.fixture(scope="session")
def project_directory():
    """A project that has installed the package's tarball. It finds React and Next.js in the checkout."""
    (ROOT / "dist").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "dist") as directory:
        Path(directory, "package.json").write_text('{"type": "module"}')
        npm = ["npm", "--offline", "--silent", "--no-audit", "--no-fund", "--no-update-notifier"]
        tarball = subprocess.check_output([*npm, "pack", ROOT / "javascript"], cwd=directory, text=True)
        subprocess.run([*npm, "install", f"./{tarball.strip()}"], cwd=directory, check=True)
        yield Path(directory)
