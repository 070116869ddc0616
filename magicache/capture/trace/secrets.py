"""Tell which of the strings in what a trace made may be secrets. See Note [Hidden text]."""

import functools
import os
import re
import types
from collections.abc import Iterable

import torch

from magicache.capture.trace.reads import ENVIRONMENT, TraceReads, constants_in
from magicache.capture.trace.trace import Trace
from magicache.fingerprint.public import LONGEST_SHORT_TEXT, SHORTEST_TO_FIND, PublicText, is_made_from, strings_in
from magicache.keys import process_state
from magicache.premises import registries
from magicache.state import distributed, meshes, settings
from magicache.torch_compat.tensors import MEMBER_TABLES

_SHORTEST_IN_A_BLOB = 8  # shorter strings are found by chance in any blob


class Secrets:
    """Knows which strings of one trace may be secrets.

    A string may be one if the trace read it, or made it from one that it read, and it is not public.
    """

    def __init__(self, trace: Trace) -> None:
        reads = trace.reads
        self.public = PublicText()
        self._keys: set[str] = set()  # of the dicts that it looked into
        self._members: set[str] = set()  # the names of submodules, parameters and buffers
        self._private: dict[str, bool] = {}
        self._note_objects(reads)
        for code in trace.code:
            self.public.add_code(code)
        self.public.add_names(distributed.labels())

        results = (call.result for call in reads.calls if not call.is_traced)
        self._computed = reads.texts.union(strings_in(constants_in(results)))
        read = [value for value, _ in reads.values.values()]
        read += constants_in(attribute.result for attribute in reads.attributes)
        read += [call.result for call in trace.constant_calls]
        read += [*reads.variables.values(), *(process_state.annotation_labels() or {}).values()]
        self.values = {text for text in set(strings_in(read)) if self._is_private(text)}
        self.hidden_keys: set[str] = set()  # those that a source had to find by their hash

    def _note_objects(self, reads: TraceReads) -> None:
        for value, copy in reads.copies.values():
            if isinstance(value, type):
                self.public.add_class(value)
            if isinstance(value, torch.nn.Module):
                self._members.update(*(copy.get(table, ()) for table in MEMBER_TABLES))
            if not issubclass(type(value), dict):  # a proxy only says that it is one
                self.public.add_names(copy if isinstance(copy, dict) else ())  # the names of its attributes
            elif not registries.name_of(value) and value is not ENVIRONMENT:
                self._keys.update(strings_in((*copy, *dict.keys(value))))  # a subclass's copy has only its attributes
        for value, _ in reads.values.values():
            if issubclass(type(value), types.ModuleType):
                self.public.add_module(value)
            self.public.add_names(meshes.dim_names_of(value))

    @functools.cached_property
    def _settings(self) -> set[str]:
        return settings.names()

    def _is_private(self, text: str) -> bool:
        if text not in self._private:
            self._private[text] = not (self.public.has(text) or text in self._settings)
        return self._private[text]

    def is_read(self, text: str) -> bool:
        """Say whether this is a value or a key that the trace read, and that is not public."""
        if text in self.values:
            return True
        if text not in self._keys or not self._is_private(text):
            return False
        is_name_or_path = self._members.issuperset(text.split("."))  # as `layers.0.weight` is
        return not (is_name_or_path and self.public.has_each_word_of(text))

    def may_be_one(self, text: str) -> bool:
        """Say whether a string was read, or may have been made from one that was."""
        if self.is_read(text):
            return True
        if not (self.values or self.hidden_keys) or not self._is_private(text):
            return False
        is_strange = text in self._computed and not self.public.has_each_word_of(text)
        return is_strange or is_made_from(text, self.values | self.hidden_keys)

    def are_in(self, contents: Iterable[bytes], others: Iterable[str] = ()) -> bool:
        """Search blobs, as a last check, for each secret that is unlikely to be there by chance."""
        texts = filter(_is_distinctive, {*self.values, *self.hidden_keys, *others})
        wanted = set(map(os.fsencode, texts))
        wanted |= {re.sub(rb"[^a-z0-9]+", b"_", text.lower()) for text in wanted}  # as in the name of a variable
        return any(text in content for content in contents for text in wanted)

    def scrubbed(self, message: str) -> str:
        """Return a message with "..." in place of each secret."""
        for text in self.values | self.hidden_keys:
            message = message.replace(text if len(text) >= SHORTEST_TO_FIND else repr(text), "...")
        return message


def _is_distinctive(text: str) -> bool:
    is_word = text.isalpha() and text.islower() and len(text) <= LONGEST_SHORT_TEXT
    return len(text) >= _SHORTEST_IN_A_BLOB and not is_word
