"""Custom backends that end in AOTAutograd or Inductor. With CHANGED, the backend's code or state differs."""

import functools
import operator

import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import aot_eager, boxed_nop
from torch._functorch.aot_autograd import make_boxed_func

from tests.support.inside import CHANGED, case, gradients


class Model(nn.Linear):
    def forward(self, x):
        with torch.fx.traceback.annotate({"compile_with_inductor": 0}):
            x = x.sin() * 2
        return super().forward(x).tanh()


def run(compile, backend):
    model = Model(4, 4)
    return gradients(model, compile(model, backend=backend)(torch.randn(2, 4, requires_grad=True)))


def without_dead_code(graph, inputs, again=False):
    for _ in range(1 + again):
        graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


@case
def compiler_that_returns_its_graph(compile):
    return run(compile, aot_autograd(fw_compiler=functools.partial(without_dead_code, again=CHANGED)))


@case
def compiler_that_boxes_forward(compile):
    def compiler(graph, inputs):
        return make_boxed_func(without_dead_code(graph, inputs, CHANGED).forward)

    return run(compile, aot_autograd(fw_compiler=compiler))


@case
def aot_eager_with_a_pass(compile):
    def compiler(graph, inputs):
        return boxed_nop(without_dead_code(graph, inputs, CHANGED), inputs)

    return run(compile, functools.partial(aot_eager, fw_compiler=compiler, bw_compiler=compiler))


@case
def registered_by_name(compile):
    if "by_name" not in torch.compiler.list_backends():
        compiler = functools.partial(without_dead_code, again=CHANGED)
        torch._dynamo.register_backend(aot_autograd(fw_compiler=compiler), name="by_name")
    return run(compile, "by_name")


@case
def wrapper_round_compile_fx(compile):
    def backend(graph, inputs):
        from torch._inductor.compile_fx import compile_fx

        return compile_fx(without_dead_code(graph, inputs, CHANGED), inputs)

    return run(compile, backend)


@case
def regional_inductor(compile):
    from torch.fx.passes.regional_inductor import regional_inductor

    def compiler(graph, inputs):
        return regional_inductor(without_dead_code(graph, inputs, CHANGED), inputs)

    return run(compile, aot_autograd(fw_compiler=compiler))


@case
def result_is_wrapped(compile):
    def backend(graph, inputs):
        compiled = aot_eager(without_dead_code(graph, inputs, CHANGED), inputs)
        return functools.wraps(compiled)(lambda *values: compiled(*values))

    return run(compile, backend)


def in_pieces(graph, compile_piece):
    """As serving stacks do: the op in the middle stays eager, and each other piece is compiled."""
    from torch.fx.passes.split_module import split_module

    nodes = list(without_dead_code(graph, [], CHANGED).graph.nodes)
    middle = next(index for index, node in enumerate(nodes) if node.target is operator.mul)
    whole = split_module(graph, None, lambda node: 1 + (nodes.index(node) > middle) - (nodes.index(node) < middle))
    for name in ("submod_0", "submod_2"):
        piece = getattr(whole, name)
        piece.graph.output_node().args = (piece.graph.output_node().args,)
        piece.recompile()
        examples = [node.meta["example_value"] for node in piece.graph.find_nodes(op="placeholder")]
        vars(whole)[name] = compile_piece(piece, examples)
    return whole


@case
def splits_the_graph_for_inductor(compile):
    def compile_piece(piece, examples):
        from torch._inductor.compile_fx import compile_fx

        compiled = compile_fx(piece, examples)
        return lambda *values: compiled(*values)[0]

    return run(compile, lambda graph, _: in_pieces(graph, compile_piece))


class Runner:
    def __init__(self, compiled, backend):
        self.compiled, self.backend = compiled, backend

    def __call__(self, *values):
        self.backend.calls.append(len(values))
        return self.compiled(*values)[0]


class Piecewise:
    def __init__(self):
        self.calls = []

    def __call__(self, graph, inputs):
        return in_pieces(graph, lambda piece, examples: Runner(aot_eager(piece, examples), self))


@case
def pieces_are_objects_that_refer_to_the_backend(compile):
    backend = Piecewise()
    result = run(compile, backend)
    assert backend.calls == ([1, 3] if compile.__name__ == "compile_" else [])
    return result


@case(fallback="may read state that the backend sets")
def result_reads_what_the_backend_sets(compile):
    class Backend:
        def __call__(self, graph, inputs):
            compiled, self.outputs = aot_eager(graph, inputs), 1
            return lambda *values: compiled(*values)[: self.outputs]

    return run(compile, Backend())


@case
def result_shares_a_variable_with_the_program(compile):
    def backend(graph, inputs):
        compiled = aot_eager(without_dead_code(graph, inputs, CHANGED), inputs)
        return lambda *values: [output * gain for output in compiled(*values)]

    gain, x = 1, torch.ones(2)
    step = compile(lambda x: x.sin(), backend=backend)
    first, gain = step(x), 3
    return first, step(x) * (1 if compile.__name__ == "compile_" else gain)


@case(fallback="its compiler returns neither an FX graph nor one of Inductor's")
def compiler_returns_a_function_of_its_own(compile):
    return run(compile, aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(lambda *values: graph(*values))))
