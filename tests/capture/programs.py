"""Programs and changes, put together from where a value lives, what it is, and how it changes.

A program is source text. The value is `v`, and each place wraps what it holds in a holder named `h0`, `h1` and so
on. Changes are made to live objects, so that no fingerprint of a source file gives them away.
"""

from dataclasses import dataclass, field

from hypothesis import strategies as st

HEAD = """\
import abc, argparse, collections, contextlib, dataclasses, enum, functools, math, operator, re, sys, types, typing
import torch, torch.utils.checkpoint
from torch import nn
from torch.nn import functional as F

def module(name, **names):
    made = sys.modules[name] = types.ModuleType(name)
    vars(made).update(names)
    return made

def times(k):
    return lambda x: x * k

def twice(x): return x * 2
def thrice(x): return x * 3
def with_default(x, k=2): return x * k
def halved(f, x, **_): return f(x) / 2

class Scaler:
    def __init__(self, k=2): self.k = k
    def __call__(self, x): return x * self.k
    def scale(self, x): return x * self.k
    def shift(self, x): return x + self.k

class Two:
    k = 2
    @staticmethod
    def act(x): return x.sin()

class Three(Two):
    k = 3

class Act(nn.Module):
    def forward(self, x): return x.sin()

class Level(enum.Enum):
    LOW = 2
    HIGH = 3

Level.LOW.extra = Level.HIGH.extra = 2
Pair = collections.namedtuple("Pair", "k other")
Marked = abc.ABCMeta("Marked", (), {"__module__": __name__})

class Flip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x): return -x
    @staticmethod
    def backward(ctx, g): return -g

class Flop(Flip):
    @staticmethod
    def forward(ctx, x): return x + 1
"""


@dataclass(frozen=True)
class Value:
    first: str
    second: str
    use: str = "v(x)"
    edits: tuple[str, ...] = ()  # statements that change `v` where it is

    def __repr__(self):
        return f"{self.first} -> {self.second} in {self.use}"


VALUES = [
    # Constants
    Value("2", "3", "x * v"),
    Value("0.5", "0.25", "x * v"),
    Value("1", "1.5", "x.long() * v"),
    Value("0.0", "-0.0", "(x * 0 + 1) / v"),
    Value("True", "False", "x.sin() if v else x.cos()"),
    Value("None", "3", "x if v is None else x * v"),
    Value("'sin'", "'cos'", "getattr(x, v)()"),
    Value("'a' * 40", "'a' * 39 + 'b'", "x * v.count('a')"),
    Value("(1, 2)", "(1, 3)", "x * v[1]"),
    Value("frozenset('ab')", "frozenset('ac')", "x * ('b' in v)"),
    Value("slice(0, 2)", "slice(1, 3)", "x[v]"),
    Value("range(2)", "range(3)", "x * len(v)"),
    Value("torch.float64", "torch.int64", "x.to(v)"),
    Value("Level.LOW", "Level.HIGH", "x * v.value"),
    Value("Level.LOW", "Level.HIGH", "x * v.extra * v.value", ("v.extra = 5",)),
    Value("Pair(2, 0)", "Pair(3, 0)", "x * v.k"),
    Value("re.compile('a+')", "re.compile('b+')", "x * (2 if v.match('aa') else 3)"),
    # Containers
    Value("[2]", "[3]", "x * v[0]", ("v[0] = 5", "v.insert(0, 5)")),
    Value("[2]", "[2, 3]", "x * sum(v)", ("v.append(5)",)),
    Value("{2}", "{2, 3}", "x * len(v)", ("v.add(5)",)),
    Value("{2}", "{3}", "x * (3 in v)", ("v.add(3)",)),
    Value("collections.deque([2])", "collections.deque([3])", "x * v[0]", ("v.appendleft(5)",)),
    *(
        Value("{'a': 2}", "{'a': 2, 'b': 3}", use, ("v['b'] = 5", "v.clear()"))
        for use in (
            *("x * v.get('b', 7)", "x * len(v)", "x * len([*v])", "x * sum(v.values())", "x * ('b' in v)"),
            *("x * dict(v).pop('b', 7)", "x * v.pop('b', 7)", "x * v.setdefault('b', 7)", "x * len({**v})"),
            *("x * (v == {'a': 2})", "x * len(sorted(v))", "x * len(v.copy())", "x * bool(v)", "x * len(str(v))"),
            *("x * len(v.keys() & {'b'})", "x * len({'c': 1} | v)", "x * len(tuple(reversed(v)))"),
        )
    ),
    # Functions
    Value("twice", "thrice", edits=("v.__code__ = thrice.__code__",)),
    Value("times(2)", "times(3)", edits=("v.__closure__[0].cell_contents = 5",)),
    Value("with_default", "thrice", edits=("v.__defaults__ = (5,)",)),
    Value("twice", "thrice", "x * len(v.__name__)", ("v.__name__ = 'renamed'",)),
    Value("twice", "thrice", "x * (v is twice)"),
    Value("functools.lru_cache(twice)", "functools.lru_cache(thrice)"),
    Value("torch.no_grad()(twice)", "torch.no_grad()(thrice)"),
    Value(
        "functools.partial(torch.mul, other=2)",
        "functools.partial(torch.add, other=2)",
        edits=("v.keywords['other'] = 5",),
    ),
    Value(
        "Scaler().scale", "Scaler().shift", edits=("v.__self__.k = 5", "Scaler.scale.__code__ = Scaler.shift.__code__")
    ),
    Value("Scaler()", "Scaler(3)", edits=("v.k = 5", "Scaler.__call__ = Scaler.shift")),
    Value("torch.compiler.allow_in_graph(twice)", "torch.compiler.allow_in_graph(thrice)"),
    Value("torch.compiler.assume_constant_result(lambda: Two.k)", "(lambda: 3)", "x * v()", ("Two.k = 5",)),
    Value("torch.utils.checkpoint.checkpoint", "halved", "v(twice, x, use_reentrant=False)"),
    Value("Flip.apply", "Flop.apply"),
    # Builtins and method descriptors
    Value("torch.sin", "torch.cos"),
    Value("F.relu", "F.silu"),
    Value("torch.ops.aten.sin.default", "torch.ops.aten.cos.default"),
    Value("abs", "operator.neg"),
    Value("min", "max", "x * v(2, 3)"),
    Value("math.floor", "math.ceil", "x * v(2.5)"),
    Value("operator.add", "operator.mul", "v(x, 3)"),
    Value("operator.methodcaller('sin')", "operator.methodcaller('cos')"),
    Value("operator.itemgetter(0)", "operator.itemgetter(1)"),
    Value("torch.Tensor.relu", "torch.Tensor.tanh"),
    Value("torch.Tensor.__add__", "torch.Tensor.__mul__", "v(x, 3)"),
    Value("str.upper", "str.lower", "x * (v('a') == 'a')"),
    Value("'ab'.count", "'aa'.count", "x * v('a')"),
    Value("{'k': 2}.get", "{'k': 3}.get", "x * v('k')", ("v.__self__['k'] = 5",)),
    Value("(2).__mul__", "(3).__mul__", "x * v(2)"),
    # Classes
    Value("Two", "Three", "x * v.k", ("v.k = 5",)),
    Value("Two", "Three", "x * v().k", ("v.k = 5", "v.__init__ = lambda self: setattr(self, 'k', 5)")),
    Value("Two", "Three", "v.act(x) * v.k", ("v.act = staticmethod(torch.cos)",)),
    Value("Two", "Three", "x * len(v.__name__)"),
    Value("Two", "Three", "x * issubclass(v, Three)"),
    Value("Two()", "Scaler()", "x * isinstance(v, (Marked, Scaler))", ("Marked.register(Two)",)),
    Value("Two()", "Scaler()", "x * callable(v)", ("Two.__call__ = Two.act",)),
    Value("Two()", "Scaler()", "x * len(vars(v))", ("v.more = 1",)),
    Value("int", "float", "x * v(2.5)"),
    Value("KeyError", "ValueError", "x * issubclass(v, LookupError)"),
    Value("torch.no_grad", "torch.enable_grad", "x * v()(torch.is_grad_enabled)()"),
    # Modules
    Value("nn.ReLU()", "nn.Tanh()", edits=("v.forward = torch.cos", "v.register_forward_hook(lambda m, a, y: y + 1)")),
    Value("nn.LeakyReLU(0.1)", "nn.LeakyReLU(0.2)", edits=("v.negative_slope = 0.5",)),
    Value("Act()", "nn.Tanh()", edits=("Act.forward = lambda self, x: x.cos()",)),
    Value("nn.Sequential(Act())", "nn.Sequential(Act(), Act())", edits=("v.append(nn.Tanh())", "v[0] = nn.Tanh()")),
    Value("nn.PReLU()", "nn.PReLU(3)", edits=("vars(v)['weight'] = torch.tensor([0.5])",)),
    Value("module('one', k=2)", "module('other', k=3)", "x * v.k", ("v.k = 5",)),
    Value("torch", "torch.special", "v.sigmoid(x) if hasattr(v, 'sin') else x"),
    # Tensors
    Value("torch.tensor(2.0)", "torch.tensor(3.0)", "x * v", ("v.add_(1)",)),
    Value("torch.ones(2)", "torch.ones(3)", "x * len(v)"),
    Value("torch.ones(1)", "torch.ones(1).double()", "x * v"),
    Value("torch.ones(4)[:2]", "torch.ones(4)[2:]", "x * getattr(v, 'storage_' + 'offset')()"),
    Value("torch.ones(2)", "torch.ones(3)[:2]", "x * (v._base is None)"),
    Value("torch.ones(1).requires_grad_()", "torch.ones(1).requires_grad_() * 1", "x * getattr(v, 'is_' + 'leaf')"),
    Value("torch.ones(1)", "torch.ones(1)", "x * getattr(v, 'k', 2)", ("v.k = 5",)),
    Value("nn.Parameter(torch.ones(1))", "torch.ones(1).requires_grad_()", "x * isinstance(v, nn.Parameter)"),
]


@dataclass(frozen=True)
class Place:
    """In the templates, `$` is the holder's name, `V` the value that it is to hold, and `H` an expression for it."""

    name: str
    build: str
    read: str
    changes: dict[str, str] = field(default_factory=dict)  # statements, by how they change it

    def __repr__(self):
        return self.name


def _attribute(name, build, read="H.item", **changes):
    return Place(name, build, read, {"replaced": "$.item = V", "deleted": "del $.item", **changes})


def _of_class(name, read, made="$_"):
    build = f"class $_base: item = staticmethod(V)\nclass $_($_base): pass\n$ = {made}"
    changes = {"replaced": "$_base.item = staticmethod(V)", "deleted": "del $_base.item"}
    return Place(name, build, read, changes | {"shadowed": "$_.item = staticmethod(V)"})


def _item(name, build, read="H['item']", key="'item'"):
    return Place(name, build, read, {"replaced": f"$[{key}] = V", "deleted": f"del $[{key}]"})


# fmt: off
_PLAIN, _BY_PROPERTY = "class $_: pass\n$ = $_()\n$.item = V", "$_new = V\n$_.item = property(lambda self: $_new)"
_NEW_FUNCTION = "class $:\n  def get(self{}): return item\n"
PLACES = [
    _attribute("attribute", _PLAIN, shadowed=_BY_PROPERTY),
    _attribute("attribute by name", _PLAIN, "getattr(H, 'ITEM'.lower())", shadowed=_BY_PROPERTY),
    _attribute("attribute in vars", _PLAIN, "vars(H)['item']"),
    _attribute("attribute by getter", _PLAIN, "operator.attrgetter('item')(H)"),
    _attribute("attribute of a model", "class $_(nn.Module): pass\n$ = $_()\n$.item = V",
               shadowed="vars($)['item'] = V"),
    _attribute("attribute of torch's module", "$ = nn.Identity()\n$.item = V", shadowed="vars($)['item'] = V"),
    _attribute("namespace", "$ = types.SimpleNamespace(item=V)"),
    _attribute("arguments", "$ = argparse.Namespace(item=V)"),
    _attribute("slot", "class $_: __slots__ = ('item',)\n$ = $_()\n$.item = V", shadowed=_BY_PROPERTY),
    _attribute("attribute of a function", "def $(): pass\n$.item = V"),
    _attribute("module", "$ = module('$', item=V)"),
    _attribute("imported", "$ = module('$', item=V)\ndef $_get(_):\n  from $ import item\n  return item", "$_get(H)"),
    _attribute("fallback", "$_v = V\nclass $_:\n  def __getattr__(self, name):\n    if name == 'item': return $_v\n"
               "    raise AttributeError(name)\n$ = $_()",
               replaced="$_v = V", deleted="del $_.__getattr__", shadowed="$.item = V"),
    Place("frozen dataclass", "$ = dataclasses.make_dataclass('$', ['item'], frozen=True)(V)", "H.item",
          {"replaced": "vars($)['item'] = V"}),
    Place("named tuple", "$ = Pair(V, 0)", "H.k"),
    _of_class("class", "H.item"),
    _of_class("class of an object", "H.item", "$_()"),
    _of_class("class of a new object", "H().item"),
    _of_class("type of an object", "type(H).item", "$_()"),
    Place("metaclass", "class $_(type): item = staticmethod(V)\nclass $(metaclass=$_): pass", "H.item",
          {"replaced": "$_.item = staticmethod(V)", "deleted": "del $_.item", "shadowed": "$.item = staticmethod(V)"}),
    Place("super", "class $_base: item = staticmethod(V)\nclass $_middle($_base): pass\nclass $_($_middle):\n"
          "  def get(self): return super().item\n$ = $_()", "H.get()",
          {"replaced": "$_base.item = staticmethod(V)", "shadowed": "$_middle.item = staticmethod(V)"}),
    Place("closure", "$ = (lambda item: lambda: item)(V)", "H()", {"replaced": "$.__closure__[0].cell_contents = V"}),
    Place("closure of a new object", "class $: get = (lambda item: lambda self: item)(V)", "H().get()",
          {"replaced": "$.get.__closure__[0].cell_contents = V"}),
    Place("default", "def $(item=V): return item", "H()", {"replaced": "$.__defaults__ = (V,)"}),
    Place("keyword default", "def $(*, item=V): return item", "H()", {"replaced": "$.__kwdefaults__['item'] = V"}),
    Place("default of a new object", _NEW_FUNCTION.format(", item=V"), "H().get()",
          {"replaced": "$.get.__defaults__ = (V,)"}),
    Place("property", "$_v = V\nclass $_:\n  item = property(lambda self: $_v)\n$ = $_()", "H.item",
          {"replaced": "$_v = V", "deleted": "del $_.item"}),
    Place("global", "$_v = V\ndef $(): return $_v", "H()", {"replaced": "$_v = V", "deleted": "del $_v"}),
    Place("global of another module", "$_m = module('$_m', round=V)\n"
          "exec('def get(): return (lambda: round)()', vars($_m))\n$ = $_m.get", "H()",
          {"replaced": "$_m.round = V", "deleted": "del $_m.round"}),
    _item("table", "$ = {'item': V, 'other': 0}"),
    _item("table by get", "$ = {'item': V}", "H.get('item', Absent)"),
    _item("table by a long key", "$_k = 'k' * 40\n$ = {$_k: V}", "H[$_k]", "$_k"),
    _item("table by class", "$ = {Two: V}", "H[Two]", "Two"),
    _item("first of a table", "$ = {'item': V, 'other': Absent}", "next(iter(H.values()))"),
    _item("ordered table", "$ = collections.OrderedDict(item=V)"),
    _item("table with a default", "$ = collections.defaultdict(lambda: Absent, item=V)"),
    _item("table of a subclass", "class $_(dict): pass\n$ = $_(item=V)"),
    _item("list", "$ = [V]", "H[0]", "0"),
    Place("chain", "$ = collections.ChainMap({}, {'item': V})", "H['item']",
          {"replaced": "$.maps[1]['item'] = V", "shadowed": "$['item'] = V"}),
    Place("tuple", "$ = (0, V)", "H[1]"),
    Place("partial", "$ = functools.partial(lambda item: item, V)", "H()"),
    Place("partial by keyword", "$ = functools.partial(lambda item: item, item=V)", "H()",
          {"replaced": "$.keywords['item'] = V"}),
]
# fmt: on
# How the compiled function reaches the outermost holder: its parameters, an expression, and the call's arguments.
ROOTS = {
    "global": ("x", "root", "x"),
    "argument": ("x, given", "given", "x, root"),
    "default": ("x, given=root", "given", "x"),
    "closure": ("x", "held", "x"),
}


@dataclass(frozen=True)
class Example:
    value: Value
    places: tuple[Place, ...]  # innermost first
    root: str
    how: str
    statement: str  # that makes the change; without one, the program is built around the second value

    def source(self, name, changed):
        """Defines a function called `name`, and `arguments(x)` for it."""
        rebuilt = changed and not self.statement
        lines = [HEAD, "class Absent: pass", f"v = {self.value.second if rebuilt else self.value.first}"]
        inner, (parameters, read, arguments) = "v", ROOTS[self.root]
        for index, place in enumerate(self.places):
            lines.append(_filled(place.build, f"h{index}", inner))
            inner = f"h{index}"
        for index, place in reversed(list(enumerate(self.places))):
            read = place.read.replace("H", read).replace("$", f"h{index}")
        if changed != (self.how == "added"):
            lines.append(_filled(self.statement, "h0", f"({self.value.second})"))
        lines.append(f"""
root = {inner}
def make(held):
    def {name}({parameters}):
        try:
            v = {read}
        except (AttributeError, LookupError, NameError):
            return x - 7
        if v is Absent or v is round:
            return x - 7
        return ({self.value.use}) + 0
    return {name}
target, arguments = make(root), lambda x: ({arguments},)""")
        return "\n".join(lines)


def _filled(template, holder, value):
    return template.replace("$", holder).replace("V", value)


@st.composite
def examples(draw):
    value = draw(st.sampled_from(VALUES))
    places = tuple(draw(st.lists(st.sampled_from(PLACES), max_size=2)))
    changes = [("replaced", ""), *(("edited", edit) for edit in value.edits)]
    changes += list(places[0].changes.items()) if places else []
    changes += [("added", statement) for how, statement in changes if how in ("deleted", "shadowed")]
    return Example(value, places, draw(st.sampled_from(sorted(ROOTS))), *draw(st.sampled_from(changes)))
