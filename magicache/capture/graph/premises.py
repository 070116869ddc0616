"""Require what a compiled graph relies on besides its key. A frame that holds the graph takes these premises over."""

from collections.abc import Iterable

from magicache.capture.graph.artifact import Artifact
from magicache.capture.graph.lowering import Lowered
from magicache.capture.untraced import baseline
from magicache.capture.untraced.reads import Reads
from magicache.capture.writer import TableWriter
from magicache.cpython.events import have_run
from magicache.errors import Unportable
from magicache.premises import kinds
from magicache.state import dispatcher, dtensor, operators
from magicache.state.distributed import Question
from magicache.store.records import Table

# These nodes hold the place of a view in its storage, which for a view of an input has the input's own offset in it.
_WITH_OFFSETS = ("as_strided", "auto_functionalized", "storage_offset", "set_.")


def require_graph(reads: Reads, lowered: Lowered, artifact: Artifact, devices: list[str]) -> None:
    """Require the host, the GPU, the groups and the layout of inputs that a compiled graph relies on.

    `reads` has the premises of the untraced code that ran while it was compiled, and `inputs` among its roots.
    """
    if artifact.host:
        reads.require_here(kinds.HOST, sorted(artifact.host))
    if "cuda" in devices and not (artifact.is_movable and devices == ["cuda"]):
        reads.require_here(kinds.GPU_INDEX)
    if artifact.groups or artifact.fixed_names:
        reads.require_here(kinds.GROUPS, {"groups": artifact.groups, "names": artifact.fixed_names})
    if ran_dtensors_untraced(reads.table()):
        reads.require_here(kinds.DTENSOR_STATE, dtensor.modules_with_state())
    if artifact.mutated:
        reads.require(reads.source("L['inputs']"), kinds.STORAGE, artifact.mutated)
    if any(word in row["code"] for row in lowered.forward + lowered.backward for word in _WITH_OFFSETS):
        reads.require(reads.source("L['inputs']"), kinds.OFFSETS)


def require_answers(table: TableWriter, asked: Iterable[Question]) -> None:
    """Require that a rank answers these questions as this one does. See Note [What tells ranks apart]."""
    for question in sorted(asked, key=repr):
        table.require_here(kinds.RANK, list(question))


def ran_dtensors_untraced(untraced: Table) -> bool:
    """Say whether code that Dynamo does not trace may have used DTensors, which the graph then does not show."""
    calls_distributed = any(kind == kinds.ALL_GROUPS for _, kind, _, _ in untraced.premises)
    return calls_distributed and any(have_run(dtensor.code_that_makes_a_spec())())


def require_torch(reads: Reads, with_inductor: bool) -> None:
    """Require that the program changes torch in the same ways. See Note [Patches to torch]."""
    ops = operators.dispatched_operators()
    for name, found in reads.require_here(kinds.OVERRIDES, ops).items():
        if found == dispatcher.NATIVE:
            raise Unportable(f"{name} is overridden by a C++ kernel, and what that does cannot be seen")
    if with_inductor:
        of_aten = [name for name in ops if "::" not in name]  # Inductor adds its rules for other ops as it goes
        reads.require_here(kinds.INDUCTOR_RULES, [of_aten, baseline.shipped_rules(of_aten)])
    reads.require_libraries("torch")
