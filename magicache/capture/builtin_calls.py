"""Stand between Dynamo and its handling of a call to one of Python's builtins."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch._dynamo.variables import builtin

Call = Callable[[Any, Any, Any, Any], Any]  # given the builtin's variable, the translator, and the arguments


@contextlib.contextmanager
def wrapping(wrap: Callable[[Call], Call]) -> Iterator[None]:
    with contextlib.ExitStack() as patches:
        for name, cls in vars(builtin).items():  # later releases have a class for each of the common builtins
            if name.endswith("BuiltinVariable") and "call_function" in vars(cls):
                patches.enter_context(mock.patch.object(cls, "call_function", wrap(cls.call_function)))
        yield
