"""Variants as capture writes them, made without torch."""

import json
import os
import time

from magicache.store import blob_id
from tests.store.samples import put, record_path

MESH = "cpu mesh [0, 1] ('data',) at [0], groups ['0']"
FACTORS = {"frame": "model.Net.forward", "code": f"#{'a' * 32}", "python": "cpython 3.11.7", "torch": "2.13.0+cpu abc"}
COLLECTIVE = {"op": "_c10d_functional.all_to_all_single.default", "group": "0", "ranks": [0, 1]}
SUMMARY = {
    direction: {
        "nodes": [{"code": "input x"}, {"code": f"{node} = exchange(x)", "annotations": {"EP": label}}],
        "collectives": [COLLECTIVE | {"node": node, "annotations": {"EP": label}}],
    }
    for direction, node, label in (("forward", "sent", "dispatch"), ("backward", "returned", "combine"))
}


def tensor(size=(2, 4), **traits):
    plain = {"type": "Tensor", "dtype": "torch.float32", "device": "cpu", "requires_grad": False, "placements": ""}
    return plain | {"size": list(size), "stride": [4, 1], "dispatch keys": 1} | traits


def frame(store, number=1, *, factors=None, values=None, x=None, graph=None, days_unused=0, **fields):
    """A frame that read the globals in `values` and the tensor `x`, and the record of its graph."""
    factors, values, x = FACTORS | (factors or {}), values or {"GAIN": "2"}, x or tensor()
    table = {
        "state": {"grad_mode": True, "autocast": []},
        "sources": [["L['x']", -1], *([f"G[{name!r}]", -1] for name in values)],
        "premises": [[0, "tensor", None, x], *([i, "equals", None, v] for i, v in enumerate(values.values(), 1))],
        "objects": [],
        "firsts": [],
    }
    of_graph = {"graph": graph or b"graph %d" % number, "kernel-0": b"kernel %d " % number * 1000}
    of_graph["summary"] = json.dumps(SUMMARY).encode()
    contents = of_graph | {"premises": json.dumps(table).encode(), "checks": b"not marshal", "frame": b"not code"}
    details = {"places": {"model.Net.forward": "model.py:12"}, "inputs": [{"name": "x", **x}], "paths": ["direct"]}
    fields = {"tag": "Net", "frame": factors["frame"], "details": details, "compile_seconds": 2.0} | fields
    key = blob_id(repr(factors).encode())[:32]
    stored = [
        put(store, 0, key=blob_id(of_graph["graph"])[:32], kind="graph", contents=of_graph, tag=fields["tag"]),
        put(store, number, key=key, factors=factors, contents=contents, **fields),
    ]
    for variant in stored:
        os.utime(record_path(store, variant), (time.time() - days_unused * 86400,) * 2)
    return stored[1]


def missed(store, number, reason, **fields):
    variant = frame(store, number, reason=reason.text, **fields)
    store.note(reason.event("miss", variant.tag, variant.key, variant.id, seconds=2.0))
    return variant


def data(result):
    return json.loads(result.stdout)


def ids(cli, **settings):
    return {row["id"] for row in data(cli("ls", "--variants", "--json", **settings))}


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
