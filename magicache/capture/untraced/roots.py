"""Find where torch holds the program's code, and so when a compile has to be observed. See Note [Untraced code].

A compile with no such code is not observed at all. In others, observing pauses where only torch's code is known to run.
"""

import contextlib
import enum
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, FunctionType
from typing import Any

import torch

from magicache.capture.untraced import baseline, listing
from magicache.capture.untraced.instructions import Observer
from magicache.capture.untraced.reads import Reads
from magicache.capture.untraced.uses import Uses
from magicache.cpython.events import Switch, listening
from magicache.cpython.wrappers import functions_in
from magicache.fingerprint.depths import Depth, definition, fingerprint
from magicache.keys import compiler_config, patches
from magicache.keys.patches import function_behind
from magicache.state import operators, settings, source_layout
from magicache.state.arguments import leaves
from magicache.state.owners import Owner, has_programs_code, is_library, is_programs, owner_of
from magicache.torch_compat import private
from magicache.torch_compat.patches import patched
from magicache.torch_compat.protocols import Function

# On Python 3.11 an observed trace takes several times as long, and models from transformers meet such methods.
_ONLY_IN_A_CALL = ("_missing_",)
_GIVE_NO_VALUE = ("__setattr__", "__delattr__")


class Watch:
    """Observes one frame's compile. `trace` has what was read while Dynamo traced."""

    def __init__(self, given: dict[str, object], is_listening: bool = True) -> None:
        """Find the roots. `given` has the values behind those factors of the key that hold the program's code.

        Unless it `is_listening`, the program's code runs unobserved, and nothing of this compile may be stored.
        """
        self.given, self._patches, self._is_listening = given, listing.patched_code(), is_listening
        self._roots = [f"resolve{place!r}" for place in self._patches]
        self._observer = Observer(Reads(given))
        with self._observer.reads.refuse_on_error("a kernel over one of torch's ops"):
            self._roots += [f"added_rule({name!r})" for name in patches.added_rules(None)]
        self._problems = self._observer.reads.problems
        self._may_run_anywhere = bool(self._roots or self._problems) or any(
            name.startswith("DTensor") for name in given
        )
        self._roots += [f"GIVEN[{name!r}]" for name in given]
        self._has_only_passes = all(map(settings.is_graph_pass, given))
        self.has_roots = bool(self._roots or self._problems)
        self._parts: dict[int, tuple[object, list[Any]]] = {}  # by id of a node's target
        self._switch: Switch
        self._states = [False]  # whether to observe, for each `_switched` block. The second is that of the whole trace
        self._is_on = False
        self._met: dict[tuple[int, bool], type] = {}  # by id, and whether it was called
        self._uses: list[Uses] = []
        self.trace = self._observer.reads

    @contextlib.contextmanager
    def observing(self, base: FrameType) -> Iterator[None]:
        """Install the hooks and listen to Python's events during the block.

        `base` is the frame that starts the compile.
        """
        hooks = {
            "torch._dynamo.utils:run_node": self._on_node,
            "torch._dynamo.variables.functions:PolyfilledFunctionVariable.call_function": self._on_substitute,
            "torch._subclasses.fake_tensor:FakeTensorMode.from_tensor": self._on_input,
            "torch._subclasses.fake_tensor:FakeTensorMode.dispatch": self._on_fake_op,
        }
        self._observer.base = base
        in_dynamo = any(private.is_dynamo(module) for module, _ in self._patches)
        self._observer.follows_only_roots = True
        events = listening(self._observer) if self._is_listening else contextlib.nullcontext(lambda is_on: None)
        with events as self._switch, patched(hooks), self._switched(in_dynamo):
            yield

    def import_inductor(self) -> None:
        """Import Inductor, and take for roots what import hooks have patched into it meanwhile."""
        with self._switched(False):
            baseline.import_inductor()
            self._add_patches_of_new_modules()

    def _add_patches_of_new_modules(self) -> list[tuple[str, str]]:
        places = [place for place in listing.patched_code(rechecks=False) if place not in self._patches]
        self._patches += places
        self._roots += [f"resolve{place!r}" for place in places]
        if places:
            self.has_roots = self._may_run_anywhere = True
        return places

    def start_trace(self) -> None:
        """Begin a new record of reads, as Dynamo starts over at a graph break."""
        with self._switched(False):
            self._observer.uses = Uses(self._new_reads(()))
        self.trace = self._observer.reads
        self._uses.append(self._observer.uses)

    def meet(self, value: object, is_called: bool = False) -> None:
        """Note that the trace has got hold of `value`.

        If Dynamo may run its methods for real, the rest of the trace is observed.
        """
        cls = value if issubclass(type(value), type) else type(value)
        if (id(cls), is_called) in self._met or not (cls is value or issubclass(cls, enum.Enum)):  # type: ignore[arg-type]
            return
        self._met[id(cls), is_called] = cls  # type: ignore[assignment]
        methods = _methods_that_dynamo_may_run(cls)
        self._observer.roots_once_called |= dict.fromkeys(map(id, methods), cls)
        if any(is_called or method.__name__ not in _ONLY_IN_A_CALL for method in methods):
            self._states[1] = True
            self._follow_state()

    def was_stored(self, remove: Callable[[], None]) -> None:
        """Note that the frame and its graph were stored.

        `remove` takes them out of the store again. See Note [State of a pass].
        """
        for uses in self._uses:
            uses.was_stored(remove)

    def _new_reads(self, parts: Iterable[object]) -> Reads:
        reads = Reads(self.given)
        reads.problems += self._problems
        for part in parts:
            with reads.refuse_on_error(_name_of(part)):
                reads.add_root(part)
        for root in self._roots:
            with reads.refuse_on_error(root):
                reads.add_path(root)
        return reads

    @contextlib.contextmanager
    def record_separately(
        self, parts: list[Any], inputs: Iterable[object] = (), is_wanted: bool = True
    ) -> Iterator[Uses]:
        """Observe a backend, or one function, into `reads` of its own. `parts` are the program's objects in it."""
        with self._switched(False):
            observer, uses = self._observer, Uses(self._new_reads(parts))
        self._uses.append(uses)
        uses.examples = {id(value) for value in inputs if type(value) in (torch.Tensor, torch.nn.Parameter)}
        outer, observer.uses = observer.uses, uses
        is_needed = is_wanted and self._is_listening and bool(parts or self.has_roots or self.trace.operators)
        try:
            with patched(self._hooks_into_backends() if is_needed else {}), self._following_all(is_needed):
                yield uses
            with self._switched(False):
                for module, path in self._add_patches_of_new_modules():
                    uses.reads.refuse(f"{module}.{path}", "it was patched in while the graph was being compiled")
        finally:
            observer.uses = outer

    def _hooks_into_backends(self) -> dict[str, object]:
        """Return the patches that pause the observer where AOTAutograd and Inductor run only torch's code."""
        hooks: dict[str, object] = {}
        if source_layout.INDUCTOR in sys.modules:
            hooks |= {
                "torch._inductor.constant_folding:ConstantFolder.call_function": self._on_folding,
                "torch._inductor.compile_fx:fx_codegen_and_compile": self._on_compiler,
                "torch._inductor.compile_fx:_recursive_joint_graph_passes": self._on_joint_passes,
                "torch.fx.passes.graph_transform_observer:GraphTransformObserver.apply_gm_pass": self._on_pass,
                "torch.fx.passes.graph_transform_observer:GraphTransformObserver.apply_graph_pass": self._on_pass,
            }
        if "backend" not in self.given:
            hooks |= {
                "torch._functorch.aot_autograd:aot_stage2_compile": self._on_compiler,
                "torch._subclasses.functional_tensor:FunctionalTensorMode.__torch_dispatch__": self._on_traced_op,
            }
        return hooks

    def run_constant(self, function: Function, args: Any, kwargs: Any) -> tuple[object, str]:
        """Call an `assume_constant_result` function. Return its result, and why a load must not call it again, or "".

        An installed package's function is not observed: most ask what else is installed.
        """
        if owner_of(function_behind(function)) is not Owner.USER:
            with self._switched(False):
                return function(*args, **kwargs), ""
        with self.record_separately(self._parts_of(function)) as uses:
            uses.may_draw = True  # a load calls it with the generator as it is, and puts that back
            result = function(*args, **kwargs)
        uses.reads.check_unchanged()
        return result, next(iter(uses.reads.problems), "").partition(", and ")[2]

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """Stop observing during the block, for our own work in the middle of a compile."""
        return self._switched(False)

    def run_given(self, function: Function, *args: object) -> Any:
        """Call one of the `given` functions where the compile is not observed otherwise."""
        with self._following_all(self.has_roots):
            return function(*args)

    @contextlib.contextmanager
    def _switched(self, is_on: bool) -> Iterator[None]:
        """Turn the observer on or off for the block."""
        self._states.append(is_on)
        try:
            self._follow_state()
            yield
        finally:
            self._states.pop()
            self._follow_state()

    def _follow_state(self) -> None:
        if self._is_on != self._states[-1]:
            self._is_on = self._states[-1]
            self._switch(self._is_on)

    @contextlib.contextmanager
    def _following_all(self, is_on: bool) -> Iterator[None]:
        """Count any code of the program's that runs in the block, and not only what a root leads to."""
        outer, self._observer.follows_only_roots = self._observer.follows_only_roots, False
        try:
            with self._switched(is_on):
                yield
        finally:
            self._observer.follows_only_roots = outer

    def _with_roots(self, parts: list[Any], call: Function, *args: object, **kwargs: object) -> Any:
        """Make a call, and observe it if these `parts` or any other code of the program's may run in it."""
        if not (parts or self._may_run_anywhere):
            return call(*args, **kwargs)
        with self._switched(False):
            for part in parts:
                with self._observer.reads.refuse_on_error(_name_of(part)):
                    self._observer.reads.add_root(part)
        with self._following_all(True):
            return call(*args, **kwargs)

    def _on_node(self, run: Function, tracer: object, node: Any, args: object, kwargs: object, module: object) -> Any:
        """Observe a node that holds the program's code.

        Dynamo runs each on fake tensors, to learn its result's sizes.
        """
        parts: list[Any] = []
        for value in map(private.function_in_spec, leaves([node.target, args, kwargs])):
            if isinstance(value, torch.Tensor):
                parts += _subclasses_in(value)
            elif callable(value):
                parts += self._parts_of(value)
        return self._with_roots(parts, run, tracer, node, args, kwargs, module)

    def _parts_of(self, target: object) -> list[Any]:
        if id(target) not in self._parts:
            with self._observer.reads.refuse_on_error(_name_of(target)):
                is_subgraph = isinstance(target, torch.fx.GraphModule)  # whose nodes have been run
                self._parts[id(target)] = (target, [] if is_subgraph else definition([target]).parts)
        return self._parts.get(id(target), (target, []))[1]

    def _on_input(self, make_fake: Function, mode: object, tensor: object, *args: object, **kwargs: object) -> Any:
        return self._with_roots(_subclasses_in(tensor), make_fake, mode, tensor, *args, **kwargs)

    def _on_substitute(self, call: Function, variable: Any, tx: object, args: Any, kwargs: Any) -> Any:
        """Observe a function that Dynamo may run in place of its `substitute_in_graph`, as it does given constants."""
        is_run = (
            not is_library(variable.fn)
            and variable.can_constant_fold_through()
            and all(arg.is_python_constant() for arg in [*args, *kwargs.values()])
        )
        if is_run and (parts := self._parts_of(variable.fn)):
            return self._with_roots(parts, call, variable, tx, args, kwargs)
        return call(variable, tx, args, kwargs)

    def _on_fake_op(
        self, dispatch: Function, mode: object, op: object, types: object, args: object = (), kwargs: object = None
    ) -> Any:
        if isinstance(op, private.OpOverload) and operators.is_custom(op):
            self._note_kernels(op, leaves([args, kwargs]))
            return self._with_roots([op], dispatch, mode, op, types, args, kwargs or {})
        if not self._is_on or not self._may_pause() or not isinstance(op, private.OpOverload):
            return dispatch(mode, op, types, args, kwargs or {})
        with self._switched(False):
            return dispatch(mode, op, types, args, kwargs or {})

    def _on_folding(self, call: Function, folder: object, op: object, args: object, kwargs: object) -> Any:
        if isinstance(op, operators.OPERATORS) and operators.is_custom(op):
            self._note_kernels(op, [])
            return self._with_roots([op], call, folder, op, args, kwargs)
        return call(folder, op, args, kwargs)

    def _note_kernels(self, op: object, values: list[Any]) -> None:
        if not values or (any(map(torch.is_tensor, values)) and private.computes_for_real(values)):
            with self._switched(False), self._observer.reads.refuse_on_error(_name_of(op)):
                self._observer.reads.add_device_kernels(op)

    def _on_traced_op(self, dispatch: Function, mode: object, op: object, *args: object, **kwargs: object) -> Any:
        is_torchs = isinstance(op, private.OpOverload) and not operators.is_custom(op)
        with self._switched(self._is_on and not (is_torchs and self._may_pause() and self._has_only_passes)):
            return dispatch(mode, op, *args, **kwargs)

    def _on_compiler(self, compile_graph: Function, *args: object, **kwargs: object) -> Any:
        """Pause the observer while a compiler runs only torch's code.

        A custom backend may have added hooks of its own by this point, so the settings are looked at again.
        """
        may_pause = False
        with self._switched(False), self._observer.reads.refuse_on_error("a pass that its backend adds"):
            _, configured = compiler_config.fingerprints(compiler_config.overrides({}))
            are_passes = all(map(settings.is_graph_pass, {*configured, *self.given} - {"backend"}))
            has_lowerings = has_programs_code([*map(operators.lowerings_of, self._observer.reads.operators)])
            may_pause = self._may_pause() and are_passes and not has_lowerings
        with self._switched(not may_pause):
            return compile_graph(*args, **kwargs)

    def _on_joint_passes(self, run: Function, *args: object, **kwargs: object) -> Any:
        """Pause for Inductor's passes on the joint graph, which trace hundreds of patterns when they first run."""
        return self._on_compiler(run, *args, **kwargs) if self._is_on else run(*args, **kwargs)

    def _on_pass(self, apply: Function, observer: Any, run_pass: Function) -> Any:
        with self._switched(self._is_on or "custom" in observer.passname):
            return apply(observer, run_pass)

    def _may_pause(self) -> bool:
        """Say whether the program's code is only in the graph, the backend and Inductor's settings."""
        return not (self._may_run_anywhere or self._observer.uses.has_patched)


def _methods_that_dynamo_may_run(cls: Any) -> list[FunctionType]:
    """Return the program's methods of a class that Dynamo may run for real.

    To Dynamo a class is a constant, and so is the member of an enum. It does not trace `Mode("fast")` or `C[0]`.
    """
    owners = (*type(cls).__mro__, *cls.__mro__) if issubclass(cls, enum.Enum) else type(cls).__mro__
    spaces = (vars(owner) for owner in owners if is_programs(owner))
    members = [member for space in spaces for name, member in space.items() if name not in _GIVE_NO_VALUE]
    members += [vars(base).get("__class_getitem__") for base in cls.__mro__]
    return [function for member in members for function in functions_in(member) if is_programs(function)]


def _subclasses_in(tensor: object) -> list[type]:
    """Return the program's classes among those of a tensor and of the tensors that it holds, without running them."""
    if type(tensor) in (torch.Tensor, torch.nn.Parameter, private.FakeTensor):
        return []
    inner = vars(tensor).values() if private.is_traceable_wrapper_subclass(tensor) else ()
    found = [cls for value in inner if isinstance(value, torch.Tensor) for cls in _subclasses_in(value)]
    return [type(tensor), *found] if is_programs(type(tensor)) else found


def _name_of(part: object) -> str:
    if isinstance(part, operators.OPERATORS):
        return operators.name_of(part)
    return getattr(part, "__qualname__", None) or fingerprint(part, Depth.OUTLINE)
