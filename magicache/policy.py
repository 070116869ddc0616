"""What the modes allow. All other code asks this, and tests no mode itself."""

from __future__ import annotations

from typing import TYPE_CHECKING

from magicache.record import Record

if TYPE_CHECKING:
    from magicache.config import Settings


class Policy(Record):
    is_compiled: bool  # else a decorated target is left as it is
    is_cached: bool  # else it is left to torch.compile
    is_aot: bool  # whole frames are stored, and not only their graphs
    may_reuse: bool  # anything that is stored: a graph, or the sizes that it was called with
    may_load: bool  # a whole frame
    audits: bool  # a frame that could be loaded is compiled, and the two are compared
    may_trace: bool
    may_compile: bool
    runs_uncompiled: bool  # on a miss. Else a miss that may not trace or compile is an error
    compiles_elsewhere: bool  # what runs uncompiled
    may_write: bool
    may_upload: bool
    on_miss: str  # the setting, for messages
    traced_because: str = ""  # AOT is on, but not for this frame

    @classmethod
    def of(cls, settings: Settings, aot: bool | None = None) -> Policy:
        """`aot` overrides the setting."""
        mode, on_miss, is_aot = settings.mode, settings.on_miss, settings.aot if aot is None else aot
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
            may_upload=mode != "readonly" and settings.remote_mode != "readonly",
            on_miss=f"MAGICACHE_ON_MISS is {on_miss}",
        )

    def tracing(self, why: str) -> Policy:
        """The policy for a frame that has to be traced."""
        return self.replace(is_aot=False, may_load=False, traced_because=why) if self.is_aot else self
