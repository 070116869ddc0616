"""Decide what the modes allow. All other code asks the policy, and tests no mode itself."""

from __future__ import annotations

from typing import Protocol

from magicache.record import Record


class Modes(Protocol):
    """The settings from which a policy follows."""

    @property
    def mode(self) -> str: ...
    @property
    def on_miss(self) -> str: ...
    @property
    def remote_mode(self) -> str: ...
    @property
    def aot(self) -> bool: ...


class Policy(Record):
    """Says what a process may do with the store, and what it does on a miss."""

    is_compiled: bool  # if false, a decorated target is left as it is
    is_cached: bool  # if false, the target is left to torch.compile
    is_aot: bool  # whole frames are stored, and not only their graphs
    may_reuse: bool  # anything that is stored may be used: a graph, or the sizes that it was called with
    may_load: bool  # a whole frame may be loaded
    audits: bool  # a frame that could be loaded is compiled, and the two are compared
    may_trace: bool
    may_compile: bool
    runs_uncompiled: bool  # a miss runs uncompiled. If false, a miss that may not trace or compile is an error
    compiles_elsewhere: bool  # a child process compiles what runs uncompiled
    may_write: bool
    may_upload: bool
    may_upload_calls: bool  # the signatures of calls, which hold no code
    on_miss: str  # the setting, for messages
    traced_because: str = ""  # why this frame is traced although AOT is on

    @classmethod
    def of(cls, settings: Modes, aot: bool | None = None) -> Policy:
        """Return the policy that follows from the settings. `aot`, if given, overrides the setting."""
        mode, on_miss = settings.mode, settings.on_miss
        is_aot = settings.aot if aot is None else aot
        may_upload = mode != "readonly" and settings.remote_mode != "readonly"
        return cls(
            is_compiled=mode != "eager",
            is_cached=mode not in ("off", "eager"),
            is_aot=is_aot,
            may_reuse=mode != "refresh",
            may_load=is_aot and mode != "refresh",
            audits=mode == "audit",
            may_trace=on_miss in ("compile", "error"),
            may_compile=on_miss == "compile",
            runs_uncompiled=on_miss in ("eager", "background"),
            compiles_elsewhere=on_miss == "background",
            may_write=mode != "readonly",
            may_upload=may_upload,
            may_upload_calls=may_upload or settings.remote_mode == "readwrite",
            on_miss=f"MAGICACHE_ON_MISS is {on_miss}",
        )

    def tracing(self, why: str) -> Policy:
        """Return the policy for a frame that has to be traced."""
        return self.replace(is_aot=False, may_load=False, traced_because=why) if self.is_aot else self
