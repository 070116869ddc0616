"""The premises of observed code hold for equal code and state, and for no change that the code could see."""

import contextlib
import importlib.util
import locale
import subprocess
import sys
import types
import warnings
from unittest import mock

import numpy
import pytest
import torch

from magicache.capture.untraced.instructions import Observer
from magicache.capture.untraced.reads import Reads, named_roots
from magicache.capture.untraced.roots import Watch
from magicache.cpython.events import listening
from magicache.fingerprint.depths import definition
from magicache.premises.check import Checks, check
from magicache.premises.scope import Roots


def observed(function):
    observer = Observer(reads := Reads({}))
    observer.base = sys._getframe()
    reads.add_root(function)
    with listening(observer) as switch:
        switch(True)
        function()
        switch(False)
    reads.check_unchanged()
    return reads


def holds(reads, function):
    assert reads.problems == []
    return check(Checks.of(reads.table(), []), Roots(named_roots([function])), {}).difference is None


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
        "from collections.abc import Set\nclass C: pass\nVALUE > 1 and Set.register(C)\n"
        "def f(): return issubclass(C, Set)",
        "from torch.utils import _pytree as p\nclass C(list): pass\n"
        "VALUE > 1 and p.register_pytree_node(C, list, list)\ndef f(): return p.tree_is_leaf(C())",
        "K = VALUE\ndef f(): return K",
        "def g(k=VALUE): return k\ndef f(): return g()",
        "def make(k): return lambda: k\nf = make(VALUE)",
        "T = {'a': [1, {VALUE}]}\ndef f(): return [str(T) for _ in (0,)]",
        "T = {'a': VALUE}\ndef f(): return dict(**T)",
        "T = ([VALUE], 0)\ndef f():\n a, b = T\n return a[0]",
        "T = [0, VALUE]\ndef f(): return max(*T)",
        "class C: k = VALUE\nT = [C()]\ndef f(): return [*map(lambda c: c.k, T)]",
        "class C: pass\nc = C()\nc.k = VALUE\ndef f(): return vars(c)['k']",
        "import operator\nclass C: pass\nc = C()\nc.k = VALUE\ndef f(): return operator.attrgetter('k')(c)",
        "import copy\nclass C: pass\nc = C()\nc.k = VALUE\ndef f(): return copy.copy(c).k",
        "class C:\n def __getattr__(self, name): return K\nK = VALUE\nc = C()\ndef f(): return c.k",
        "import functools\nclass C:\n k = functools.cached_property(lambda self: [K])\n"
        "K = VALUE\nc = C()\ndef f(): return c.k[0]",
        "import collections\nT = collections.ChainMap({}, {'k': VALUE})\ndef f(): return T['k']",
        "import collections\nT = collections.namedtuple('T', 'k')(VALUE)\ndef f(): return T.k",
        "import argparse\nT = argparse.Namespace(k=VALUE)\ndef f(): return T.k",
        "import numpy\nT = numpy.full(1, VALUE)\ndef f(): return numpy.sum(T)",
        "import contextlib\nK = VALUE\n@contextlib.contextmanager\ndef c(): yield K\n"
        "def f():\n with c() as k: return k",
        "import functools\n@functools.singledispatch\ndef g(x): return 0\n"
        "g.register(int, lambda x: VALUE)\ndef f(): return g(0)",
        "K = VALUE\ndef f():\n try: 1 / 0\n except ZeroDivisionError: return K",
        pytest.param(
            "K = VALUE\ndef f():\n class C: k = K\n return C.k",
            marks=pytest.mark.skipif(sys.version_info >= (3, 13), reason="the body of a class holds its line number"),
        ),
        "class C: k = VALUE\ndef f():\n match C:\n  case type(k=1): return 1",
        "K = VALUE\ndef f(): return [" + "".join(f"f.__name__ or a{i}, " for i in range(300)) + "K]",
        "class C:\n k = VALUE\n def __call__(self): return self.k\nf = C()",
        "class B:\n def m(self): return VALUE\nclass C(B): pass\ndef f(): return C().m()",
        "class C:\n __slots__ = ('k',)\n def __call__(self): return self.k\nf = C()\nf.k = VALUE",
        "import functools\nf = functools.partial(max, VALUE, 0)",
        "import functools\n@functools.cache\ndef g(): return VALUE\ndef f(): return g()",
        "import types\nm = types.ModuleType('m')\nm.k = VALUE\ndef f(): return m.k",
        "import types\nm = types.ModuleType('m')\nm.k = VALUE\ndef f(): return getattr(m, 'k')",
        "K = VALUE\ndef f():\n import subject\n return subject.K",
        "import torch\nK = VALUE\n@torch.no_grad()\ndef f(): return K",
        "import enum\nclass E(enum.Enum):\n A = VALUE\ndef f(): return E.A.value",
        "import dataclasses\n@dataclasses.dataclass\nclass D:\n k: int\nd = D(VALUE)\ndef f(): return d == D(1)",
        "import torch\nT = torch.full([1], VALUE)\ndef f(): return T",
        "def f(): return f.k\nf.k = VALUE",
        "import functools\nK = [VALUE]\nT = [functools.cache(lambda: K[0])]\nT[0]()\ndef f(): return [g() for g in T]",
        "import logging\nlog = logging.Logger('log', VALUE)\ndef f(): return log.isEnabledFor(1)",
        "import functools\nK = [VALUE]\ng = functools.cache(lambda a, b: K[0])\ng(a=0, b=0)\nK[0] = 5\n"
        "def f(): return g(a=0, b=0)",
        "T = [VALUE]\ndef f(): return [*map(repr, [T])]",
        "T = [VALUE]\ndef f(): return max(x for x in (T, [0]))",
        "def f(n=1): return g(n) + VALUE\ndef g(n): return n and f(n - 1)",
        "T = {'k': VALUE}.get\ndef f(): return T('k')",
        "import contextvars\nV = contextvars.ContextVar('v', default=VALUE)\ndef f(): return V.get()",
        "import inspect\ndef g(x=VALUE): pass\ndef f(): return inspect.signature(g).parameters['x'].default",
        "import typing\nclass C:\n k: (int, float)[VALUE - 1]\ndef f(): return typing.get_type_hints(C)",
        "import dataclasses as d\n@d.dataclass\nclass D:\n k: int = d.field(default=0, metadata={'s': VALUE})\n"
        "def f(): return d.fields(D())[0].metadata['s']",
        "import operator\nclass C: pass\nT = [C()]\nT[0].k = VALUE\n"
        "def f(): return max(T, key=operator.attrgetter('k'))",
        "import operator\nclass C: _k = VALUE\ndef f(): return operator.attrgetter('_k')(C)",
        "class C: pass\nc = C()\nc.k = VALUE\ndef f(): return c.__getstate__()",
        "import numpy\nT = numpy.poly1d([1 + VALUE * 1e-12])\ndef f(): return T(1)",
        "import torch\nT = torch.ones(1, requires_grad=VALUE == 1)\ndef f(): return T * 2",
        "import collections\nT = collections.deque(maxlen=VALUE)\ndef f(): return T.maxlen",
        "import abc\nclass B(abc.ABC): pass\nVALUE == 1 and B.register(int)\ndef f(): return isinstance(1, B)",
    ],
)
def test_a_change_to_what_was_read_is_noticed_and_a_comment_is_not(source):
    reads = observed(load(source.replace("VALUE", "1")))
    assert holds(reads, load("#\n" + source.replace("VALUE", "1")))
    assert not holds(reads, load(source.replace("VALUE", "2")))


@pytest.mark.parametrize(
    "source",
    [
        "K = VALUE\ndef g(): return K\ndef f(): return 0 and g()",
        "T = {'read': 1, 'other': VALUE}\ndef f(): return T['read']",
        "class C: read = 1\nc = C()\nc.other = VALUE\ndef f(): return c.read",
        "N = VALUE\ndef f():\n global N\n N += 1",
        "def make(n, k):\n def f():\n  nonlocal n\n  n += 1\n  return k\n return f\nf = make(VALUE, 1)",
        "LOG = [0] * VALUE\ndef f(): LOG.append(1)",
        "import collections\nN = collections.Counter(a=VALUE)\ndef f(): N['a'] += 1",
        "class C: pass\nc = C()\nc.k = VALUE\ndef f():\n c.k = 5\n return c.k",
        "import logging\nlog = logging.Logger('log', VALUE)\ndef f(): log.debug('ran')",
    ],
)
def test_what_was_not_read_or_only_written_does_not_count(source):
    assert holds(observed(load(source.replace("VALUE", "1"))), load(source.replace("VALUE", "2")))


@pytest.mark.parametrize("read", ["os.environ['K']", "os.environ.get('K', '')", "os.getenv('K')", "'K' in os.environ"])
def test_a_named_environment_variable_counts_and_no_other(read, monkeypatch):
    monkeypatch.setenv("K", "1")
    reads = observed(function := load(f"import os\ndef f(): return {read}"))
    monkeypatch.setenv("OTHER", "1")
    assert holds(reads, function)
    monkeypatch.delenv("K")
    assert not holds(reads, function)


def fewer_digits_of_tensors():
    return torch._tensor_str.printoptions(precision=1)


def fewer_digits_of_arrays():
    return numpy.printoptions(precision=1)


def decimal_commas():
    return mock.patch.object(locale, "localeconv", return_value=locale.localeconv() | {"decimal_point": ","})


def another_encoding():
    return mock.patch.object(locale, "getpreferredencoding", return_value="latin-1")


def warnings_as_errors():
    return warnings.catch_warnings(action="error")


@pytest.mark.filterwarnings("ignore:slow path")
@pytest.mark.parametrize(
    ("expression", "setting", "counts"),
    [
        ("str(T)", fewer_digits_of_tensors, True),
        ("f'{T * 2}'", fewer_digits_of_tensors, True),
        ("'%s' % [T]", fewer_digits_of_tensors, True),
        ("'{}'.format({'k': T})", fewer_digits_of_tensors, True),
        ("[*map(repr, [T])]", fewer_digits_of_tensors, True),
        ("T.__repr__()", fewer_digits_of_tensors, True),
        ("pprint.pformat(T)", fewer_digits_of_tensors, True),
        ("f'{A!r}'", fewer_digits_of_arrays, True),
        ("numpy.array2string(A)", fewer_digits_of_arrays, True),
        ("f'{0.5:n}'", decimal_commas, True),
        ("open(FILE).read()", another_encoding, True),
        ("warnings.warn('slow path')", warnings_as_errors, True),
        ("T * 2", warnings_as_errors, True),
        ("str(T)", contextlib.nullcontext, False),
    ],
)
def test_a_setting_of_the_process_counts_for_all_untraced_code(expression, setting, counts):
    source = f"import numpy, pprint, torch, warnings\nT, A, FILE = torch.ones(1) / 3, numpy.ones(1) / 3, {__file__!r}\n"
    reads = observed(function := load(f"{source}def f(): return {expression}"))
    assert holds(reads, function)
    with setting():
        assert holds(reads, function) is not counts


@pytest.mark.parametrize("setting", ["verbose_progress", "trace.enabled"])
def test_a_setting_that_no_key_holds_counts_if_the_code_reads_it(setting):
    reads = observed(function := load(f"from torch._inductor import config\ndef f(): return config.{setting}"))
    assert holds(reads, function)
    with torch._inductor.config.patch({setting: True}):
        assert not holds(reads, function)


def test_no_premise_spells_out_a_secret(monkeypatch):
    monkeypatch.setenv("TOKEN", "dummysecret")
    source = "import os\nCOPY = os.environ['TOKEN']\nT = {COPY: 1, 'x' + COPY: 2}\n"
    reads = observed(load(source + "def f(): return T[COPY] + T['x' + os.getenv('TOKEN')]"))
    assert reads.problems == [] and b"dummysecret" not in reads.table().to_json()


@pytest.mark.parametrize(
    "source",
    [
        "import os\ndef f(): return os.environ.copy()",
        "import os\ndef f(): return [*map(os.getenv, 'AB')]",
        "import os\ndef f(): return os.listdir()",
        "import pathlib\ndef f(): return pathlib.Path.cwd()",
        "import torch\ndef f(): return torch.rand(1)",
        "import torch\ndef f(): return torch.nn.functional.dropout(torch.ones(9))",
        "import torch\ndef f(): return torch.nn.functional.gumbel_softmax(torch.ones(9))",
        "import torch\ndef f(): return torch.nn.Linear(2, 2).weight",
        "import torch\ndef f(): return torch.nn.init.orthogonal_(torch.empty(2, 2))",
        "import torch\ndef f(): return torch.ones(2).geometric_(0.5)",
        "import torch\ndef f(): return torch.distributions.Gamma(1.0, 1.0).sample()",
        "import torch\ndef f(): return torch.ops.aten.native_dropout(torch.ones(9), 0.5, True)",
        "import torch\ndef f(): return torch.Generator().seed()",
        "from torch._inductor.utils import timed\ndef f(): return timed(int, [], device='cpu')",
        "from torch.utils.benchmark import Timer\ndef f(): return Timer('1').timeit(1).mean",
        "import threading\ndef f(): return threading.active_count()",
        "import inspect\ndef f(): return len(inspect.stack(0))",
        "import torch\ndef f(): return torch.initial_seed()",
        "import threading\ndef f(): threading.Thread(target=int).start()",
        "def f(): return eval('1')",
        "import xxhash\ndef f(): return xxhash.xxh32_intdigest(b'')",
        "def f(): return [*{'a', 'b'}]",
        "N = 0\ndef f():\n global N\n N += 1\n return N",
        "SEEN = []\ndef f():\n SEEN.append(1)\n return len(SEEN)",
        "MEMO = {}\ndef f(): return MEMO.setdefault(1, 2)",
        "import sys\ndef f(): sys.settrace(None)",
        "import time\ndef f(): return time.time()",
        "from random import random\ndef f(): return random()",
        "from decimal import Decimal\ndef f(): return Decimal(1) / 3",
        "import warnings\ndef f():\n with warnings.catch_warnings(record=True) as seen: return len(seen)",
        "import itertools\nC = itertools.count()\ndef f(): return next(C)",
    ],
)
def test_what_cannot_be_known_is_refused(source, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    assert observed(load(source)).problems


@pytest.mark.parametrize(
    "expression",
    ["F.dropout(torch.ones(9), training=False)", "F.max_pool1d(torch.ones(1, 4), 2)", "torch.ones(2).size().numel()"],
)
def test_what_only_computes_is_not_refused(expression):
    assert observed(load(f"import torch, torch.nn.functional as F\ndef f(): return {expression}")).problems == []


def test_a_random_op_on_fake_tensors_draws_nothing():
    function = load("import torch\ndef f(): return torch.nn.functional.dropout(torch.rand(9))")
    with torch._subclasses.FakeTensorMode():
        assert observed(function).problems == []


def test_a_lack_of_memory_while_a_read_is_recorded_reaches_the_caller():
    function = load("GAIN = 2\ndef f(): return GAIN")
    with mock.patch.object(Reads, "read", side_effect=MemoryError), pytest.raises(MemoryError):
        observed(function)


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
        reads = Reads({})
        reads.add_root(module.kernel)
        assert definition([module.kernel]).parts == [module.kernel]
        prints.append(str(reads.table().premises))
    assert prints[0] == prints[1]
    assert len(set(prints)) == 3


def test_a_wrapper_around_subprocess_counts_only_where_the_program_calls_it(monkeypatch):
    def traced(run):
        return lambda *args, **kwargs: run(*args, **kwargs)

    monkeypatch.setattr(subprocess, "run", traced(traced(subprocess.run)))
    observer = Observer(reads := Reads({}))
    observer.base = sys._getframe()
    with listening(observer) as switch:
        switch(True)
        subprocess.check_output(["true"])  # as the compiler would
        by_the_compiler = [*reads.problems]
        traced(len)(())  # the same code around something else
        switch(False)
    assert by_the_compiler == [] and "no name leads to it" in reads.problems[0]
    assert observed(load("import subprocess\ndef f(): return subprocess.run(['true']).returncode")).problems


def test_a_trace_is_not_observed_for_methods_that_it_cannot_have_run():
    mode, output = load(
        "import enum\nclass Mode(enum.Enum):\n A = 1\n @classmethod\n def _missing_(cls, value): return cls.A\n"
        "class Meta(type):\n def __setattr__(cls, *args): pass\nf = Mode, Meta('Output', (), {})"
    )
    watch = Watch({})
    with watch.observing(sys._getframe()):
        watch.meet(mode.A)
        watch.meet(output, is_called=True)
        before = watch._is_on
        watch.meet(mode, is_called=True)
        assert (before, watch._is_on) == (False, True)
