"""Compile a program with its like blocks stamped out and with all of them traced, and compare the two compiles.

python -m tests.capture.stamps stamps,blocks [CASE ...]
"""

import contextlib
import importlib
import itertools
import logging
import re
import sys
import traceback
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch import fx

import magicache
from magicache.capture.trace.builder import TableBuilder
from magicache.capture.trace.stamping.stamp import Stamp
from magicache.runtime import attempts, backend, miss
from tests.support import inside


@dataclass
class Compile:
    graphs: list = field(default_factory=list)
    guards: set = field(default_factory=set)
    premises: set = field(default_factory=set)
    pairs: set = field(default_factory=set)  # of sources that must stay one object
    stamped: int = 0  # how many blocks
    traced_again: set = field(default_factory=set)  # the functions in which stamped blocks had a call traced
    fallbacks: list = field(default_factory=list)


def without_address(text):
    return re.sub(r"0x\w+|\d{9,}", "", text)


def spelt(module, is_inner=False):
    """One line for each node. Inputs go by their sources, since their order does not matter."""
    names, lines = {}, []
    for node in module.graph.nodes:
        if node.op == "placeholder" and not is_inner:
            names[node] = node._dynamo_source.name
            continue
        names[node] = f"%{len(lines)}"
        target = getattr(module, node.target, None) if node.op == "get_attr" else node.target
        target = (
            spelt(target, True) if isinstance(target, fx.GraphModule) else "" if node.op == "placeholder" else target
        )
        value = node.meta.get("example_value")
        traits = (value.shape, value.stride(), value.dtype, value.requires_grad) if torch.is_tensor(value) else ""
        paths = [] if is_inner else [path for path, _ in node.meta.get("nn_module_stack", {}).values()][:1]
        lines.append(f"{target} {fx.map_arg((node.args, node.kwargs), names.get)} {traits} {paths}")
    return [*map(without_address, lines)]


def compile_of(program, keywords, stamps):
    found, call_backend, finish = Compile(), backend.CachingBackend.__call__, TableBuilder.finish
    record, trace_again = miss.frame_record, Stamp._trace

    def on_graph(self, module, inputs):
        if not self.job.search.policy.traced_because:  # or it is the same graph again, with all guards
            found.graphs.append(spelt(module))
        return call_backend(self, module, inputs)

    def on_table(self, state):
        checks = finish(self, state)
        for premise, recheck in self.requirements():
            if premise.kind in ("patches", "overrides"):  # they list what has run in torch in this process
                continue
            where = re.sub(r"(_hooks\w*), \d+", r"\1, a handle's id", self.expression(premise.source))
            found.premises.add((without_address(where), premise.kind, without_address(repr(premise[2:])), recheck.name))
        found.pairs |= {tuple(sorted(map(self.expression, pair))) for pair in self.pairs()}
        return checks

    def on_record(frame, trace, *rest):
        found.guards |= {
            (without_address(each.name), each.create_fn_name()) for each in trace.guards if "L[" in each.name
        }
        found.stamped += len(trace.reads.stamped)
        made = record(frame, trace, *rest)
        found.fallbacks += [made.fallback] * bool(made.fallback)
        return made

    def on_traced_call(self, call):
        found.traced_again.add(call.site[0].co_qualname)
        trace_again(self, call)

    def compile_(target, **more):
        return magicache.compile(target, **keywords | more | {"split_blocks": True})

    torch.compiler.reset()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(backend.CachingBackend, "__call__", on_graph))
        stack.enter_context(mock.patch.object(TableBuilder, "finish", on_table))
        stack.enter_context(mock.patch.object(miss, "frame_record", on_record))
        stack.enter_context(mock.patch.object(Stamp, "_trace", on_traced_call))
        if not stamps:
            stack.enter_context(mock.patch.object(attempts, "stamping", lambda *_: contextlib.nullcontext()))
        inside._observe(program, compile_)
    return found


def missing_premises(traced, stamped):
    """A premise that later calls check again stands for the same one that only a load checks."""
    known = {premise[:3] for premise in stamped.premises}
    missing = {each for each in traced.premises - stamped.premises if each[3] != "once" or each[:3] not in known}
    tied = [source for pair in stamped.pairs for source in pair]  # what holds of one of a pair holds of the other
    missing = {each for each in missing if not any(source in each[0] for source in tied)}
    return missing | {(one, "is", other) for one, other in traced.pairs - stamped.pairs}


def compare(name, program, but=None):
    """Only a frame that is not stored whole gets the guards of its stamped blocks."""
    ways = ((True, False), (True, True), (False, True))
    keywords = ({"backend": "eager", "aot": aot, "extra_key": f"{name} {aot} {stamps}"} for aot, stamps in ways)
    traced, stamped, guarded = map(compile_of, [program] * 3, keywords, [stamps for _, stamps in ways])
    lines = ([line for graph in each.graphs for line in graph] for each in (traced, stamped))
    faults = {
        "other nodes": [pair for pair in itertools.zip_longest(*lines) if pair[0] != pair[1]][:3],
        "missing guards": sorted(traced.guards - guarded.guards)[:10],
        "missing premises": [each for each in missing_premises(traced, stamped) if not but or but not in each[0]][:10],
        "new fallbacks": [why for why in stamped.fallbacks if why not in traced.fallbacks],
    }
    faults = {name: found for name, found in faults.items() if found}
    return {"faults": faults, "stamped": stamped.stamped, "traced_again": sorted(stamped.traced_again)}


def main(modules, *names):
    log = []
    handler = logging.Handler()
    handler.emit = lambda record: log.append(logging.Formatter().format(record))
    logging.getLogger("magicache").addHandler(handler)
    for module in modules.split(","):
        importlib.import_module(f"tests.cases.{module}")
    for name in names or inside.CASES:
        program, facts = inside.CASES[name]
        log.clear()
        try:
            inside.report(case=name, error=None, facts=facts, **compare(name, program, facts.get("but")), log=log)
        except Exception:
            inside.report(case=name, error=traceback.format_exc(), facts=facts, log=log)


if __name__ == "__main__":
    main(*sys.argv[1:])
