"""Find the process groups that a frame knows by their names, which must then be the same in another process.

Names are small numbers, and so are many other strings. A string counts only if it has met a group:

    all_reduce(x, "sum", self.group)    # the name comes from an object, whose premise has its label: it may differ
    all_reduce(x, "sum", "3")           # the name is the program's, so it must stand for the same group
    self.layers["3"]                    # this has nothing to do with the group "3"
"""

import dis
import itertools
import re
from collections.abc import Iterator
from types import CodeType

from magicache.capture.trace.reads import constants_in, real_object
from magicache.capture.trace.trace import Trace
from magicache.cpython.names import codes_in, home
from magicache.state import distributed, meshes
from magicache.state.owners import is_library

_ATTRIBUTES = ("group_name", meshes.GROUP_NAMES, meshes.GROUPS_BY_NAME)
_READS_A_NAME = re.compile(rf"\.(group_name|{meshes.GROUP_NAMES}(\[-?\d+\])?)$")


def fixed_names(trace: Trace, bytecode: CodeType, used: set[str]) -> set[str]:
    """Return the names that must not change. `used` has the labels of the groups that the frame's graph runs on."""
    labels = distributed.labels()
    in_graph = {name for name, label in labels.items() if label in used}
    values = [value for value, _ in trace.reads.values.values()]
    of_objects = {*list(labels)[:1], *(name for value in values for name in meshes.group_names_of(value))}
    handled = labels.keys() & set(_handled(trace))
    fixed = (in_graph | handled) - of_objects
    fixed |= (in_graph | handled) & set(_programs_texts(trace))
    fixed |= handled & set(_constants_of(bytecode))
    if any(name in code.co_names for code in trace.code if not is_library(code) for name in _ATTRIBUTES):
        fixed |= of_objects
    return fixed


def _handled(trace: Trace) -> Iterator[str]:
    """Yield the strings that the trace took from a group or a mesh, or that torch.distributed got or gave."""
    reads = trace.reads
    found: list[object] = []
    for source, (value, _) in reads.values.items():
        if _READS_A_NAME.search(source.name):
            found += value if isinstance(value, list) else [value]
    found += constants_in(attribute.result for attribute in reads.attributes if attribute.name in _ATTRIBUTES)
    for call in reads.calls:
        if distributed.knows_ranks(call.caller) or distributed.knows_ranks(home(real_object(call.callee))):
            found += constants_in([*call.args, *call.kwargs.values(), call.result])
    return (value for value in found if type(value) is str)


def _programs_texts(trace: Trace) -> Iterator[str]:
    """Yield the strings that the trace has read from the program's objects, and those in the program's code."""
    for source, (value, _) in trace.reads.values.items():
        if type(value) is str and not (_READS_A_NAME.search(source.name) or source.is_dict_key()):
            yield value
    codes = (code for traced in trace.code if not is_library(traced) for code in codes_in(traced))
    for constant in (constant for code in codes for constant in code.co_consts):
        yield from _texts_in(constant)


def _constants_of(bytecode: CodeType) -> Iterator[str]:
    """Yield the strings in Dynamo's bytecode, but for the keys by which it fetches inputs from the program's dicts."""
    steps = [step for step in dis.get_instructions(bytecode) if step.opname != "EXTENDED_ARG"]
    fetches_groups = meshes.GROUPS_BY_NAME in bytecode.co_names
    for step, following in itertools.pairwise([*steps, steps[-1]]):
        if step.opcode in dis.hasconst and (fetches_groups or following.opname != "BINARY_SUBSCR"):
            yield from _texts_in(step.argval)


def _texts_in(constant: object) -> Iterator[str]:
    return (text for text in (constant if type(constant) is tuple else [constant]) if type(text) is str)
