import collections
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

from tests.support import s3  # noqa: E402
from tests.support.marks import FRAMEWORKS  # noqa: E402
from tests.support.project import LAB, ROOT, Project, wait_for  # noqa: E402
from tests.support.site.warm_torch import ENV_SOCKET, READ_AT_IMPORT  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")
# With more ranks than cores, gloo's thread would wake, take the core from a lock's holder, and spin on that lock.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_addoption(parser):
    parser.addoption("--release", action="store_true", help="also run the tests that are marked long")


def leave_out_long_tests(config, items):
    cases = collections.Counter()
    left_out = set()
    for item in items:
        marker = item.get_closest_marker("long")
        if marker and cases[item.function] >= marker.kwargs.get("from_case", 0):
            left_out.add(item)
        cases[item.function] += 1
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("release"):
        leave_out_long_tests(config, items)
    for item in items:
        if "lab" in item.fixturenames:  # There is one lab, so one worker runs all its tests.
            item.add_marker(pytest.mark.slurm)
            item.add_marker(pytest.mark.xdist_group("lab"))
        if "current_lab" in item.fixturenames:
            item.add_marker(pytest.mark.slurm)
            item.add_marker(pytest.mark.xdist_group("current lab"))
        if item.path.parent.name == "integrations" and not item.get_closest_marker("slurm"):
            item.add_marker(FRAMEWORKS)


@pytest.fixture(autouse=True)
def own_home(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("XDG_STATE_HOME", str(home / "state"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "config"))
    monkeypatch.setenv("RESUMER_SITE_CONFIG", str(home / "site.yaml"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(home / "datasets"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/support/site"), prepend=os.pathsep)
    return home


@pytest.fixture(scope="session")
def warm_torch(tmp_path_factory):
    """The variables with which a local job's fork server need not import torch."""
    path = tmp_path_factory.mktemp("warm") / "socket"
    env = {**os.environ, **READ_AT_IMPORT, "PYTHONPATH": f"{ROOT}/tests/support/site:{ROOT}"}
    command = [sys.executable, "-u", "-m", "warm_torch", path]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        yield {ENV_SOCKET: str(path)}


@pytest.fixture
def project(tmp_path, request):
    project = Project(tmp_path / "project")
    if not request.node.get_closest_marker("cold"):
        project.env |= request.getfixturevalue("warm_torch")
    yield project
    project.close()


def require_the_lab():
    if subprocess.run([*LAB, "scontrol", "ping"], capture_output=True).returncode:
        why = os.environ.get("RESUMER_NO_LAB", "the Slurm lab is not up; scripts/test starts it")
        (pytest.fail if os.environ.get("CI") else pytest.skip)(why)


def wait_until_idle(project):
    def nodes():
        return project.call("sinfo", "--noheader", "--partition=low", "--format=%D %t").stdout.strip()

    wait_for(lambda: nodes() == "3 idle", nodes)


@pytest.fixture
def lab(tmp_path):
    """A project on the Slurm lab, whose nodes are all idle."""
    require_the_lab()
    wait_until_idle(project := Project(tmp_path / "project", on_lab=True))
    yield project
    project.close()


@pytest.fixture(scope="session")
def second_lab():
    """Slurm 26.05 or $TEST_SLURM, with a MooseFS client on each host. One that is up already is used, and left up."""
    require_the_lab()
    version = os.environ.get("TEST_SLURM", "26.05")
    folder = Path(f"/var/tmp/slurm-lab-{version}")
    command = ["env", f"SLURM_LAB={folder}", LAB[0]]
    ours = subprocess.run([*command, "run", "scontrol", "ping"], capture_output=True).returncode
    try:
        if ours:
            subprocess.run([*command, "up", "--slurm", version, "--moosefs"], check=True)
        yield command, folder / "shared"
    finally:
        if ours:
            subprocess.run([*command, "down"], check=True)


@pytest.fixture
def current_lab(second_lab):
    """An ordinary user's project on the second lab."""
    command, shared = second_lab
    project = Project(tempfile.mkdtemp(dir=shared), on_lab=True)
    os.chown(project.folder, shared.stat().st_uid, -1)
    project.prefix = [*command, "run"]
    project.env = {
        name: f"{project.folder}/.{name}"
        for name in ("XDG_STATE_HOME", "XDG_CONFIG_HOME", "RESUMER_SITE_CONFIG")
    }
    project.env["TEST_CACHE_SECONDS"] = "35"
    wait_until_idle(project)
    yield project
    project.close()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    if not s3.PROGRAM:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "minio is not installed; scripts/test installs it"
        )
    server = s3.Server(tmp_path_factory.mktemp("s3") / "data")
    yield server
    server.stop()


@pytest.fixture
def url(server, monkeypatch, tmp_path):
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    return f"s3://bucket/{tmp_path.name}"
