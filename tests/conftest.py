import os
import shutil
import tempfile

import pytest

from tests.support.project import Project

pytest.register_assert_rewrite("tests.support.cases", "tests.cuda.outside")


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path):
    """No test reads the user's settings or touches their cache."""
    for name in list(os.environ):
        if name.startswith(("MAGICACHE_", "MAGI_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("MAGICACHE_DIR", str(tmp_path / "own-cache"))


@pytest.fixture(scope="session", autouse=True)
def own_temporary_folder():
    """A read-only store keeps its events there."""
    tempfile.tempdir = os.environ["TMPDIR"] = tempfile.mkdtemp()
    os.chmod(tempfile.tempdir, 0o1777)
    yield
    shutil.rmtree(tempfile.tempdir, ignore_errors=True)


@pytest.fixture(scope="session")
def torch_cache(tmp_path_factory):
    """One folder for Inductor in all cold runs, which then probe the C++ compiler only once."""
    return tmp_path_factory.mktemp("inductor")


@pytest.fixture
def project(tmp_path, torch_cache):
    return Project(tmp_path, torch_cache)


@pytest.fixture(scope="module")
def new_project(tmp_path_factory, torch_cache):
    """Makes projects for fixtures that several tests share."""
    return lambda: Project(tmp_path_factory.mktemp("project"), torch_cache)
