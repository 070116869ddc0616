"""Run the lowered pieces of a graph one after the other, as if they were one lowered graph.

Note [Chaining pieces]
A piece that runs on its own is an autograd function, which costs the host as much as several kernel launches. Most
pieces need nothing else around them, so their forwards are called in turn, and their backwards in reverse:

    x, saved_0 = forward_0(x, weights_0)        gradient, of_weights_1 = backward_1(saved_1, gradient)
    x, saved_1 = forward_1(x, weights_1)        gradient, of_weights_0 = backward_0(saved_0, gradient)

`direct.py` makes one autograd function of the two chains, as AOTAutograd does of a graph that was not cut. Each value
is dropped after its last use, and what a piece has saved is dropped by its backward.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from magicache.artifacts.backward import BackwardGraph
from magicache.artifacts.records import Plan, Slot, Training, Wiring
from magicache.record import Record
from magicache.replay.graph import direct, subclasses
from magicache.torch_compat import private
from magicache.torch_compat.protocols import BoxedFunction


class Lowered(Record):
    """A piece that is loaded, with nothing around it yet."""

    plan: Plan
    forward: BoxedFunction
    backward: BoxedFunction | None
    in_aten: BackwardGraph | None


def can_be_chained(plan: Plan) -> bool:
    """Say whether a piece leaves nothing to be done after its forward, such as making a view or changing grad mode."""
    has_epilogue = plan.written_after or plan.views or plan.grad_mode_after is not None
    return not (has_epilogue or plan.subclasses or (plan.training and plan.training.generators))


def runtime(wiring: Wiring, pieces: dict[int, Lowered]) -> Callable[..., Any]:
    """Return the callable that runs these pieces as the wiring says. See Note [Chaining pieces]."""
    links = _links(wiring, pieces)
    forward, trained = _forward(wiring, links), [link for link in links if link.training]
    if not trained:
        return direct.runtime(_plan(wiring, links, None), forward, None, None)
    training = _training(wiring, trained)
    with_gradient = [wiring.outputs[index] for index, _ in training.tangents]
    backwards = _Backwards(wiring, trained, with_gradient)
    in_aten = backwards if all(link.piece.in_aten for link in trained) else None
    backward = backwards.chained([link.piece.backward for link in trained])
    return direct.runtime(_plan(wiring, links, training), forward, backward, in_aten)


class _Link:
    """One call of a piece. Values are known by their numbers in the wiring."""

    def __init__(self, piece: Lowered, takes: list[int], gives: range) -> None:
        self.piece, self.takes, self.gives = piece, takes, gives
        self.training: Any = piece.plan.training
        self.last_uses: list[int] = []  # the values that no later piece takes
        # The values whose gradients its backward takes, and how each has to be laid out.
        self.tangents = [(gives[index], slot) for index, slot in (self.training.tangents if self.training else ())]


def _links(wiring: Wiring, pieces: dict[int, Lowered]) -> list[_Link]:
    links = [_Link(pieces[number], takes, gives) for number, takes, gives in wiring.calls]
    last_users = {value: link for link in links for value in link.takes}
    for value, link in last_users.items():
        if value >= wiring.inputs and value not in wiring.outputs:  # the caller holds the inputs anyway
            link.last_uses.append(value)
    return links


def _forward(wiring: Wiring, links: list[_Link]) -> BoxedFunction:
    """Return the chain of forwards. If there is a backward, it gives the tensors to save and a note on each piece."""

    def run(values: list[Any]) -> Sequence[Any]:
        saved: list[Any] = []
        notes: list[Any] = []
        for link in links:
            results = [values[value] for value in link.takes]
            for value in link.last_uses:
                values[value] = None
            results = link.piece.forward(results)  # type: ignore[assignment]
            values += results[: len(link.gives)]
            if link.training:
                _save(link, results, values, saved, notes)
        outputs = [values[value] for value in wiring.outputs]
        values.clear()
        return [*outputs, *saved, notes] if notes else outputs

    return run


def _save(link: _Link, results: Sequence[Any], values: list[Any], saved: list[Any], notes: list[Any]) -> None:
    """Add what a piece's backward needs to `saved`, or to its note if autograd is not to check it for writes."""
    training = link.training
    checked, unchecked = direct.saved_for_backward(training, results, link.piece.plan.dynamic_mark)
    for index in training.unsafe_views:
        view = values[link.gives[index]]
        values[link.gives[index]] = private.unsafe_view(view, view.shape)
    blanks = [(values[value].shape, values[value].dtype, values[value].device) for value, _ in link.tangents]
    notes.append((len(saved), results[training.saved_sizes], unchecked, blanks))
    saved += checked


class _Backwards:
    """Chains the backwards of the pieces that have one. `with_gradient` are the outputs whose gradients it is given."""

    def __init__(self, wiring: Wiring, links: list[_Link], with_gradient: list[int]) -> None:
        self._links, self._inputs, self._with_gradient = links, wiring.inputs, with_gradient
        self._values = wiring.calls[-1][2].stop

    def chained(self, programs: list[Any]) -> BoxedFunction:
        """Return the backward of the whole graph, given one for each link."""
        input_count, value_count, with_gradient = self._inputs, self._values, self._with_gradient
        steps = [(link.takes, link.tangents, program) for link, program in zip(self._links, programs, strict=True)]

        def run(saved: list[Any]) -> Sequence[Any]:
            gradients: list[Any] = [None] * value_count
            for value in with_gradient[::-1]:
                gradients[value] = saved.pop()
            notes = saved.pop()
            for number in range(len(steps) - 1, -1, -1):
                (takes, tangents, program), (start, sizes, unchecked, blanks) = steps[number], notes[number]
                inputs = [*sizes, *saved[start:], *unchecked, *_take_tangents(gradients, tangents, blanks)]
                del saved[start:]
                _accumulate(gradients, takes, program(inputs))
            return gradients[:input_count]

        return run

    def deserialize(self) -> Callable[..., Any]:
        """Return the backward for Dynamo to trace. See Note [Compiled autograd]."""
        in_aten: set[Any] = {link.piece.in_aten for link in self._links}
        programs = {each: _boxed(each.deserialize()) for each in in_aten}
        backward = self.chained([programs[link.piece.in_aten] for link in self._links])
        return lambda *inputs: backward(list(inputs))


def _boxed(graph: Callable[..., Any]) -> BoxedFunction:
    return lambda inputs: graph(*inputs)


def _take_tangents(gradients: list[Any], tangents: list[tuple[int, Slot]], blanks: list[Any]) -> list[Any]:
    """Take the gradients of a piece's outputs out of `gradients`. As in autograd, zeros stand for a missing one."""
    taken = []
    for (value, slot), (shape, dtype, device) in zip(tangents, blanks, strict=True):
        gradient, gradients[value] = gradients[value], None
        if gradient is None:
            gradient = torch.zeros(shape, dtype=dtype, device=device)
        taken += subclasses.tangent_parts(gradient, slot)
    return taken


def _accumulate(gradients: list[Any], values: list[int], more: Sequence[Any]) -> None:
    for value, gradient in zip(values, more, strict=True):
        if gradient is not None:
            gradients[value] = gradient if gradients[value] is None else gradients[value] + gradient


def _plan(wiring: Wiring, links: list[_Link], training: Training | None) -> Plan:
    """Return what has to run around the whole chain."""
    written = {link.takes[index] for link in links for index in link.piece.plan.written_in_graph}
    dynamic_dims = {link.gives[index]: dims for link in links for index, dims in link.piece.plan.dynamic_dims}
    marked = [(index, dynamic_dims[value]) for index, value in enumerate(wiring.outputs) if value in dynamic_dims]
    return links[0].piece.plan.replace(
        written_in_graph=sorted(value for value in written if value < wiring.inputs),
        outputs=len(wiring.outputs),
        dynamic_dims=marked,
        autocast=any(link.piece.plan.autocast for link in links),
        training=training,
    )


def _training(wiring: Wiring, links: list[_Link]) -> Training:
    """Return how the two chains become one autograd function. `links` are those that have a backward."""
    plans: list[Training] = [link.training for link in links]
    connected = {value for link in links for at, value in enumerate(link.takes) if at not in link.training.detached}
    slots = {value: slot for link in links for value, slot in link.tangents}
    returns, nothing = len(wiring.outputs), slice(0, 0)
    return Training(
        detached=[value for value in range(wiring.inputs) if value not in connected],
        returns=returns,
        saved=slice(returns, -1),
        saved_unchecked=nothing,
        saved_objects=slice(-1, None),
        saved_sizes=nothing,
        detached_if_view=[],
        dynamic_dims_of_saved=[],
        hidden=[],
        unsafe_views=[],
        constant=[index for index, value in enumerate(wiring.outputs) if value not in slots],
        tangents=[(index, slots[value]) for index, value in enumerate(wiring.outputs) if value in slots],
        deterministic=plans[0].deterministic,
        backward_writes_inputs=any(plan.backward_writes_inputs for plan in plans),
        always_refuses_double_backward=any(plan.always_refuses_double_backward for plan in plans),
        generators=[],
    )
