"""What the frame callback knows of the entry point and of the call that a frame belongs to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from magicache.record import Record
from magicache.runtime.calls.recorder import Recorder, replay

Dims = list[tuple[torch.Tensor, int]]


class EntryPoint(Record):
    """A function that the user has asked to compile."""

    tag: str
    recorder: Recorder
    declared_dims: Callable[[tuple[Any, ...], dict[str, Any]], Dims]  # those that `dynamic_arg_dims` names in a call


class EntryCall:
    """One call of an entry point, of which a frame has found no variant in this process."""

    def __init__(self, entry: EntryPoint, args: tuple[Any, ...], kwargs: dict[str, Any], signature: str) -> None:
        self.tag = entry.tag
        self._entry, self._args, self._kwargs, self._signature = entry, args, kwargs, signature
        self._is_recorded = False

    def note_search(self) -> None:
        """Note that one of its frames is about to be searched for in the store."""
        if replayed := replay.get():
            replayed.on_search()
        elif not self._is_recorded:
            self._is_recorded = True
            self._entry.recorder.note_search(self._signature, self._args, self._kwargs)

    def dynamic_dims(self) -> Dims:
        """Return the dims that are dynamic from the first compile: as declared, or as recorded calls have varied."""
        replayed = replay.get()
        return self._entry.declared_dims(self._args, self._kwargs) + (replayed.dynamic_dims if replayed else [])
