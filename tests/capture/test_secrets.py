"""What may be a secret is in no file of the store, and in no line of the log."""

import pytest

from tests.support.cases import assert_hit, assert_right, assert_stored, names_in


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
    assert "dummysecret" not in str(cold[name]["log"] + warm[name]["log"]).lower()


def test_no_file_holds_a_secret(runs):
    """These blobs are too small to be compressed."""
    contents = [path.read_bytes() for path in runs[0].cache.rglob("*") if path.is_file()]
    assert len(contents) > 20 and not any(content.startswith(b"magicache/1 zstd") for content in contents)
    assert not [content[:200] for content in contents if b"dummysecret" in content.lower()]
