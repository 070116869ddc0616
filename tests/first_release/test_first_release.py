"""What was written against release d870568, and what it stored, still works.

That release made the files here, but for the pickled models, which releases 8839d42 and 00e3b16 made.
"""

import json
import shutil
from pathlib import Path

import pytest

from magicache import config
from magicache.cli import main
from tests.cli.conftest import cli, store  # noqa: F401
from tests.cli.records import data, ids

HERE = Path(__file__).parent
SURFACE = json.loads((HERE / "surface.json").read_text())


@pytest.fixture
def old(cli, store, tmp_path, monkeypatch):  # noqa: F811
    """The command line, on a copy of that release's store."""
    shutil.copytree(HERE / "store", store.settings.dir)
    shutil.copy(HERE / "all.bundle", tmp_path / "out.bundle")
    monkeypatch.chdir(tmp_path)
    return cli


def test_its_settings_verbs_and_flags_are_all_there():
    assert config.variables().keys() >= set(SURFACE["settings"])
    for verb, flags in SURFACE["flags"].items():
        assert {flag for option in main.get_command(None, verb).params for flag in option.opts} >= set(flags)


@pytest.mark.parametrize("command", SURFACE["fields"])
def test_each_verb_reads_its_store_and_prints_its_json_fields(old, command):
    printed = data(old(*command.split(), "--json"))
    assert (printed[0] if isinstance(printed, list) else printed).keys() >= set(SURFACE["fields"][command])


def test_its_store_is_whole_and_so_is_a_copy_by_its_bundle_or_by_ours(old, tmp_path):
    listed, verified = ids(old), data(old("verify", "--json"))
    assert len(listed) >= 2 and verified["problems"] == []
    for variant in listed:
        assert "Premises" in old("show", variant, "--premises", "--graph").stdout
    old("export", "new.bundle")
    for bundle in ("out.bundle", "new.bundle"):
        old("import", bundle, dir=tmp_path / f"from-{bundle}")
        assert ids(old, dir=tmp_path / f"from-{bundle}") == listed
        assert data(old("verify", "--json", dir=tmp_path / f"from-{bundle}"))["blobs"] == verified["blobs"]


def test_its_last_fallback_is_explained_from_its_variant(old):
    told, as_it_told = data(old("explain", "--json")), json.loads((HERE / "explain.json").read_text())
    assert [told[field] for field in ("tag", "variant", "mode")] == [as_it_told[f] for f in ("tag", "variant", "mode")]
    assert told["fallback"] and as_it_told["fallback"].endswith(told["fallback"])


@pytest.mark.parametrize("models", ["models.pickle", "models-00e3b16.pickle"])
def test_its_program_runs_on_its_store_and_its_pickled_models_load(project, models):
    shutil.copytree(HERE / "store", project.cache)
    run = project.run(HERE / "program.py", "load", HERE / models, MAGICACHE_LOG="info")
    assert "Net.forward in" in next(line for line in run.stderr.splitlines() if "an older magicache stored it" in line)
