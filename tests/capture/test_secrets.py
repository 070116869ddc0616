"""What may be a secret is in no file of the store, and in no line of the log."""

import pytest

from magicache.config import Settings
from magicache.store import open_store
from magicache.store.inventory import take_inventory
from tests.support.cases import assert_hit, assert_right, assert_stored, names_in


def has_secret(content):
    return any(secret in content.lower() for secret in (b"dummysecret", b"qzx77", b"77xzq"))


@pytest.fixture(scope="module", params=["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def runs(request, new_project):
    project = new_project()
    return project, *(project.cases("secrets", RUN=run, BACKEND=request.param) for run in (1, 2))


@pytest.mark.parametrize("name", names_in("secrets"))
def test_a_frame_finds_its_secret_again_or_says_why_it_is_not_stored(runs, name):
    _, cold, warm = runs
    if fallback := cold[name]["facts"].get("fallback"):
        assert_right(warm[name])
        assert any(fallback in line for line in cold[name]["log"])
    else:
        assert_stored(cold[name])
        assert_hit(warm[name])
    assert not has_secret(str(cold[name]["log"] + warm[name]["log"]).encode())


def test_no_file_holds_a_secret(runs):
    store = open_store(Settings(dir=runs[0].cache))
    variants = [entry.variant for entry in take_inventory(store.local).entries]
    blobs = {f"{each.tag}: {role}": store.read(each, role) for each in variants for role in each.blobs}
    files = {str(path): path.read_bytes() for path in runs[0].cache.rglob("*") if path.is_file()}
    assert len(blobs) > 50
    assert [name for name, content in (blobs | files).items() if has_secret(content)] == []


def test_another_secret_is_a_miss_whose_reason_shows_only_public_strings(project):
    project.write(
        "main.py",
        """
        import sys, types, torch, magicache
        config = types.SimpleNamespace(word=sys.argv[1])
        print(magicache.compile(lambda x: (x * len(config.word), config.word), backend="eager")(torch.ones(1))[1])
        """,
    )
    words = ["dummysecret1", "dummysecret2", "tanh", "dummysecret1"]
    runs = [project.run("main.py", word, MAGICACHE_LOG="info") for word in words]
    assert [run.stdout.strip() for run in runs] == words
    assert "config.word: text changed" in runs[1].stderr
    assert "config.word: text → 'tanh'" in runs[2].stderr
    assert "loaded" in runs[3].stderr
    assert not any(has_secret(path.read_bytes()) for path in project.cache.rglob("*") if path.is_file())
