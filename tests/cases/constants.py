"""Tensors that become part of a graph, and what else Dynamo does not trace into."""

import contextlib
import dataclasses

import torch
import torch._opaque_base
from torch import nn

from tests.support.inside import CHANGED, case


@contextlib.contextmanager
def frozen(seed):
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        state = torch.get_rng_state()
        torch.manual_seed(seed)
        layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 2)
        torch.set_rng_state(state)
        yield nn.Sequential(*layers).eval()


@case(backend="inductor")
def frozen_weights(compile):
    import torch._inductor.config

    with frozen(seed=0) as model:
        return compile(model)(torch.randn(2, 3, 4, 4))


@case(backend="inductor", why="the values that freezing put into the code changed")
def other_frozen_weights(compile):
    import torch._inductor.config

    with frozen(seed=CHANGED) as model:
        return compile(model)(torch.randn(2, 3, 4, 4))


@case
def tensor_from_assume_constant_result(compile):
    @torch.compiler.assume_constant_result
    def table():
        return torch.arange(3.0)

    return compile(lambda x: x * table())(torch.randn(3))


@case
def nonstrict_trace(compile):
    @torch._dynamo.nonstrict_trace
    def mix(parts):
        return parts["a"].sin() + parts["b"]

    return compile(lambda x: mix({"a": x, "b": x * 2}))(torch.randn(3))


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    second: torch.Tensor


torch.utils._pytree.register_dataclass(Pair)


@case
def nonstrict_trace_of_a_dataclass(compile):
    @torch._dynamo.nonstrict_trace
    def mix(pair):
        return pair.first.sin() + pair.second

    return compile(lambda x: mix(Pair(x, x * 2)))(torch.randn(3))


@case
def tensor_that_untraced_code_holds_is_seen_to_change(compile):
    gain = torch.arange(20.0)

    @torch._dynamo.nonstrict_trace
    def scale(x):
        return x * gain

    call, x = compile(lambda x: scale(x) + 1), torch.randn(20)
    first = call(x)
    gain.data.mul_(2)
    return first, call(x)


@case(why="its code or contents changed")
def tensor_that_untraced_code_holds_differs(compile):
    gain = torch.full([3], 3.0 if CHANGED else 2.0)

    @torch._dynamo.nonstrict_trace
    def scale(x):
        return x * gain

    return compile(lambda x: scale(x) + 1)(torch.randn(3))


@case
def leaf_function(compile):
    from torch._dynamo.decorators import leaf_function

    @leaf_function
    def positive_part(x):
        return (x.relu() if x.sum() > -1e9 else x,)

    @positive_part.register_fake
    def _(x):
        return (x.relu(),)

    x = torch.randn(3, requires_grad=True)
    y = compile(lambda x: positive_part(x * 2)[0] + 1)(x)
    return y, torch.autograd.grad(y.sum(), x)


class Counter(torch._opaque_base.OpaqueBase):
    def __init__(self, step):
        self.step = step


torch._library.opaque_object.register_opaque_type(Counter, typ="reference")
torch.library.define(
    "constants::add", f"(Tensor x, {torch._library.opaque_object.get_opaque_type_name(Counter)} c) -> Tensor"
)
torch.library.impl("constants::add", "CPU", lambda x, counter: x + counter.step)
torch.library.register_fake("constants::add", lambda x, counter: torch.empty_like(x))


@case
def opaque_object_as_argument(compile):
    call = compile(lambda x, counter: torch.ops.constants.add(x.sin(), counter) * 2)
    return [call(torch.randn(3), Counter(step + CHANGED)) for step in (1, 5)]


SEEN = []


@torch.library.custom_op("constants::note", mutates_args=())
def note(x: torch.Tensor) -> None:
    SEEN.append(x.sum().item())


note.register_fake(lambda x: None)
torch.library._register_effectful_op(torch.ops.constants.note.default, torch._library.effects.EffectType.ORDERED)


@case
def op_with_ordered_side_effects(compile):
    def forward(x):
        note(x)
        note(x * 2)
        return x + 1

    SEEN.clear()
    return compile(forward)(torch.ones(2)), list(SEEN)


class Dial(torch._opaque_base.OpaqueBase):
    def __init__(self, gain):
        self.gain = gain


opaque = torch._library.opaque_object
opaque.register_opaque_type(
    Dial, typ="reference", guard_fn=lambda dial: [dial.gain], members={"gain": opaque.MemberType.USE_REAL}
)
torch.library.define("constants::turn", f"(Tensor x, {opaque.get_opaque_type_name(Dial)} dial) -> Tensor")
torch.library.impl("constants::turn", "CPU", lambda x, dial: x.repeat(dial.gain))
torch.library.register_fake("constants::turn", lambda x, dial: x.new_empty(x.shape[0] * dial.gain))


@case
def opaque_object_changes_between_calls(compile):
    """Only the fake reads the member, so only `guard_fn` covers it."""
    compiled, dial = compile(lambda x, dial: x * torch.ops.constants.turn(x, dial).shape[0]), Dial(2)
    first = compiled(x := torch.randn(3), dial)
    dial.gain = 3
    return first, compiled(x, dial)
