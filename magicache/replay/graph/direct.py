"""Do what AOTAutograd does around a lowered graph at run time, without importing it.

A lowered graph is pure. Around it, writes to inputs are applied, outputs that are views are made
views again, and for training the graph and its backward become one autograd function.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import torch

from magicache.artifacts.records import Plan, Training
from magicache.replay.graph import autograd, subclasses
from magicache.replay.graph.generators import Generators
from magicache.torch_compat import frame_hook, private
from magicache.torch_compat.protocols import BoxedFunction
from magicache.torch_compat.tensors import storage_id

if TYPE_CHECKING:

    class InAten(Protocol):
        """A backward that Dynamo can trace, once it is read. See Note [Compiled autograd]."""

        def deserialize(self) -> Callable[..., Any]: ...


def runtime(
    plan: Plan, forward: BoxedFunction, backward: BoxedFunction | None, in_aten: InAten | None
) -> Callable[..., Any]:
    """Return the callable that runs a lowered forward, and its backward, as the plan says."""
    if plan.autocast:
        forward, backward = _without_autocast(forward), backward and _without_autocast(backward)
    if slots := plan.subclasses:
        forward = subclasses.unwrapping_inputs(subclasses.wrapping_outputs(forward, slots.outputs), slots.inputs)
        if backward and slots.gradients is not None:
            backward = subclasses.wrapping_outputs(backward, slots.gradients)
    if plan.training and backward:
        call = _training(
            plan.training, _autograd_function(plan.training, plan.dynamic_mark, forward, backward, in_aten)
        )
    else:
        call = _inference(forward)
    written, has_epilogue = plan.written_in_graph, bool(plan.written_after or plan.views)

    def run(*inputs: object) -> Sequence[Any]:
        if written:
            torch.autograd.graph.increment_version([inputs[index] for index in written])
        outputs = call(list(inputs))
        if has_epilogue:
            outputs = _epilogue(plan, inputs, outputs)
        if plan.dynamic_dims:
            _mark_dynamic(outputs, plan.dynamic_dims, plan.dynamic_mark)
        if plan.grad_mode_after is not None:
            torch.set_grad_enabled(plan.grad_mode_after)
        return outputs

    return run


def _mark_dynamic(tensors: Sequence[object], dynamic_dims: list[tuple[int, set[int]]], mark: str) -> None:
    for index, dims in dynamic_dims:
        setattr(tensors[index], mark, dims | getattr(tensors[index], mark, set()))


def _without_autocast(program: BoxedFunction) -> BoxedFunction:
    def run(inputs: list[Any]) -> Sequence[Any]:
        with private.no_autocast():
            return program(inputs)

    return run


def _inference(forward: BoxedFunction) -> BoxedFunction:
    def run(inputs: list[Any]) -> Sequence[Any]:
        if not torch.is_grad_enabled():
            return forward(inputs)
        with torch.no_grad():
            return forward(inputs)

    return run


def _epilogue(plan: Plan, inputs: Sequence[Any], returns: Sequence[Any]) -> list[Any]:
    """Apply the graph's writes to its inputs, and return its outputs with each view made a view again."""
    for (index, data, shape, is_leaf), new in zip(plan.written_after, returns, strict=False):
        target = inputs[index]
        if shape:
            target.as_strided_(new.size(), new.stride(), new.storage_offset())
        if data:
            (target.detach() if is_leaf and target.requires_grad else target).copy_(new)
    results = returns[len(plan.written_after) :]
    outputs = list(results[: plan.outputs])
    for index, kind, base, requires_grad, steps in plan.views:
        if kind == "input itself":
            outputs[index] = inputs[base]
        else:
            viewed = (inputs if kind == "input" else results)[base]
            outputs[index] = _view(viewed, results[index], requires_grad, steps, plan.adds_offset_of_base)
    return outputs


def _view(base: torch.Tensor, like: torch.Tensor, requires_grad: bool, steps: Any, adds_offset: bool) -> torch.Tensor:
    """Return a view of `base` that shows what `like` shows, and is a true view for autograd and for later writes."""
    view = None
    if steps is not None:
        view = private.apply_view_steps(base, steps)
    elif (whole := private.base_of(like)) is not None:
        geometry = (whole.size(), whole.stride(), whole.storage_offset())
        same = geometry == (base.size(), base.stride(), base.storage_offset())
        view = private.view_again(like, base if same else base.as_strided(*geometry))
    if view is None or view.shape != like.shape:
        source, offset = base, like.storage_offset()
        if base.is_complex() != like.is_complex():
            source = torch.view_as_real(base) if base.is_complex() else torch.view_as_complex(base)
        if adds_offset and storage_id(base) != storage_id(like):
            offset += base.storage_offset()
        view = source.as_strided(like.size(), like.stride(), offset)
    if base.requires_grad != requires_grad:
        view = view.requires_grad_() if requires_grad else view.detach()
    return view if view.dtype == like.dtype else view.view(like.dtype)


def _training(training: Training, function: Any) -> BoxedFunction:
    def run(inputs: list[Any]) -> Sequence[Any]:
        for index in training.detached:
            if isinstance(inputs[index], torch.Tensor):
                inputs[index] = inputs[index].detach()
        with private.original_view_tracking(True), torch.enable_grad():
            returns = list(function.apply(*inputs))
        for index in training.hidden:
            returns[index] = returns[index][0]
        return returns

    return run


def _autograd_function(
    plan: Training, dynamic_mark: str, forward: BoxedFunction, backward: BoxedFunction, in_aten: InAten | None
) -> Any:
    generators = Generators(plan.generators)
    traceable: list[Callable[..., Any]] = []  # the backward for Dynamo to trace. See Note [Compiled autograd]

    class CompiledFunction(torch.autograd.Function):  # type: ignore[misc]
        boxed_grads_call = autograd.BoxedUnlessCompiled()

        @staticmethod
        def forward(ctx: Any, *inputs: object) -> tuple[Any, ...]:
            if plan.generators:
                ctx.call = generators.before_forward()
            results = forward([*inputs, *generators.of_forward])
            checked, ctx.unchecked = saved_for_backward(plan, results, dynamic_mark)
            ctx.save_for_backward(*checked)
            ctx.sizes = results[plan.saved_sizes]
            returns = list(results[: plan.returns])
            for index in plan.unsafe_views:
                returns[index] = private.unsafe_view(returns[index], returns[index].shape)
            for index in plan.hidden:
                returns[index] = [returns[index]]
            ctx.mark_non_differentiable(*[returns[i] for i in plan.constant if isinstance(returns[i], torch.Tensor)])
            private.leave_gradients_undefined(ctx)
            return tuple(returns)

        @staticmethod
        def backward(ctx: Any, *given: object) -> tuple[Any, ...]:
            if torch.compiler.is_dynamo_compiling():
                return tuple(traceable[0](*ctx.sizes, *ctx.saved_tensors, *ctx.unchecked, *_tangents(plan, given)))
            _check_backward_may_run(plan)
            gradients = given[0] if type(given[0]) is list else list(given)
            inputs = [*ctx.sizes, *ctx.saved_tensors, *ctx.unchecked]
            inputs += _tangents(plan, gradients)
            gradients.clear()
            if plan.generators:
                generators.before_backward(ctx.call, autograd.is_graph_retained())
                inputs += generators.of_backward
            ctx.maybe_clear_saved_tensors()
            context = autograd.context_of_backward_call()
            return run_backward(inputs) if context is None else context.copy().run(run_backward, inputs)

    def run_backward(inputs: list[Any]) -> tuple[Any, ...]:
        if not torch.is_grad_enabled():
            return tuple(backward(inputs))
        anchor = torch.empty(0, requires_grad=plan.always_refuses_double_backward)
        return _OnceDifferentiable.apply(backward, anchor, *inputs)

    def load_traceable() -> None:
        if in_aten and not traceable:
            traceable.append(in_aten.deserialize())

    autograd.before_compiled_autograd(CompiledFunction, load_traceable)
    frame_hook.shield(CompiledFunction.backward.__code__)
    return CompiledFunction


def saved_for_backward(plan: Training, results: Sequence[Any], dynamic_mark: str) -> tuple[list[Any], list[Any]]:
    """Return the tensors of a forward that autograd is to check for writes, and the other values that it saves."""
    saved, is_view = [*results[plan.saved], *results[plan.saved_unchecked]], private.is_view
    for index in plan.detached_if_view:  # a saved view would keep the graph of its base alive
        if is_view(saved[index]):
            saved[index] = saved[index].detach()
    _mark_dynamic(saved, plan.dynamic_dims_of_saved, dynamic_mark)
    checked = len(results[plan.saved])
    return saved[:checked], [*saved[checked:], *results[plan.saved_objects]]


def _tangents(plan: Training, gradients: Sequence[Any]) -> list[Any]:
    return [part for index, slot in plan.tangents for part in subclasses.tangent_parts(gradients[index], slot)]


def _check_backward_may_run(plan: Training) -> None:
    if private.current_transform() is not None:
        raise RuntimeError("A compiled backward cannot run under vmap or another torch.func transform")
    if plan.deterministic is False and torch.are_deterministic_algorithms_enabled():
        raise RuntimeError("This backward was compiled before torch.use_deterministic_algorithms(True) was set")
    if plan.backward_writes_inputs and torch.is_grad_enabled():
        raise RuntimeError("This compiled backward writes to its inputs, so it cannot run with create_graph=True")


class _OnceDifferentiable(torch.autograd.Function):  # type: ignore[misc]
    """Makes a second derivative an error, where it would silently be zero."""

    @staticmethod
    def forward(ctx: object, backward: BoxedFunction, anchor: torch.Tensor, *inputs: object) -> tuple[Any, ...]:
        return tuple(backward(list(inputs)))

    @staticmethod
    def backward(ctx: object, *gradients: object) -> None:
        raise RuntimeError("torch.compile with aot_autograd does not currently support double backward")
