"""Why a call was no hit. A reason is a code and its fields, and this is the one place that puts it into words."""

import enum
from typing import Any, NamedTuple, Self

from magicache.store.records import Event, EventKind


class Code(enum.Enum):
    """The kinds of reason, each with its message. `{change}` is made from the fields `before` and `now`."""

    NEW = "nothing is stored for it yet"
    OTHER_RANK = "what is stored is for other ranks; {name}: {change}"
    NEW_RANK = "nothing that fits is stored for rank {rank} yet"
    ONLY_GRAPH = "only its graph was stored, not the whole frame"
    GRAPH_GONE = "its premises hold, but its graph is not in the store"
    REFRESH = "MAGICACHE_MODE is refresh"
    TEXT = "{why}"  # what stood against storing it, or a reason that an earlier release recorded
    TRACED_EACH_START = "{frame} is traced at each start (JIT): {why}"
    COMPILED_EACH_START = "{frame} is compiled at each start: {why}"
    NEVER_HITS = "{frame} is stored, but is unlikely ever to hit: {why}"
    HITS_LATE = "{frame} hits only once Dynamo is imported, which takes seconds at each start: {why}"
    PAST_LIMIT = "{frame} has passed the recompile limit, so new cases run uncompiled: {why}"
    AOT_OFF = "MAGI_COMPILE_AOT is not set, so no frame is loaded whole"
    BACKGROUND_FAILED = "{frame} could not be compiled in the background, and runs uncompiled: {why}"
    DAMAGED = "stored variant {variant} is damaged ({error})"
    NOT_LOADED = "stored variant {variant} did not load ({error})"
    NOT_STORED = "the compiled code could not be stored ({error})"

    FACTOR = "{name} {change}"
    OTHER_RELEASE = "an older magicache stored it (or a newer one), and a release trusts only what it has checked"
    OTHER_COMMIT = "{name}: built from commit {change}"
    OTHER_CPU = "cpu: another model, with other instructions; MAGICACHE_CPU builds for all of a fleet"
    THREADS = (
        "num_threads {change}; set OMP_NUM_THREADS to the first, or TORCHINDUCTOR_CPP_DYNAMIC_THREADS=1 everywhere"
    )
    NO_DEVICE = "this machine has no device {name}"

    VALUE = "{name}: {change}"
    TRAIT = "{name}: {trait} {change}"
    HIDDEN = "{name}: {trait} changed"  # only a hash of it is stored
    CODE = "{name}{place}: code changed"
    KERNEL = "the kernel of {name} changed"
    ADDED = "{name} was added"
    REMOVED = "{name} was removed"
    IS_NOW = "{name} is now {trait}"
    IS_NO_LONGER = "{name} is no longer {trait}"
    GONE = "{name} no longer exists"
    UNREACHABLE = "{name} cannot be reached: {error}"

    ARGUMENT_SIZE = "{name}: size[{dim}] {change}; declare it in dynamic_arg_dims"
    VARYING_SIZE = "{name}: size[{dim}] {change}; with dynamic=True, one variant serves all sizes"
    SMALL_SIZE = "{name}: size[{dim}] {change}; torch compiles a size of 0 or 1 apart from all others"
    SPECIALIZED_SIZE = "{name}: size[{dim}] {change}; it was to be dynamic, but the traced code made it a constant"
    HELD_SIZE = "{name}: size[{dim}] {change}; torch never makes this size dynamic, so allocate it alike at each start"
    ARGUMENT_STRIDE = "{name}: stride[{dim}] {change}; pass it in one layout, as by .contiguous()"
    DISPATCH_KEYS = "{name}: dispatch keys changed, as when a tensor is made under inference_mode or is a lazy view"
    MARKS = "{name}: other dims are marked dynamic or static"
    CONDITION = "the condition {name} no longer holds"
    SHARED_MEMORY = "inputs that the graph writes to share memory in another way"
    PLACEMENTS = "{name}: placements {change}"
    MESH = "{name}: placements {placements} on {change}"
    PLACEMENTS_AND_MESH = "{name}: placements {change}, on {mesh_before} → {mesh_now}"

    def __call__(self, cause: str = "", **fields: object) -> "Reason":
        return Reason(self, fields, cause)


class Reason(NamedTuple):
    code: Code
    fields: dict[str, Any]  # JSON
    cause: str  # a class of reasons to count by, such as `code` or `shape`

    @property
    def text(self) -> str:
        before, now, place = self.fields.get("before"), self.fields.get("now"), self.fields.get("place")
        if before != now:
            change = f"{before} → {now}"
        elif before in ("set", None):
            change = "changed"
        else:
            change = f"{before} changed"
        text = self.code.value.format_map(self.fields | {"change": change, "place": f" ({place})" if place else ""})
        return f"{self.fields['libraries']}: {text}" if self.fields.get("libraries") else text

    def event(
        self, kind: EventKind, tag: str, key: str = "", variant: str = "", seconds: float = 0.0, outcome: str = ""
    ) -> Event:
        """Return the event that records this reason in the store."""
        event = Event(kind, tag, self.text, self.cause, key, variant, seconds=seconds, outcome=outcome)
        return event.replace(code=self.code.name.lower(), fields=self.fields)

    @classmethod
    def of(cls, event: Event) -> Self:
        """Return the reason that an event recorded. One with an unknown code keeps only its message."""
        if code := Code.__members__.get(event.code.upper()):
            return cls(code, event.fields, event.cause)
        return cls(Code.TEXT, {"why": event.message}, event.cause)
