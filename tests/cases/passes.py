"""What Inductor does with an operator depends on the run, mostly through a custom pass."""

from unittest import mock

import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass, CustomPartitionerFn

from tests.support.inside import CHANGED, case

aten = torch.ops.aten
NEW = "tanh" if CHANGED else "exp"
CALLS = []


def replace(graph, old, new):
    CALLS.append(len(graph.nodes))  # a warm process never calls a pass, so this must not change the key
    for node in graph.find_nodes(op="call_function", target=old):
        node.target = new


class Swap(CustomGraphPass):
    def __init__(self, old):
        self.old = old

    def __call__(self, graph):
        replace(graph, self.old, getattr(aten, NEW).default)

    def uuid(self):
        return "never changes"


class Partitioner(CustomPartitionerFn):
    def __call__(self, module, inputs, **keywords):
        replace(module.graph, aten.cos.default, getattr(aten, NEW).default)
        return torch._functorch.partitioners.min_cut_rematerialization_partition(module, inputs, **keywords)

    def uuid(self):
        return "never changes"


def sine_and_slope(compile, forward=torch.sin, slope=torch.cos, **keywords):
    """Eager has no passes, so there it is given what they should make of a sine and its gradient."""
    x = torch.randn(8, requires_grad=forward is torch.sin)
    compiled = compile(plain := lambda x: torch.sin(x), **keywords)
    if compiled is plain:
        return forward(x), x.requires_grad and slope(x).detach()
    y = compiled(x)
    return y, x.requires_grad and torch.autograd.grad(y.sum(), x)[0]


@case(backend="inductor", why="passes.NEW: value changed")
def post_grad_pass_with_one_uuid_in_the_backward(compile):
    with config.patch(post_grad_custom_post_pass=Swap(aten.cos.default)):
        return sine_and_slope(compile, slope=getattr(torch, NEW))


@case(backend="inductor", why="passes.NEW: value changed")
def joint_pass_in_options_without_a_uuid(compile):
    options = {"joint_custom_pre_pass": lambda graph: replace(graph, aten.cos.default, getattr(aten, NEW).default)}
    return sine_and_slope(compile, slope=getattr(torch, NEW), options=options)


@case(backend="inductor", why="passes.NEW: value changed")
def pre_grad_pass(compile):
    with config.patch(pre_grad_custom_pass=lambda graph: replace(graph, torch.sin, getattr(torch, NEW))):
        return sine_and_slope(compile, forward=getattr(torch, NEW))


@case(backend="inductor", why="passes.NEW: value changed")
def partitioner(compile):
    with config.patch(custom_partitioner_fn=Partitioner()):
        return sine_and_slope(compile, slope=getattr(torch, NEW))


@case(backend="inductor", why="passes.NEW: value changed")
def pattern_matcher_pass(compile):
    from torch._inductor import pattern_matcher as matching

    patterns = matching.PatternMatcherPass()

    @matching.register_graph_pattern(matching.CallFunction(aten.sin.default, matching.Arg()), pass_dict=patterns)
    def swap(match, x):
        match.output_node().target = getattr(aten, NEW).default

    with config.patch(post_grad_custom_pre_pass=patterns.apply):
        return sine_and_slope(compile, forward=getattr(torch, NEW))


@case(backend="inductor")
def whole_and_jit_models_keep_their_own_passes(compile):
    def to(new):
        return {"post_grad_custom_post_pass": lambda graph: replace(graph, aten.sin.default, new)}

    whole = sine_and_slope(compile, forward=torch.exp, options=to(aten.exp.default))
    jit = sine_and_slope(compile, forward=torch.tanh, options=to(aten.tanh.default), aot=False)
    x = torch.randn(8)
    return whole, jit, compile(lambda x: torch.sin(x))(x)


@case(backend="inductor", why="passes.NEW: value changed")
def pattern_added_to_inductors_own_pass(compile):
    from torch._inductor import pattern_matcher as matching
    from torch._inductor.fx_passes.post_grad import pass_patterns

    @matching.register_graph_pattern(
        matching.CallFunction(aten.sin.default, matching.Arg()), pass_dict=pass_patterns[0]
    )
    def swap(match, x):
        match.output_node().target = getattr(aten, NEW).default

    try:
        return sine_and_slope(compile, forward=getattr(torch, NEW))
    finally:
        pass_patterns[0].patterns["call_function", aten.sin.default].pop()


@torch.library.custom_op("passes::scaled", mutates_args=())
def scaled(x: torch.Tensor) -> torch.Tensor:
    return getattr(x, NEW)()


scaled.register_fake(torch.empty_like)


@case(backend="inductor", why="passes.NEW: value changed")
def kernel_is_folded_into_a_constant(compile):
    with config.patch(always_keep_tensor_constants=True), config.patch(freezing=True), torch.no_grad():
        return compile(lambda x: x + scaled(torch.tensor([1.0, 2.0, 3.0])))(torch.randn(3))


@case(backend="inductor", why="aten.cosh in Inductor's lowerings")
def op_is_made_a_fallback(compile):
    from torch._inductor import lowering

    with mock.patch.dict(lowering.lowerings):
        if CHANGED:
            lowering.make_fallback(aten.cosh, warn=False)
        return compile(lambda x: x.cosh())(torch.randn(3))


@case(backend="inductor", why="aten.silu in Inductor's decompositions")
def decomposition_is_removed(compile):
    from torch._inductor import decomposition

    with mock.patch.dict(decomposition.decompositions):
        if CHANGED:
            del decomposition.decompositions[aten.silu.default]
        return compile(lambda x: torch.nn.functional.silu(x))(torch.randn(3))
