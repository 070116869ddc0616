"""Deep fingerprints: equal for equal code and state, different for any change that the code could see."""

import importlib.util
import sys
import types

import pytest

from magicache.errors import Unportable
from magicache.keys.behaviour import behaviour, user_parts


def load(source):
    module = sys.modules["subject"] = types.ModuleType("subject")
    exec(source, vars(module))
    return module.f


@pytest.fixture(autouse=True)
def no_subject_left():
    yield
    sys.modules.pop("subject", None)


@pytest.mark.parametrize(
    "source",
    [
        "def f(): return VALUE",
        "K = VALUE\ndef f(): return K",
        "def g(k=VALUE): return k\ndef f(): return g()",
        "def make(k): return lambda: k\nf = make(VALUE)",
        "T = {'a': [1, {VALUE}]}\ndef f(): return [T for _ in ()]",
        "class C:\n k = VALUE\n def __call__(self): return self.k\nf = C()",
        "class B:\n def m(self): return VALUE\nclass C(B): pass\ndef f(): return C().m()",
        "class C:\n __slots__ = ('k',)\nf = C()\nf.k = VALUE",
        "import functools\nf = functools.partial(max, VALUE)",
        "import functools\n@functools.cache\ndef g(): return VALUE\ndef f(): return g()",
        "import types\nm = types.ModuleType('m')\nm.k = VALUE\ndef f(): return m.k",
        "import types\nm = types.ModuleType('m')\nm.k = VALUE\ndef f(): return getattr(m, 'k')",
        "K = VALUE\ndef f():\n import subject\n return subject.K",
        "import torch\nK = VALUE\n@torch.no_grad()\ndef f(): return K",
        "import enum\nclass E(enum.Enum):\n A = VALUE\ndef f(): return E.A.value",
        "import dataclasses\n@dataclasses.dataclass\nclass D:\n k: int\nf = D(VALUE)",
        "import torch\nT = torch.full([1], VALUE)\ndef f(): return T",
        "def f(): return f.k\nf.k = VALUE",
        "def f(n): return g(n) + VALUE\ndef g(n): return n and f(n - 1)",
    ],
)
def test_a_change_anywhere_in_reach_changes_the_fingerprint_and_a_comment_does_not(source):
    first, moved, changed = (
        behaviour(load(comment + source.replace("VALUE", value)))
        for comment, value in (("", "1"), ("#\n", "1"), ("", "2"))
    )
    assert first == moved != changed


@pytest.mark.parametrize("read", ["os.environ['K']", "os.environ.get('K', '')", "os.getenv('K')", "'K' in os.environ"])
def test_a_named_environment_variable_counts_and_no_other(read, monkeypatch):
    function = load(f"import os\ndef f(): return {read}")
    unset = behaviour(function)
    monkeypatch.setenv("OTHER", "1")
    assert behaviour(function) == unset
    monkeypatch.setenv("K", "1")
    assert behaviour(function) != unset


@pytest.mark.parametrize(
    "source",
    [
        "import os\ndef f(name): return os.environ[name]",
        "import os\ndef f(name): return os.getenv('PREFIX_' + name)",
        "def f(): return open('x').read()",
        "import time\ndef f(): return time.time()",
        "from random import random\ndef f(): return random()",
        "import itertools\nC = itertools.count()\ndef f(): return next(C)",
    ],
)
def test_what_cannot_be_known_is_refused(source):
    with pytest.raises(Unportable):
        behaviour(load(source))


def test_a_triton_kernel_is_known_by_its_source_and_constants(tmp_path):
    pytest.importorskip("triton")
    text = """import triton, triton.language as tl
GAIN = tl.constexpr({})
@triton.jit
def inner(x): return x * GAIN + {}
@triton.jit
def kernel(pointer): tl.store(pointer, inner(tl.load(pointer)))
"""
    prints = []
    for number, values in enumerate([(2, 0), (2, 0), (3, 0), (2, 1)]):
        (tmp_path / f"{number}.py").write_text(text.format(*values))
        spec = importlib.util.spec_from_file_location("subject", tmp_path / f"{number}.py")
        module = sys.modules["subject"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        assert user_parts(module.kernel) == [module.kernel]
        prints.append(behaviour(module.kernel))
    assert prints[0] == prints[1]
    assert len(set(prints)) == 3
