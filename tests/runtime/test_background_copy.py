"""The child of MAGICACHE_ON_MISS=background is a new process, which gets from the server what a compile depends on."""

import pytest

SERVE = """
    import logging, time, torch, magicache
    from magicache.runtime.background import process
    from tests.support.inside import report

    process.NICENESS = 0  # other tests keep every core busy
    warnings = []
    logging.getLogger("magicache").addFilter(lambda record: record.levelno < 30 or warnings.append(record) or True)

    def serve(function, *args, **keywords):
        compiled, deadline = magicache.compile(function, fullgraph=True, **keywords), time.monotonic() + 240
        while not (magicache.stats()["hits"] or warnings) and time.monotonic() < deadline:
            output = compiled(*args)
            time.sleep(0.05)
        torch.testing.assert_close(output, function(*args))
        report()
"""
PACKAGE = """
    import torch
    IS_FUSED, ACTIVATIONS = False, {"relu": torch.relu}
    MADE = {}

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            MADE["layers"] = 1  # as transformers registers each model that it makes

        def norm(self, x):
            return x

        def forward(self, x, name):
            return ACTIVATIONS[name](self.norm(x)) + IS_FUSED + MADE.get("layers", 0)
"""
APP = """
    import abc, dataclasses, enum, functools, socket, tempfile, threading, typing, weakref, torch, package
    print("statement", file=open("statements", "a"))
    CONFIG, T = {"gain": 1}, typing.TypeVar("T")

    class Mode(enum.Enum):
        FAST = 2

    @dataclasses.dataclass(slots=True)
    class Batch(typing.Generic[T]):
        x: T
        mode: Mode = Mode.FAST

    class Gain(torch.nn.Parameter):
        pass

    @functools.lru_cache
    def three():
        return 3

    class Net(torch.nn.Module, abc.ABC):
        def __init__(self):
            super().__init__()
            self.layer, self.gain = package.Layer(), Gain(torch.ones(4))
            self.linear = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 4))  # pickle refuses it
            self.first, self.empty = weakref.ref(self.layer), torch.empty(0)
            self.others = [socket.socket(), (n for n in ()), threading.Event(), tempfile.NamedTemporaryFile(dir=".")]

        def forward(self, batch):
            from helpers import shift
            y = self.first()(self.linear(batch.x), "mine") * self.gain
            return y * CONFIG["gain"] * batch.mode.value * three() + shift(len(self.others))
"""
CHANGES = """
    import os, torch, app, helpers, package
    from serve import serve

    @torch.library.custom_op("script::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(lambda x: torch.empty_like(x))
    twice.register_autograd(lambda ctx, gradient: twice(gradient))
    library = torch.library.Library("script", "FRAGMENT")
    library.define("scaled(Tensor x, float by) -> Tensor")
    library.impl("scaled", lambda x, by: x * by, "CPU")
    torch.library.register_fake("script::scaled", lambda x, by: torch.empty_like(x))
    torch.library.register_autograd("script::scaled", lambda ctx, gradient: (gradient * 5, None))
    library.define("plus_one(Tensor x) -> Tensor")
    library.impl("plus_one", lambda x: x + 1, "CompositeImplicitAutograd")
    aten = torch.library.Library("aten", "IMPL")
    aten.impl("erfc", lambda x: x.sin(), "CPU")

    @torch.compiler.allow_in_graph
    def opaque(x):
        return x.cos()

    @torch._dynamo.register_backend
    def scripts_backend(graph, inputs):
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def run(model, batch):
        y = torch.ops.script.scaled(twice(model(batch)), 5.0).erfc()
        return torch.nn.functional.softsign(opaque(torch.ops.script.plus_one(y)))

    app.CONFIG["gain"], helpers.shift = 7, lambda count: count + 1
    package.IS_FUSED, package.ACTIVATIONS["mine"], package.Layer.norm = True, lambda x: x.sin(), lambda self, x: x / 2
    torch.nn.functional.softsign = lambda x: x.tanh()
    model = app.Net()
    with torch.autocast("cpu"):
        serve(run, model, app.Batch(torch.randn(2, 4)), backend="scripts_backend")
    assert os.path.exists(model.others[-1].name)
"""


def served(project, script, **settings):
    project.write("serve.py", SERVE)
    project.write("main.py", script)
    run = project.run("main.py", MAGICACHE_ON_MISS="background", **settings)
    assert "magicache: warning" not in run.stderr, run.stderr
    assert (run.report["stats"]["hits"], run.report["traced"]) == (1, 0)
    return run


@pytest.mark.slow
def test_the_child_has_the_programs_ops_and_changes_and_runs_none_of_its_statements(project):
    (project.folder / "site-packages").mkdir()
    project.write("site-packages/package.py", PACKAGE)
    project.write("helpers.py", "def shift(count): return count")
    project.write("app.py", APP)
    served(project, "\n    import sys; sys.path.append('site-packages')" + CHANGES)
    assert (project.folder / "statements").read_text() == "statement\n"


@pytest.mark.long
def test_the_child_gets_the_weights_for_freezing(project):
    script = """
    import torch
    from serve import serve

    model = torch.nn.Linear(32, 32).eval()
    with torch.no_grad():
        serve(lambda x: model(x), torch.randn(2, 32))
    """
    served(project, script, TORCHINDUCTOR_FREEZING=1)


@pytest.mark.long
def test_a_module_whose_copy_cannot_be_loaded_is_imported(project):
    project.write(
        "layers.py",
        """
        class Registered:
            def __init_subclass__(cls, *, name):  # a copy of a class is made without its keywords
                cls.name = name

        class Doubler(Registered, name="doubler"):
            def __call__(self, x):
                return x * 2
        """,
    )
    script = """
    import torch, layers
    from serve import serve

    serve(lambda layer, x: layer(x), layers.Doubler(), torch.ones(2), backend="eager")
    """
    assert "the next child imports" in served(project, script, MAGICACHE_LOG="info").stderr
