"""Uses of torch.compile, each of which gives the same with and without magicache. `python surface.py TOOL USE ...`"""

import io
import logging
import os
import pathlib
import sys

import torch
from torch import nn

from tests.support.inside import RUN, magicache, report, traced

X = torch.arange(2.0)
SCALE = 2
DROPS_GLOBALS = RUN != 3


def scaled_in_turn(function, guard_filter, scales):
    global SCALE
    step, seen = torch.compile(function, backend="eager", options={"guard_filter_fn": guard_filter}), []
    for SCALE in scales:  # noqa: B007
        seen.append(step(X).tolist())
    return seen


def filter_of_torchs():
    return scaled_in_turn(lambda x: x * SCALE, torch.compiler.skip_guard_on_globals_unsafe, (5 if RUN == 3 else 2, 3))


def filter_that_reads_a_global():
    return scaled_in_turn(
        lambda x: SCALE * x, lambda guards: [not (DROPS_GLOBALS and guard.is_global) for guard in guards], (2, 3)
    )


class Block(nn.Linear):
    def forward(self, x):
        return super().forward(x) * self.index


def filters_over_blocks():
    names = [name for name in torch.compiler.__all__ if name.endswith("_unsafe")]
    blocks, seen = [Block(2, 2) for _ in range(3)], {}
    for name in names:
        options = {"guard_filter_fn": getattr(torch.compiler, name)}
        forward = type(Block.forward)(Block.forward.__code__.replace(), globals(), closure=Block.forward.__closure__)
        step = torch.compile(forward, backend="aot_eager", options=options)
        for index, block in enumerate(blocks):
            block.index = index + 1
            seen[f"{name} {index}"] = step(block, X).tolist()
    return seen


def named():
    given = {"name": "head"} if torch.__version__ >= "2.13" else {}
    return torch.compile(lambda x: x + 1, backend="eager", **given)(X).tolist()


def says_if_compiled(x, text):
    return x + len(text) + 100 * torch.compiler.is_compiling()


def past_the_limit():
    step = torch.compile(says_if_compiled, backend="eager")
    return [step(X, "a" * count).tolist() for count in range(10)]


def past_the_limit_in_another_order():
    step = torch.compile(says_if_compiled, backend="eager")
    return [step(X, "a" * count).tolist() for count in (9, 1)]


def past_a_limit_of_its_own():
    step = torch.compile(lambda x, text: says_if_compiled(x, text), backend="eager", recompile_limit=2)
    return [step(X, "a" * count).tolist() for count in range(4)]


def changing_float():
    step = torch.compile(lambda x, temperature: x / temperature, backend="aot_eager")
    return [step(X, temperature).tolist() for temperature in (0.5, 0.25, 0.125)]


# These import Dynamo by themselves.


def delayed(stance, step):
    with torch.compiler.set_stance(stance):
        return [step(torch.ones(size)).tolist() for size in (2, 3, 4)]


def eager_then_compile():
    return delayed("eager_then_compile", torch.compile(lambda x: x + 1, backend="eager"))


def aot_eager_then_compile():
    return delayed("aot_eager_then_compile", torch.compile(lambda x: x + 2, backend="eager"))


def default_backend():
    graphs = []
    if hasattr(torch.compiler, "set_default_backend"):
        torch.compiler.set_default_backend(lambda graph, inputs: graphs.append(graph) or graph.forward)
        torch.compile(lambda x: x + 3)(X)
        torch.compiler.set_default_backend(None)
    return len(graphs)


def increment(x):
    return x + 1


def plain():
    torch.compiler.reset()
    return torch.compile(increment, backend="aot_eager")(X).tolist()


def aot_compile():
    with torch._dynamo.config.patch(enable_aot_compile=True):
        compiled = torch.compile(increment, backend="eager", fullgraph=1)
        return compiled.aot_compile(((X,), {}))(X).tolist()


def bytecode_hook():
    seen = []

    def hook(old, new):
        seen.append(old.co_name)

    with torch._dynamo.convert_frame.register_bytecode_hook(hook):
        return plain(), seen


def logged(artifact):
    text = io.StringIO()
    torch._logging.set_logs(**{artifact: True})
    for name in ("torch._dynamo", "torch._functorch"):
        logging.getLogger(name).addHandler(logging.StreamHandler(text))
    try:
        return plain(), "add" in text.getvalue() or "+ 1" in text.getvalue()
    finally:
        torch._logging.set_logs()


def log_of_the_trace():
    return logged("graph_code")


def log_of_the_compile():
    return logged("aot_graphs")


def caches_disabled():
    before = traced()
    with torch.compiler.config.patch(force_disable_caches=True):
        return plain(), traced() - before


def caching_precompile():
    with torch._dynamo.config.patch(caching_precompile=True):
        return plain()


def trained(context):
    from torch._dynamo.utils import counters

    model, before = nn.Linear(2, 2), counters["compiled_autograd"]["captures"]
    context(torch.compile(lambda: model(X).sin().sum(), backend="aot_eager"))
    return model.weight.grad.tolist(), counters["compiled_autograd"]["captures"] - before


def compiled_autograd_by_config():
    with torch._dynamo.config.patch(compiled_autograd=True):
        return trained(lambda loss: torch.compile(lambda: loss().backward(), backend="aot_eager")())


def compiled_autograd_around_the_backward():
    def train(loss):
        value = loss()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            value.backward()

    return trained(train)


def cond():
    return [torch.cond(X.sum() > limit, torch.sin, torch.cos, (X,)).tolist() for limit in (0, 5)]


def flex_attention():
    from torch.nn.attention.flex_attention import flex_attention

    query = torch.rand(1, 1, 2, 16)
    return flex_attention(query, query, query, lambda score, b, h, q, k: score + q - k).tolist()


def saved_artifacts():
    plain()
    pathlib.Path("artifacts").write_bytes(torch.compiler.save_cache_artifacts()[0])


def loaded_artifacts():
    assert torch.compiler.load_cache_artifacts(pathlib.Path("artifacts").read_bytes())
    return plain()


if __name__ == "__main__":
    log = io.StringIO()
    logging.getLogger("magicache").addHandler(logging.StreamHandler(log))
    os.environ["MAGICACHE_LOG"] = "info"
    if sys.argv[1] == "magicache":
        magicache.install()
    for use in sys.argv[2:]:
        torch.manual_seed(0)
        before, graphs, start = traced(), magicache.stats()["graph_misses"], log.tell()
        try:
            result = globals()[use]()
        except Exception as error:
            result = repr(error)
            logging.exception(use)
        compiled = magicache.stats()["graph_misses"] - graphs
        report(use=use, result=result, traced=traced() - before, compiled=compiled, log=log.getvalue()[start:])
