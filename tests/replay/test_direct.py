"""The direct loader on its own: plans written by hand, around programs that are plain Python."""

import itertools
import weakref
from unittest import mock

import pytest
import torch

import magicache
from magicache.artifacts.records import Leaf, Plan, Training
from magicache.capture.graph import artifact
from magicache.errors import Unportable
from magicache.replay.graph import direct, launchers
from magicache.replay.graph.generators import Generators

NOTHING = slice(0, 0)
INFERENCE = Plan([], [], 1, [], False, [], "mark", None, False, None, None)
SINE = Training(
    detached=[],
    returns=1,
    saved=slice(1, 2),
    saved_unchecked=NOTHING,
    saved_objects=NOTHING,
    saved_sizes=NOTHING,
    detached_if_view=[0],
    dynamic_dims_of_saved=[],
    hidden=[],
    unsafe_views=[],
    constant=[],
    tangents=[(0, Leaf(memory=(torch.contiguous_format, (), ())))],
    deterministic=False,
    backward_writes_inputs=False,
    always_refuses_double_backward=True,
    generators=[],
)


def boxed(function):
    return lambda inputs: function(*inputs)


def sine(backward=lambda x, gradient: [gradient * x.cos()], autocast=False, **changes):
    plan = INFERENCE.replace(training=SINE.replace(**changes), autocast=autocast)
    run = direct.runtime(plan, boxed(lambda x: [x.sin(), x]), boxed(backward), None)
    return lambda x: run(x)[0]


def test_inference_runs_without_grad_and_autocast_and_leaves_the_mode_that_the_graph_set():
    plan = INFERENCE.replace(autocast=True, grad_mode_after=False, dynamic_dims=[(0, {1})])
    x = torch.ones(2, 2, requires_grad=True)
    with torch.enable_grad(), torch.autocast("cpu"):
        (y,) = direct.runtime(plan, boxed(lambda x: [x @ x]), None, None)(x)
        assert (y.requires_grad, y.dtype, y.mark, torch.is_grad_enabled()) == (False, torch.float32, {1}, False)


def test_writes_to_inputs_are_applied_and_counted():
    plan = INFERENCE.replace(written_in_graph=[0], written_after=[(1, True, False, True), (2, False, True, False)])
    inputs = torch.ones(2), torch.ones(2, requires_grad=True), torch.ones(2, 3)
    assert direct.runtime(plan, boxed(lambda a, b, c: [b * 3, c.t(), 7]), None, None)(*inputs) == [7]
    assert (inputs[0]._version, inputs[1].tolist(), inputs[2].shape) == (1, [3, 3], (3, 2))


@pytest.mark.parametrize(("adds_offset", "first"), [(False, 1), (True, 5)])
def test_a_view_that_was_computed_on_a_copy_becomes_a_view_of_the_input(adds_offset, first):
    plan = INFERENCE.replace(views=[(0, "input", 0, False, None)], adds_offset_of_base=adds_offset)
    whole = torch.arange(8)
    (view,) = direct.runtime(plan, boxed(lambda x: [x.clone()[1:].detach()]), None, None)(whole[4:])
    assert view._base is whole and view.tolist() == [first, first + 1, first + 2]


def test_a_gradient_reaches_backward_in_the_layout_that_was_traced():
    strides = []
    x = torch.ones(2, 3, requires_grad=True)
    for layout in ((torch.contiguous_format, (), ()), (None, (2, 3), (1, 2))):
        tangents = [(0, Leaf(memory=layout))]
        sine(lambda x, gradient: strides.append(gradient.stride()) or [x], tangents=tangents)(x).sum().backward()
    assert strides == [(3, 1), (1, 2)]


def test_only_a_checked_tensor_may_not_be_written_before_backward():
    x = torch.zeros(2, requires_grad=True)
    checked, unchecked = sine()(x), sine(saved=NOTHING, saved_unchecked=slice(1, 2))(x)
    x.detach().add_(0)
    assert torch.autograd.grad(unchecked.sum(), x)[0].tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="inplace operation"):
        checked.sum().backward()


def test_a_backward_refuses_what_it_was_not_compiled_for():
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(sine()(x).sum(), x, create_graph=True)[0].sum().backward()
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(sine(backward_writes_inputs=True)(x).sum(), x, create_graph=True)
    y = sine()(x)
    with pytest.raises(RuntimeError, match="vmap"):
        torch.vmap(lambda gradient: torch.autograd.grad(y, x, gradient))(torch.eye(2))
    with mock.patch("torch.are_deterministic_algorithms_enabled"), pytest.raises(RuntimeError, match="deterministic"):
        sine()(x).sum().backward()


def test_misaligned_inputs_are_copied_and_written_back_and_none_is_kept_alive():
    def program(inputs):
        offsets, last = [x.data_ptr() % 16 for x in inputs], weakref.ref(inputs.pop())
        inputs[0].add_(1)
        return offsets, last()

    flat = torch.zeros(3)
    inputs = [flat[1:], torch.zeros(3)[1:], torch.zeros(3)]
    result = launchers.aligning(program, [0, 1, 2], [0])(inputs)
    assert result == ([0, 0, 0], None) and flat.tolist() == [0, 1, 1]


@pytest.fixture
def generators(monkeypatch):
    monkeypatch.setattr(torch.cuda, "default_generators", [mock.Mock(clone_state=torch.Generator)])
    return Generators([0])


def draw(of):
    return torch.rand(2, generator=of[0]).tolist()


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_backward_draws_what_its_forward_drew_in_any_order_and_again_if_retained(generators, order):
    for _ in range(2):
        drawn = [(generators.before_forward(), draw(generators.of_forward)) for _ in range(4)]
        for index, is_retained in [(order[1], True), (order[1], True), *((index, False) for index in order)]:
            generators.before_backward(drawn[index][0], is_retained)
            assert draw(generators.of_backward) == drawn[index][1]


def test_steps_in_the_usual_order_touch_no_state_so_that_they_can_be_captured(generators):
    generators.before_backward(generators.before_forward(), False)
    generators.of_forward, generators.of_backward = [mock.Mock()], [mock.Mock()]
    for _ in range(2):
        generators.before_backward(generators.before_forward(), False)
    assert generators.of_forward[0].mock_calls == generators.of_backward[0].mock_calls == []


def test_a_field_that_the_loader_does_not_know_sends_the_graph_through_torch():
    with mock.patch.object(artifact, "plan_of", wraps=artifact.plan_of) as plan_of:
        magicache.compile(lambda x: x.sin(), backend="aot_eager")(torch.ones(2, requires_grad=True))
    (entry,) = plan_of.call_args.args
    meta = entry.runtime_metadata
    assert plan_of(entry).training
    for record in (entry, entry.compiled_bw, meta, *meta.input_info, *meta.output_info, *meta.subclass_tangent_meta):
        with mock.patch.dict(vars(record), new_feature=None), pytest.raises(Unportable, match="new_feature"):
            plan_of(entry)
    with mock.patch.dict(vars(meta), num_backward_tokens=1), pytest.raises(Unportable, match="num_backward_tokens"):
        plan_of(entry)
