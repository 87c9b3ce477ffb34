"""Run npm's `oidc-provider` on loopback. `oidc_provider.js` describes its accounts."""

import os
import subprocess
from pathlib import Path

from filelock import FileLock

from tests.support.process import Server
from tests.support.programs import TOOLS_DIRECTORY, find_program

PACKAGE = "oidc-provider@9.17.0"


class OidcProvider(Server):
    """Set `redirect_uri` before it starts. As `localhost`, it is on another site than the service."""

    def __init__(self):
        super().__init__()
        self.url = f"http://localhost:{self.port}"
        self.redirect_uri = None
        self.service_settings = {
            "oidc_issuer": self.url,
            "oidc_client_id": "banditd",
            "oidc_client_secret": "the-client-secret",
        }

    def build_command(self):
        node = find_program("node", "nodejs")
        return [node, Path(__file__).with_suffix(".js"), _install_package(node), self.port, self.redirect_uri]


def _install_package(node):
    """Install the package with its dependencies on first use, and return the directory."""
    directory = TOOLS_DIRECTORY / "npm" / PACKAGE
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{directory}.lock"):
        if not (directory / "complete").exists():
            command = ["npm", "install", "--prefix", directory, "--ignore-scripts", "--no-audit", PACKAGE]
            search_path = f"{node.parent}{os.pathsep}{os.environ['PATH']}"
            subprocess.run(command, env=os.environ | {"PATH": search_path}, check=True)
            (directory / "complete").touch()
    return directory
