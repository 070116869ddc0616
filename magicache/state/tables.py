"""The compiler's tables to which a program can add its own code, read without importing the compiler.

A program that added to one has imported its module, so a module that is not there has nothing of the program's.
"""

from __future__ import annotations

import importlib
import sys
from typing import Any

import torch

from magicache.torch_compat.releases import if_imported

RULES_OF_INDUCTOR = {"torch._inductor.decomposition": "decompositions", "torch._inductor.lowering": "lowerings"}
# Under `torch._inductor`. Each release has only some of them.
OF_INDUCTOR = """choices._registered_inductor_choices codegen.common.custom_backend_passes
    codegen.common.device_codegens codegen.common.device_op_overrides_dict codegen.cpp_micro_gemm.micro_gemm_configs
    decomposition.decompositions decomposition.extra_random_decomps fx_passes.group_batch_fusion.POST_GRAD_FUSIONS
    fx_passes.group_batch_fusion.PRE_GRAD_FUSIONS fx_passes.post_grad.noop_registry
    heuristics.registry._HEURISTIC_REGISTRY lowering._maybe_layout_constraints lowering.lowerings
    select_algorithm.extern_kernels template_heuristics.registry._TEMPLATE_HEURISTIC_REGISTRY
    utils._unstable_customized_partition_wrapper""".split()
_PASS_MODULES = ("split_cat", "pre_grad", "joint_graph", "post_grad", "freezing_patterns")  # each before its importers


def inductor_tables() -> dict[str, dict[Any, Any]]:
    """Return Inductor's imported tables by name. For an object that serves as a table, return its attributes."""
    found = {name: if_imported(name) for name in map("torch._inductor.{}".format, OF_INDUCTOR)}
    tables = {name: table if isinstance(table, dict) else vars(table) for name, table in found.items() if table}
    codegens = "torch._inductor.codegen.common.device_codegens"
    if devices := tables.get(codegens):
        tables[codegens] = {device: [*vars(classes).values()] for device, classes in devices.items()}
    handler = getattr(if_imported("torch._inductor.virtualized.threadlocal"), "__torchinductor_choices", None)
    # A compile itself makes one from the class that the config names.
    if handler and type(handler) is not sys.modules["torch._inductor.config"].inductor_choices_class:
        tables["torch._inductor.virtualized.V"] = {"choices": handler}
    return tables


def inductor_rules(ops: list[str] | None) -> dict[str, dict[str, str]]:
    """Return, for each imported table, the names of its functions for these overloads of aten, or for all.

    A fallback is left out, as Inductor itself adds one for each op that it meets without a lowering.
    """
    found, wanted = {}, set(ops or ())
    for module in filter(sys.modules.__contains__, RULES_OF_INDUCTOR):
        rules = (if_imported(f"{module}.{RULES_OF_INDUCTOR[module]}") or {}).items()
        named = ((op._name.removeprefix("aten::"), rule) for op, rule in rules if type(op) is torch._ops.OpOverload)
        found[RULES_OF_INDUCTOR[module]] = {
            name: getattr(rule, "__name__", "a function")
            for name, rule in named
            if (ops is None or name in wanted) and not hasattr(rule, "_is_fallback_handler")
        }
    return found


def substitutes() -> dict[Any, Any]:
    """Return what `substitute_in_graph` has registered, by the function that it stands in for."""
    variable = if_imported("torch._dynamo.variables.functions.PolyfilledFunctionVariable")
    handlers = variable._get_polyfill_handlers() if variable else {}
    return {function: getattr(handler, "__torch_dynamo_polyfill__", handler) for function, handler in handlers.items()}


def add_substitute(function: Any, substitute: Any) -> None:
    """Register one of the `substitutes` of another process."""
    torch.compiler.substitute_in_graph(function, skip_signature_check=True)(substitute)


def add_pattern(name: str, target: object, entry: object) -> None:
    """Add the entry of another process to one of the `pattern_passes`."""
    importlib.import_module(f"torch._inductor.fx_passes.{name.partition('.')[0]}")
    dict(pattern_passes())[name].patterns[target].append(entry)


def pattern_passes() -> list[tuple[str, Any]]:
    """Return Inductor's own passes by name, to which `register_graph_pattern` and the like add."""
    passes: dict[int, tuple[str, Any]] = {}
    for module in _PASS_MODULES:
        scope = if_imported(f"torch._inductor.fx_passes.{module}.__dict__") or {}
        for name, value in list(scope.items()):
            if type(value) is list:
                members: dict[Any, Any] = dict(enumerate(value))
            else:
                members = value if type(value) is dict else {"": value}
            for place, member in members.items():
                if type(member).__name__ == "PatternMatcherPass":
                    passes.setdefault(id(member), (f"{module}.{name}[{place}]".removesuffix("[]"), member))
    return list(passes.values())
