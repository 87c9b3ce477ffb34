import shutil
import subprocess
import sys
import sysconfig
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.programs import ROOT
from tests.support.service import LongTimeoutService


@pytest.fixture(scope="module")
def install_directory(tmp_path_factory):
    """Build a wheel from the files that .dockerignore allows, install it, and return the target directory."""
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("installed")
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        if line.startswith("!"):
            path, destination = ROOT / line[1:], source / line[1:]
            destination.parent.mkdir(exist_ok=True)
            if path.is_dir():
                shutil.copytree(path, destination, symlinks=True)  # Docker also copies links as links.
            else:
                shutil.copy(path, destination)
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=source, check=True)
    [wheel] = source.glob("dist/*.whl")
    install = ["pip", "install", "--offline", "--no-cache", "--no-deps", "--python", sys.executable]
    subprocess.run([sys.executable, "-m", "uv", *install, "--target", target, wheel], check=True)
    return target


class InstalledService(LongTimeoutService):
    def __init__(self, target):
        super().__init__()
        self.target = target

    def get_popen_options(self):
        return {"env": self.environment | {"PYTHONPATH": f"{self.target}:{sysconfig.get_path('purelib')}"}}

    def build_command(self):
        # Without `site`, Python does not follow the development install back to the checkout.
        return [sys.executable, "-S", self.target / "bin/banditd", "serve", "--port", self.port]


def list_files(directory):
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {path for path in paths if "__pycache__" not in path.parts}


def test_wheel_contains_all_package_files_and_migrations(install_directory):
    wheel_files = list_files(install_directory / "banditd")
    assert list_files(ROOT / "service/banditd") - wheel_files == set()
    assert list_files(ROOT / "migrations") == list_files(install_directory / "banditd/migrations")
    assert {".lua", ".html", ".js", ".css", ".typed"} <= {path.suffix for path in wheel_files}


def test_wheel_serves_outside_the_checkout(install_directory):
    with InstalledService(install_directory) as service:
        experiment = service.api.create_experiment()
        service.api.choose(experiment, "visitor")
        assert service.api.reward(experiment, unit_id="visitor") == "counted"
        for page in ("/console", "/docs", "/banditd.js", "/metrics"):
            assert service.api.get(page, follow_redirects=True).status_code == 200, page
        assert "Traceback" not in service.log


def test_lock_file_satisfies_every_dependency():
    """The image installs the packages in requirements.lock without resolving their dependencies."""
    lines = (ROOT / "requirements.lock").read_text().splitlines()
    locked = dict(line.split()[0].split("==") for line in lines if line[:1].isalnum())
    for line in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]:
        requirement = Requirement(line)
        assert locked.get(canonicalize_name(requirement.name), "0") in requirement.specifier, (
            f"{line}: run make lock"
        )


def test_image_installs_the_parquet_extra():
    [line] = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"][
        "parquet"
    ]
    assert f"-c requirements-dev.lock {Requirement(line).name}\n" in (ROOT / "deploy/Dockerfile").read_text()
    assert "!requirements-dev.lock\n" in (ROOT / ".dockerignore").read_text()
