"""Write a readable record of a lowered graph, for people and for an audit. No hit loads it."""

import json
from typing import Any

import torch
from torch import fx

from magicache.artifacts.pickling import node_names
from magicache.fingerprint.depths import Depth, fingerprint
from magicache.fingerprint.values import tensor_digest
from magicache.state import distributed, operators
from magicache.torch_compat import private


def summarize(module: fx.GraphModule) -> list[dict[str, Any]]:
    """Return one row for each node, with its labels from torch.fx.traceback.annotate."""
    rows: list[dict[str, Any]] = []
    names = node_names(module.graph)
    for node in names:
        labels = {str(name): str(value) for name, value in (node.meta.get("custom") or {}).items()}
        row: dict[str, Any] = {"code": _line(node, names) + _contents(module, node)}
        if labels:
            row["annotations"] = labels
        rows.append(row)
        if operators.is_collective(node.target):
            collective = {"node": node.name, "op": str(node.target), **_group(module, node), "annotations": labels}
            rows[-1]["collective"] = collective
    return rows


def summary_blob(forward: list[dict[str, Any]], backward: list[dict[str, Any]], secrets: set[str]) -> bytes:
    """Return the blob `summary` for these rows, with a hash in place of each secret."""
    graphs = {}
    for name, rows in (("forward", forward), ("backward", backward)):
        nodes = [{field: value for field, value in row.items() if field != "collective"} for row in rows]
        if nodes:
            graphs[name] = {"nodes": nodes, "collectives": [row["collective"] for row in rows if "collective" in row]}
    return json.dumps(_without(secrets, graphs) if secrets else graphs).encode()


def _without(secrets: set[str], data: Any) -> Any:
    """Return JSON data with a hash in place of each secret that is a label or an argument."""
    if isinstance(data, dict):
        return {name: _without(secrets, item) for name, item in data.items()}
    if isinstance(data, list):
        return [_without(secrets, item) for item in data]
    if data in secrets:
        return fingerprint(data, Depth.STATELESS)
    for secret in secrets if isinstance(data, str) else ():
        data = data.replace(repr(secret), fingerprint(secret, Depth.STATELESS))
    return data


def joined_summary(pieces: list[bytes]) -> bytes:
    """Join the summaries of graphs that run one after the other."""
    parts, graphs = [json.loads(piece) for piece in pieces], {}
    for name, in_order in (("forward", parts), ("backward", parts[::-1])):
        if found := [part[name] for part in in_order if name in part]:
            graphs[name] = {field: [row for graph in found for row in graph[field]] for field in found[0]}
    return json.dumps(graphs).encode()


class _Name(str):
    __repr__ = str.__str__


def _line(node: fx.Node, names: dict[fx.Node, str]) -> str:
    value = node.meta.get("val", node.meta.get("example_value"))
    name = names[node]
    if isinstance(value, torch.Tensor):
        name += f": {str(value.dtype).removeprefix('torch.')}[{', '.join(map(str, value.shape))}]"
    if node.op == "placeholder":
        return f"input {name}"
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda used: _Name(names[used]))
    arguments = ", ".join([*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())])
    if node.op == "output":
        return f"return {arguments}"
    is_operator = isinstance(node.target, private.OpOverload)
    return f"{name} = {node.target if is_operator else getattr(node.target, '__name__', node.target)}({arguments})"


def _contents(module: fx.GraphModule, node: fx.Node) -> str:
    """Return a comment with the hash of a constant tensor, so that an audit sees when its values change."""
    constant: Any = getattr(module, node.target, None) if node.op == "get_attr" else None
    if type(constant) is not torch.Tensor or constant.layout != torch.strided:
        return ""
    return f"  # values {tensor_digest(constant)[:8]}"


def _group(module: fx.GraphModule, node: fx.Node) -> dict[str, Any]:
    names = operators.argument_names(node.target)
    group = (dict(zip(names, node.args, strict=False)) | node.kwargs).get("group_name")
    if isinstance(group, fx.Node):  # the group is an input or a constant of the graph
        value = getattr(module, group.target, None) if group.op == "get_attr" else group.meta.get("val")
        group = getattr(getattr(value, "real_obj", value), "group_name", None)
    return {"group": str(group), "ranks": distributed.ranks_of(group)}
