"""A release loads only variants of its own ARTIFACT_VERSION. So that has to move with what is stored and checked."""

import ast
import hashlib

from magicache.keys.factors import ARTIFACT_VERSION
from tests.support.project import ROOT

# These decide what a variant holds, how it is loaded, and what is checked before that.
PARTS = "artifacts capture cpython fingerprint keys premises replay runtime state torch_compat store/records.py"
# Version -> the digest of those parts. After a change to them, add a line and raise ARTIFACT_VERSION.
# Replace the last digest instead only if no stored variant can be wrong, or fail to load, under the new code.
DIGESTS = {2: "570b6ff86e548c50", 3: "0ddcd22a1deb169c", 4: "ceb4a3676f50cdb4"}


def digest(sources):
    """Comments, docstrings, annotations and layout do not count."""
    return hashlib.sha256(repr([plain(ast.parse(source)) for source in sources]).encode()).hexdigest()[:16]


def plain(node):
    if isinstance(node, list):
        return [plain(item) for item in node if not (isinstance(item, ast.Expr) and type(item.value) is ast.Constant)]
    if isinstance(node, ast.AST):
        fields = [value for name, value in ast.iter_fields(node) if name not in ("annotation", "returns")]
        return [type(node).__name__, *(plain(value) for value in fields if value not in (None, []))]
    return repr(node)


def test_the_version_has_moved_with_what_is_stored_and_checked():
    places = [ROOT / "magicache" / part for part in PARTS.split()]
    paths = [path for place in places for path in (sorted(place.rglob("*.py")) if place.is_dir() else [place])]
    assert max(DIGESTS) == ARTIFACT_VERSION
    assert digest(path.read_text() for path in paths) == DIGESTS[ARTIFACT_VERSION], "see the comment at DIGESTS"


def test_the_digest_sees_code_and_not_comments():
    assert digest(["def f(x): return x + 1"]) == digest(['def f(x: int):\n  "Adds."\n  return x + 1  # one'])
    assert digest(["def f(x): return x + 1"]) != digest(["def f(x): return x + 0"])
