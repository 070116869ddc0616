"""The compiler's tables to which a program can add its own code, read without importing the compiler.

A program that added to one has imported its module, so a module that is not there has nothing of the program's.
"""

from __future__ import annotations

import sys
from typing import Any

import torch

from magicache.torch_compat.private import if_imported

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
_SHARDING_TABLES = ("op_to_rules", "op_strategy_funcs", "op_single_dim_strategy_funcs")


def inductor_tables() -> dict[str, dict[Any, Any]]:
    """By name, those that are imported. Of an object that serves as a table, its attributes."""
    found = {name: if_imported(name) for name in map("torch._inductor.{}".format, OF_INDUCTOR)}
    tables = {name: table if isinstance(table, dict) else vars(table) for name, table in found.items() if table}
    if devices := tables.get(name := "torch._inductor.codegen.common.device_codegens"):
        tables[name] = {device: [*vars(classes).values()] for device, classes in devices.items()}
    handler = getattr(if_imported("torch._inductor.virtualized.threadlocal"), "__torchinductor_choices", None)
    # A compile itself makes one from the class that the config names.
    if handler and type(handler) is not sys.modules["torch._inductor.config"].inductor_choices_class:
        tables["torch._inductor.virtualized.V"] = {"choices": handler}
    return tables


def inductor_rules(ops: list[str] | None) -> dict[str, dict[str, str]]:
    """For each table that is imported, the names of its functions for these overloads of aten, or for all.

    A fallback is left out, as Inductor itself adds one for each op that it meets without a lowering.
    """
    found = {}
    for module in filter(sys.modules.__contains__, RULES_OF_INDUCTOR):
        rules = getattr(sys.modules[module], RULES_OF_INDUCTOR[module], {}).items()
        named = ((op._name.removeprefix("aten::"), rule) for op, rule in rules if type(op) is torch._ops.OpOverload)
        found[RULES_OF_INDUCTOR[module]] = {
            name: getattr(rule, "__name__", "a function")
            for name, rule in named
            if (ops is None or name in ops) and not hasattr(rule, "_is_fallback_handler")
        }
    return found


def substitutes() -> dict[Any, Any]:
    """What `substitute_in_graph` has registered, by the function that it stands in for."""
    variable = getattr(sys.modules.get("torch._dynamo.variables.functions"), "PolyfilledFunctionVariable", None)
    handlers = variable._get_polyfill_handlers() if variable else {}
    return {function: getattr(handler, "__torch_dynamo_polyfill__", handler) for function, handler in handlers.items()}


def pattern_passes() -> list[tuple[str, Any]]:
    """Inductor's own passes by name, to which `register_graph_pattern` and the like add."""
    passes: dict[int, tuple[str, Any]] = {}
    for module in _PASS_MODULES:
        scope = getattr(sys.modules.get(f"torch._inductor.fx_passes.{module}"), "__dict__", {})
        for name, value in list(scope.items()):
            members = dict(enumerate(value)) if type(value) is list else value if type(value) is dict else {"": value}
            for place, member in members.items():
                if type(member).__name__ == "PatternMatcherPass":
                    passes.setdefault(id(member), (f"{module}.{name}[{place}]".removesuffix("[]"), member))
    return list(passes.values())


def sharding_rules() -> list[tuple[Any, Any]]:
    """Each op that DTensor has a rule for, as from `register_sharding`, and that rule. It decides the collectives."""
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    propagator = vars(dtensor._op_dispatcher.sharding_propagator) if dtensor else {}
    return [item for table in _SHARDING_TABLES for item in propagator.get(table, {}).items()]
