"""What Note [The state of DTensor] assumes of a release of torch."""

import ast

from tests.state.test_tables import TORCH, globals_written_by

SOURCES = [path for path in (TORCH / "distributed" / "tensor").rglob("*.py") if "examples" not in path.parts]
SOURCES += [TORCH / "distributed" / name for name in ("device_mesh.py", "_functional_collectives.py")]
# These remember what context parallelism has replaced, and the replacements are in the state or are guarded.
FOR_UNDOING = "_cp_strategy_contexts _original_strategies _replaced_functions"
# These are caches, or serve warnings and tools, or are filled while DTensor is imported.
HARMLESS = "_planner_cache _specially_registered_ops _warned_flatten_issues graphs"


def containers_written_in(path):
    """The module's lists, sets and dicts that one of its functions writes to."""
    body = ast.parse(path.read_text()).body
    assignments = (node for node in body if isinstance(node, ast.Assign | ast.AnnAssign) and node.value)
    containers = set()
    for node in assignments:
        is_call = ast.unparse(node.value).startswith(("set(", "dict(", "list(", "defaultdict(", "weakref."))
        if is_call or isinstance(node.value, ast.List | ast.Set | ast.Dict):
            containers |= {ast.unparse(target) for target in getattr(node, "targets", None) or [node.target]}
    functions = (node for top in body for node in ast.walk(top) if isinstance(node, ast.FunctionDef))
    return containers & {name for function in functions for name in globals_written_by(function)}


def test_dtensor_has_no_switch_in_a_container_of_a_module_which_its_state_leaves_out():
    found = {name for path in SOURCES for name in containers_written_in(path)}
    assert "_replaced_functions" in found
    assert sorted(found - {*f"{FOR_UNDOING} {HARMLESS}".split()}) == []


def test_importing_the_compiler_leaves_the_state_as_it_is(project):
    project.write(
        "state.py",
        """
        import torch.distributed.tensor
        from magicache.keys.dtensor import fingerprints
        from magicache.state.dtensor import modules_with_state

        before = fingerprints(modules_with_state())
        import torch._inductor.compile_fx, torch.distributed.fsdp
        assert fingerprints(modules_with_state()) == before
        print(before["DTensor._op_dispatcher._allow_implicit_replication"])
        """,
    )
    assert project.finish(project.start("state.py")).stdout == "False\n"
