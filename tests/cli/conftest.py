import os

import pytest
from click.testing import CliRunner

from magicache.cli import main
from magicache.config import Settings
from magicache.store import Store
from tests.store.conftest import _fresh_report, redis_client, redis_port, remote, s3_port  # noqa: F401
from tests.store.samples import environment


@pytest.fixture
def store(tmp_path):
    store = Store(Settings(dir=str(tmp_path / "store")))
    yield store
    store.close()


@pytest.fixture
def cli(store):
    """Runs a verb in this process, on the test's store. Keywords are MAGICACHE_* settings."""

    def invoke(*arguments, code=0, input=None, **settings):
        env = dict.fromkeys(os.environ) | environment(**{"dir": store.settings.dir} | settings)
        result = CliRunner().invoke(main, list(map(str, arguments)), env=env, input=input, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return invoke
