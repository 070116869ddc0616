"""Tell what each instruction of untraced code reads. See Note [Untraced code]."""

import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any

from magicache.capture.untraced import calls, listing
from magicache.capture.untraced.chance import position_of_generators
from magicache.capture.untraced.reads import Reads
from magicache.capture.untraced.uses import Uses
from magicache.cpython import interpreter
from magicache.cpython.interpreter import NULL, Step
from magicache.cpython.names import codes_in, home, resolve
from magicache.cpython.wrappers import functions_in
from magicache.errors import Unportable
from magicache.premises import kinds
from magicache.state.owners import LIBRARIES, Owner, is_generated, is_library, is_programs, owner_of, owner_of_file
from magicache.torch_compat import private
from magicache.torch_compat.releases import if_imported

# What these modules call of the program's only shows or imports something.
_ASIDE = ("importlib", "logging", "warnings", "frozen_importlib", "py_warnings", "traceback")
# These instructions move values or jump, and look inside no value.
_READ_NOTHING = tuple(
    """LOAD_FAST LOAD_CONST LOAD_SMALL LOAD_CLOSURE LOAD_BUILD LOAD_ASSERTION LOAD_COMMON LOAD_LOCALS STORE_FAST
    STORE_NAME DELETE_FAST POP_TOP POP_ITER POP_EXCEPT PUSH_ COPY SWAP JUMP_FORWARD JUMP_BACKWARD NOP NOT_TAKEN RESUME
    PRECALL KW_NAMES MAKE_ SET_FUNCTION IS_OP END_ BUILD_TUPLE BUILD_LIST BUILD_MAP BUILD_CONST BUILD_SLICE LIST_APPEND
    MAP_ADD FOR_ITER RETURN_CONST RETURN_GENERATOR RERAISE RAISE_ CHECK_E BUILD_STRING WITH_EXCEPT
    SETUP_""".split()
)
# How many operands an instruction goes through. One that is not here or above is taken to look deep into three.
_SHALLOW = dict.fromkeys(("GET_ITER", "GET_YIELD_FROM_ITER", "UNPACK_SEQUENCE", "UNPACK_EX", "LIST_EXTEND"), 1)
_SHALLOW |= dict.fromkeys(("SET_UPDATE", "DICT_UPDATE", "DICT_MERGE", "TO_BOOL", "UNARY_NOT", "LIST_TO_TUPLE"), 1)
_SHALLOW |= dict.fromkeys(("BEFORE_WITH", "LOAD_SPECIAL", "CALL_INTRINSIC_1", "SET_ADD", "GET_LEN"), 1)
_SHALLOW |= {"BINARY_SLICE": 3, "SEND": 2}
_DEEP = {"BINARY_OP": 2, "COMPARE_OP": 2, "FORMAT_SIMPLE": 1, "CONVERT_VALUE": 1, "FORMAT_WITH_SPEC": 2}
_DEEP |= {"UNARY_NEGATIVE": 1, "UNARY_INVERT": 1, "UNARY_POSITIVE": 1, "YIELD_VALUE": 1}
_IN_ORDER = ("GET_ITER", "UNPACK_SEQUENCE", "UNPACK_EX", "LIST_EXTEND")

Rule = Callable[["Observer", types.FrameType, Step], None]


class Observer:
    """Listens to the frames and instructions of the program's code, and turns them into `reads`."""

    def __init__(self, reads: Reads) -> None:
        self.uses = Uses(reads)
        self.base: types.FrameType | None = None  # the frame that started the compile
        self.follows_only_roots = False  # for where Dynamo itself calls code, which its own premises cover
        self.roots_once_called: dict[int, object] = {}  # id of a method -> its class, which counts only if that runs
        self._plans: dict[int, tuple[types.CodeType, dict[int, tuple[Rule, Step]]]] = {}  # by id of the code
        self._inner: set[int] = set()  # ids of the code that is written inside code that ran
        self._observed: dict[int, bool] = {}  # by id of the frame
        self._muted: dict[int, int] = {}  # id of a frame -> the instruction under which nothing counts
        self._before_calls: dict[int, object] = {}  # id of a frame -> the generators before the call that it is in
        self._system_wrappers = listing.system_wrappers()

    @property
    def reads(self) -> Reads:
        return self.uses.reads

    def is_library(self, path: str) -> bool:
        return owner_of_file(path) in LIBRARIES

    def on_lost(self, why: str) -> None:
        self.reads.problems.append(f"the code that the compiler runs cannot be observed: {why}")

    def on_start(self, frame: types.FrameType) -> bool:
        self._observed[id(frame)] = False
        self._muted.pop(id(frame), None)
        self._before_calls.pop(id(frame), None)
        code = frame.f_code
        if owner_of(code) is Owner.MAGICACHE or code.co_name == "__del__" or self._is_aside(frame):
            return False
        if not interpreter.is_layout_known():
            self.on_lost("this build of Python is not known")
            return False
        with self.reads.refuse_on_error(code.co_qualname):
            self._observed[id(frame)] = self._enter(frame)
        return self._observed[id(frame)]

    def _is_aside(self, frame: types.FrameType) -> bool:
        """Say whether a frame does not count because of its caller: a muted instruction, an import, a logger."""
        caller, is_for_system = frame.f_back, self._wraps_system(frame)
        while caller is not None and caller is not self.base:
            code = caller.f_code
            if id(code) in self._plans and self._observed.get(id(caller)):
                return self._muted.get(id(caller)) == caller.f_lasti
            is_for_system = is_for_system or self._wraps_system(caller)
            module = str(caller.f_globals.get("__name__")).lstrip("_")
            is_aside = module.startswith(_ASIDE) and owner_of(code) is Owner.PYTHON
            if code.co_name == "__del__" or (is_aside and code.co_name != "wrapper"):  # as `warnings.deprecated` makes
                return True
            caller = caller.f_back
        return is_for_system

    def _wraps_system(self, frame: types.FrameType) -> bool:
        wrappers = self._system_wrappers.get(id(frame.f_code))
        return wrappers is not None and interpreter.is_layout_known() and interpreter.function_of(frame) in wrappers

    def _enter(self, frame: types.FrameType) -> bool:
        """Require what a starting function brings with it, such as its defaults. Say whether it is to be observed."""
        function, code, reads = interpreter.function_of(frame), frame.f_code, self.reads
        if id(function) in self.roots_once_called and not reads.has_path(function):
            reads.add_root(self.roots_once_called[id(function)])
        if not (reads.has_path(function) or id(code) in self._inner):
            if not is_programs(function) or not home(function) or is_generated(function) or self.follows_only_roots:
                return False
            self._find(function, frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None)
        reads.public.add_code(code)
        reads.require_here(kinds.PROCESS_STATE)
        if (source := reads.path_to(function)) is not None:
            for index, cell in enumerate(function.__closure__ or ()):
                reads.offer(cell, f"{{0}}.__closure__[{index}]", source)
            for index in range(len(function.__defaults__ or ())):
                reads.read(f"{{0}}.__defaults__[{index}]", source)
            for name in function.__kwdefaults__ or ():
                reads.read(f"{{0}}.__kwdefaults__[{name!r}]", source)
            reads.offer(function.__globals__, "{0}.__globals__", source)
        if id(code) not in self._plans:
            steps = interpreter.steps_of(code).items()
            self._plans[id(code)] = (code, {at: (rule, step) for at, step in steps if (rule := _rule_for(step.name))})
            self._inner.update(id(inner) for inner in codes_in(code) if inner is not code)
        return True

    def _find(self, function: types.FunctionType, first_argument: object) -> None:
        """Find a path to a function that torch calls though no root leads to it.

        It may be a method, a rule for pytrees, or a function with a name.
        """
        module, path = home(function), function.__code__.co_qualname
        self.reads.path_to(first_argument if isinstance(first_argument, type) else type(first_argument))
        for cls, entry in list(if_imported(private.PYTREE_NODES).items()):
            if not is_library(cls) and any(function in functions_in(part) for part in entry):
                self.reads.add_path(f"resolve(*{private.PYTREE_NODES.rpartition('.')[::2]})[{self.reads.spell(cls)}]")
        if "<" not in path and module in sys.modules:
            for name in (path.rpartition(".")[0], path):
                if name and not self.reads.has_path(function) and _resolves(module, name):
                    self.reads.add_path(f"resolve({module!r}, {name!r})")
        if not self.reads.has_path(function):
            raise Unportable("no name leads to it")

    def on_instruction(self, frame: types.FrameType) -> None:
        if (before := self._before_calls.pop(id(frame), None)) and before != position_of_generators():
            self.reads.refuse(frame.f_code.co_qualname, "it draws real random numbers")
        if self._observed.get(id(frame)) and (plan := self._plans[id(frame.f_code)][1].get(frame.f_lasti)):
            try:
                with private.DisableTorchFunction():
                    plan[0](self, frame, plan[1])
            except Exception as error:  # the instruction itself will raise it, if it is the program's
                self.reads.refuse_for(frame.f_code.co_qualname, error)

    def _mute_if(self, frame: types.FrameType, is_done: bool) -> None:
        """Ignore what the current instruction calls, if it has been repeated as a whole or only shows something."""
        self._muted[id(frame)] = frame.f_lasti if is_done else -1

    def load_global(self, frame: types.FrameType, step: Step) -> None:
        if step.name == "LOAD_NAME" and step.argument in frame.f_locals:
            return
        scope = self._scope(frame)
        self.uses.load(scope, step.argument, step.is_update)
        if step.argument not in frame.f_globals:
            self.uses.load(sys.modules["builtins"], step.argument, False)

    def store_global(self, frame: types.FrameType, step: Step) -> None:
        self.uses.store(self._scope(frame), step.argument, step.is_update)

    def _scope(self, frame: types.FrameType) -> Any:
        """Return the module, or else the dict, that holds the frame's globals."""
        module = sys.modules.get(frame.f_globals.get("__name__", ""))
        return module if getattr(module, "__dict__", None) is frame.f_globals else frame.f_globals

    def use_cell(self, frame: types.FrameType, step: Step) -> None:
        if step.argument in (names := frame.f_code.co_freevars):
            cell = (interpreter.function_of(frame).__closure__ or ())[names.index(step.argument)]
            note = self.uses.load if step.name.startswith("LOAD") else self.uses.store
            note(cell, "cell_contents", step.is_update)

    def load_attribute(self, frame: types.FrameType, step: Step) -> None:
        (owner,) = interpreter.operands(frame, step, 1)
        self._mute_if(frame, self.uses.attribute(owner, step.argument, step.is_update))

    def load_inherited(self, frame: types.FrameType, step: Step) -> None:
        self.uses.inherited(interpreter.operands(frame, step, 1)[0], step.argument)

    def store_attribute(self, frame: types.FrameType, step: Step) -> None:
        *value, owner = interpreter.operands(frame, step, 2 if step.name == "STORE_ATTR" else 1)
        self.uses.store(owner, step.argument, step.is_update)
        if not is_programs(owner):
            self.uses.note_escape_to_library(value, opens_instances=False)

    def load_item(self, frame: types.FrameType, step: Step) -> None:
        container, key = interpreter.operands(frame, step, 2)
        self.uses.item(container, key, step.is_update)

    def store_item(self, frame: types.FrameType, step: Step) -> None:
        container, key = interpreter.operands(frame, step, 2)
        self.uses.store_item(container, key, step.is_update)

    def test_membership(self, frame: types.FrameType, step: Step) -> None:
        key, container = interpreter.operands(frame, step, 2)
        self.uses.membership(container, key)

    def import_module(self, frame: types.FrameType, step: Step) -> None:
        level, members = interpreter.operands(frame, step, 2)
        name = importlib.util.resolve_name("." * level + step.argument, frame.f_globals.get("__package__"))
        self.uses.imported(name, members or ())
        self._mute_if(frame, True)

    def call(self, frame: types.FrameType, step: Step) -> None:
        if step.name == "CALL_FUNCTION_EX":
            has_keywords = sys.version_info >= (3, 14) or step.argument & 1
            values = interpreter.operands(frame, step, 4 if has_keywords else 3)
            *callee, args, kwargs = values if has_keywords else [*values, {}]
            self.uses.note_iteration([args])
            function = callee[0] if callee[0] is not NULL else callee[1]
            args = [*args] if type(args) in (tuple, list) else [args]
            kwargs = kwargs if type(kwargs) is dict else {}
        else:
            values = interpreter.operands(frame, step, step.argument + 2 + (step.name == "CALL_KW"))
            names = values.pop() if step.name == "CALL_KW" else step.keywords
            function, *args = (value for value in values if value is not NULL)
            first = len(args) - len(names)
            args, kwargs = args[:first], dict(zip(names, args[first:], strict=True))
        made = calls.Call(function, args, kwargs, step.is_result_unused, frame.f_code.co_name)
        if not self.uses.may_draw and calls.may_draw_unobserved(made):
            self._before_calls[id(frame)] = position_of_generators()
        self._mute_if(frame, calls.call(self.uses, made))

    def give_back(self, frame: types.FrameType, step: Step) -> None:
        """Handle a `yield`, or a `return` whose value goes to code that is not observed."""
        if step.name == "YIELD_VALUE":  # perhaps to `sum` or the like
            self.look_into(frame, step)
        elif not (frame.f_back and id(frame.f_back.f_code) in self._plans):
            returned = interpreter.operands(frame, step, 1)
            self.uses.note_escape_to_library(returned, opens_instances=False, takes_examples=True)

    def note_iteration(self, frame: types.FrameType, step: Step) -> None:
        values = interpreter.operands(frame, step, _SHALLOW.get(step.name, 1))
        self.uses.note_iteration(values, in_order=step.name in _IN_ORDER)

    def look_into(self, frame: types.FrameType, step: Step) -> None:
        """Handle an instruction that may look at all that is in its operands."""
        count = 1 + step.argument[1] if step.name == "FORMAT_VALUE" else _DEEP.get(step.name, 3)
        values = interpreter.operands(frame, step, count)
        self.uses.note_escape_to_library(values, opens_instances=step.name == "MATCH_CLASS")


_RULES: dict[str, Rule] = {
    **dict.fromkeys(("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"), Observer.load_global),
    **dict.fromkeys(("STORE_GLOBAL", "DELETE_GLOBAL"), Observer.store_global),
    **dict.fromkeys(
        ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF", "STORE_DEREF", "DELETE_DEREF"), Observer.use_cell
    ),
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"), Observer.load_attribute),
    **dict.fromkeys(("STORE_ATTR", "DELETE_ATTR"), Observer.store_attribute),
    **dict.fromkeys(("STORE_SUBSCR", "DELETE_SUBSCR"), Observer.store_item),
    **dict.fromkeys(("CALL", "CALL_KW", "CALL_FUNCTION_EX"), Observer.call),
    **dict.fromkeys(("RETURN_VALUE", "YIELD_VALUE"), Observer.give_back),
    **dict.fromkeys(_SHALLOW, Observer.note_iteration),
    "LOAD_SUPER_ATTR": Observer.load_inherited,
    "BINARY_SUBSCR": Observer.load_item,
    "CONTAINS_OP": Observer.test_membership,
    "IMPORT_NAME": Observer.import_module,
}


def _rule_for(name: str) -> Rule | None:
    if name in _RULES:
        return _RULES[name]
    if name.startswith(("POP_JUMP", "JUMP_IF")):
        return None if name.endswith("NONE") else Observer.note_iteration
    return None if name.startswith(_READ_NOTHING) else Observer.look_into


def _resolves(module: str, path: str) -> bool:
    try:
        resolve(module, path)
    except AttributeError:
        return False
    return True
