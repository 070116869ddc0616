"""Leaving out what nothing has touched since it was listed never hides a patch."""

import functools
import importlib
import sys

import pytest

from magicache.capture.untraced import listing
from magicache.keys.patches import patches
from magicache.state import owners

LIBRARY = """
import functools

def decorated(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)
    return wrapper

def plain():
    return 1

@decorated
def wrapped():
    return 1

class Class:
    def method(self):
        return 1
"""


def ours(*args):
    return 2


def with_one_cell(cell):
    return lambda *args: cell


class Ours:
    def method(self):
        return 2


CHANGES = {
    "function": lambda library: setattr(library, "plain", ours),
    "method": lambda library: setattr(library.Class, "method", functools.partial(ours)),
    "class": lambda library: setattr(library, "Class", Ours),
    "code": lambda library: setattr(library.plain, "__code__", ours.__code__),
    "code of a decorator": lambda library: setattr(library.wrapped, "__code__", with_one_cell(2).__code__),
}


@pytest.fixture
def library(tmp_path, monkeypatch):
    """A module that counts as one of torch's own, and whose functions have run."""
    folder, name = tmp_path / "torch", "torch.listed_for_a_test"
    folder.mkdir()
    (folder / "listed_for_a_test.py").write_text(LIBRARY)
    monkeypatch.setattr(owners, "TORCH_FOLDER", f"{folder}/")
    monkeypatch.setattr(sys.modules["torch"], "__path__", [str(folder)])
    monkeypatch.setattr(listing, "_modules", {})
    monkeypatch.setattr(listing, "have_run", lambda codes: lambda: [True] * len(codes))
    module = importlib.import_module(name)
    yield module
    del sys.modules[name], sys.modules["torch"].listed_for_a_test
    owners.owner_of_file.cache_clear()


def test_untouched_functions_are_not_in_doubt(library):
    listed = listing.listing(library.__name__)
    assert listed[library.__name__]["Class"] == "method"
    assert listing.in_doubt(listed) == {library.__name__: {}}


@pytest.mark.parametrize("change", CHANGES)
def test_a_patch_since_the_listing_is_found(library, change):
    listed = listing.listing(library.__name__)
    assert not patches("torch", listed, {})
    CHANGES[change](library)
    assert patches("torch", listing.in_doubt(listed), {}) == patches("torch", listed, {}) != {}


@pytest.mark.parametrize("change", CHANGES)
def test_a_patch_is_found_after_the_next_listing(library, change):
    listing.listing(library.__name__)
    CHANGES[change](library)
    assert patches("torch", listing.in_doubt(listing.listing(library.__name__)), {})
