"""Give a block that was stamped out the guards of the recorded block.

Note [Guards of stamped blocks]
A frame that is stored whole is checked by its premises, and Dynamo's guards are dropped as soon as they are built.
Building them for 80 blocks takes seconds. So where the frame is expected to be stored whole, Dynamo does not get the
copies, and does not compile the guards that it checks in Python. If the frame is then not stored whole, Dynamo compiles
it once more, with all of them.
"""

from __future__ import annotations

import functools
from typing import Any

from torch._guards import Guard

from magicache.capture.trace.stamping.template import Template
from magicache.capture.trace.stamping.values import Move, moved
from magicache.torch_compat.compiler.dynamo import keywords_of
from magicache.torch_compat.compiler.protocols import OutputGraph

WITHOUT_PYTHON_GUARDS = {
    "torch._dynamo.guards:GuardBuilder.add_python_lambda_leaf_guard_to_root": lambda *args, **kwargs: None
}


def copy_guards(output: OutputGraph, template: Template, moves: list[Move]) -> None:
    """Add the guards that the recorded block has under each of its roots, moved to the roots of another block."""
    for move in moves:
        _, guards, ordered = template.under(move.first)
        for guard in guards:
            if test := _moved_test(guard, moves):
                copy = Guard(move(guard.originating_source), test)
                copy.stack, copy.user_stack = guard.stack, guard.user_stack
                output.guards.add(copy, collect_debug_stack=False)
        output.guard_on_key_order.update(map(move, ordered))


def _moved_test(guard: Any, moves: list[Move]) -> Any:
    """Return the function that makes the copy of a guard.

    Return None for one that ties an object of the recorded block to one outside, since that holds for no other block.
    """
    if (other := keywords_of(guard).get("source_b")) is None:
        return guard.create_fn
    source = moved(other, moves)
    return None if source is other else functools.partial(guard.create_fn, source_b=source)
