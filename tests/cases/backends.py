"""Custom backends that end in AOTAutograd or Inductor. With CHANGED, the backend's code or state differs."""

import functools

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


@case(fallback="its backend does not return what AOTAutograd or Inductor made")
def result_is_wrapped(compile):
    def backend(graph, inputs):
        compiled = aot_eager(graph, inputs)
        return functools.wraps(compiled)(lambda *values: compiled(*values))

    return run(compile, backend)


@case(fallback="its compiler returns neither an FX graph nor one of Inductor's")
def compiler_returns_a_function_of_its_own(compile):
    return run(compile, aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(lambda *values: graph(*values))))
