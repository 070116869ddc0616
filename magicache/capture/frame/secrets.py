"""Tell which of the text that a trace read may be a secret. See Note [Hidden text] in keys/hidden.py."""

import linecache
import os
import re
import sys
import types
from collections.abc import Iterable

import torch

from magicache.keys.names import codes_in
from magicache.keys.owners import Owner, owner_of
from magicache.keys.values import LONGEST_TEXT
from magicache.premises import registries
from magicache.torch_compat import settings
from magicache.torch_compat.compiler.reads import ENVIRONMENT
from magicache.torch_compat.compiler.trace import Trace
from magicache.torch_compat.tensors import MEMBER_TABLES

_SHORTEST = 8  # of a value of the environment. Shorter ones, such as `1`, would be found in any blob


class Secrets:
    def __init__(self, trace: Trace) -> None:
        reads = trace.reads
        codes = [code for traced in trace.code for code in codes_in(traced)]
        self._public = {text for code in codes for text in _texts(code.co_consts)} | set(sys.modules)
        self._public |= settings.names()
        self._names = {name for code in codes for name in (*code.co_names, *code.co_varnames, *code.co_cellvars)}
        keys: set[str] = set()
        for value, copy in reads.copies.values():
            if isinstance(value, torch.nn.Module):
                self._names.update(*(copy.get(table, ()) for table in MEMBER_TABLES))
            is_dict = issubclass(type(value), dict)  # a proxy only says that it is one
            if not is_dict and isinstance(copy, dict):
                self._names.update(copy, [getattr(value, "__name__", "")] if isinstance(value, type) else [])
            elif is_dict and not registries.name_of(value) and value is not ENVIRONMENT:
                keys.update(_texts((*copy, *dict.keys(value))))  # the copy of a subclass has only its attributes
        texts = set(_texts(value for value, _ in reads.values.values()))
        from_environment = {os.fsdecode(value) for value in reads.variables.values() if value}
        from_environment |= texts.intersection(os.environ.values())
        self.variables = self._private(from_environment, _SHORTEST)
        self.keys = self._private(keys, LONGEST_TEXT + 1)
        if self.keys:  # a table in the source of an installed package, such as one of options, is no secret
            paths = {code.co_filename for code in codes if owner_of(code) is not Owner.USER}
            source = "".join(line for path in paths for line in linecache.getlines(path))
            self.keys = {key for key in self.keys if f'"{key}"' not in source and f"'{key}'" not in source}
        self.values = self.variables | self._private(texts, LONGEST_TEXT + 1)

    def _private(self, texts: set[str], shortest: int) -> set[str]:
        """Leaves out what the traced code spells, and paths of attributes such as `layers.0.mlp.weight`."""
        long = (text for text in texts - self._public if len(text) >= shortest)
        return {text for text in long if not all(part in self._names or part.isdigit() for part in text.split("."))}

    def are_in(self, contents: Iterable[bytes]) -> bool:
        """Also as part of a variable's name, which Dynamo makes from a key."""
        wanted = {os.fsencode(text) for text in self.variables | self.keys}
        wanted |= {re.sub(rb"[^a-z0-9]+", b"_", text.lower()) for text in wanted}
        return any(text in content for content in contents if wanted for text in wanted)

    def shaped(self, code: types.CodeType) -> bool:
        """Whether bytecode has a constant that was cut or built from a secret, and so cannot be recalled."""
        constants = self._private(set(_texts(code.co_consts)) - self.values - self.keys, _SHORTEST)
        pieces = {text[at : at + _SHORTEST].lower() for text in constants for at in range(len(text) - _SHORTEST + 1)}
        return any(piece in secret.lower() for secret in self.values for piece in pieces)

    def scrubbed(self, message: str) -> str:
        for text in self.values | self.keys:
            message = message.replace(text, "...")
        return message


def _texts(values: Iterable[object]) -> Iterable[str]:
    for value in values:
        if type(value) in (str, bytes):
            yield os.fsdecode(value)  # type: ignore[arg-type]
        elif type(value) in (tuple, frozenset):
            yield from _texts(value)  # type: ignore[arg-type]
