"""What the first result costs after each kind of change, beside torch.compile with its own warm cache."""

import shutil

from benchmarks import harness
from benchmarks.harness import Bar, Result

SHALLOW, LAYERS, DEEP, DEEPEST = 4, 12, 32, 80
NET = """
import torch
import torch.nn.functional as F

from benchmarks.models import tensor_of

NOTE = {note!r}


class Net(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        logits = tensor_of(self.model(x))
        return {head}


def describe():
    return NOTE + {note!r}
"""


class Bench:
    """One model, with a store and a torch cache for each tool."""

    def __init__(self, folder, result, task, layers, ours="magicache", model="llama"):
        self.folder, self.result, self.ours = folder / f"{model}-{task}-{layers}", result, ours
        self.arguments, self.case = (model, layers, task), f"{model}, {layers} layers, {task}"
        self.source = {"head": "logits.relu()", "note": ""}
        self.folder.mkdir()

    def run(self, tool, *batches, machine="first"):
        (self.folder / "net.py").write_text(NET.format(**self.source))
        shutil.rmtree(self.folder / "__pycache__", ignore_errors=True)
        places = {
            "TORCHINDUCTOR_CACHE_DIR": self.folder / f"{machine}-{'ours' if tool == self.ours else 'torchs'}",
            "MAGICACHE_DIR": self.folder / f"{machine}-store",
            "MAGICACHE_REMOTE": self.folder / "remote",
            "MAGICACHE_TRUST": 1,
            "GLOO_SOCKET_IFNAME": "lo",
        }
        facts = harness.child("edited", tool, *self.arguments, *batches, folder=self.folder, **places)
        if facts["difference"] > harness.TOLERANCE and not harness.IS_DOUBLE:
            raise harness.Failed(f"{self.case}: {tool} differs from eager by {facts['difference']}")
        return facts

    def both(self, change, *batches, theirs="torch", machine="first", **edit):
        """Our facts, with our time over torch's."""
        self.source |= edit
        torchs, ours = (self.run(tool, *batches, machine=machine) for tool in (theirs, self.ours))
        for tool, facts in (("torch.compile", torchs), (self.ours, ours)):
            shown = {name: facts[name] for name in ("seconds", "traced", "generated", "difference")}
            self.result.rows.append({"case": self.case, "tool": tool, "run": change, **shown})
        return ours | {"ratio": ours["seconds"] / torchs["seconds"]}

    def cold(self, tool):
        """The seconds of one tool, from caches of its own that are empty."""
        facts = self.run(tool, machine=tool)
        shown = {name: facts[name] for name in ("seconds", "traced", "generated", "difference")}
        self.result.rows.append({"case": self.case, "tool": tool, "run": "cold", **shown})
        return facts["seconds"]

    def later(self, how):
        facts, place = self.run(how), " under FSDP2" if how == "sharded" else ""
        self.bar(f"later calls{place}, over torch's time", facts["time"], 1.03)
        self.bar(f"peak memory{place}, over torch's", facts["memory"], 1.05)
        if not harness.IS_DOUBLE:  # which computes no numbers
            self.bar(f"difference from torch{place}", facts["difference"], harness.TOLERANCE)

    def bar(self, name, value, limit, at_least=False):
        self.result.bars.append(Bar(f"{self.case}: {name}", value, limit, at_least))

    def built(self, machine):
        return len(list(self.folder.glob(f"{machine}-ours/*/*.main.so")))


def whole(folder, result, task):
    bench = Bench(folder, result, task, LAYERS)
    bench.bar("cold, over torch's time", bench.both("cold")["ratio"], 1.1)
    bench.bar("unrelated edit, traces", bench.both("unrelated", note="a")["traced"], 0)
    respelt = bench.both("respelt", head="F.relu(logits)")
    bench.bar("op respelt, runs of Inductor", respelt["generated"], 0)
    bench.bar("op respelt, over torch's time", respelt["ratio"], 1.0)
    bench.bar("op in the head, over torch's time", bench.both("head", head="logits.tanh()")["ratio"], 1.0)
    before = bench.built("first")
    moved = bench.both("new machine", theirs="torch with artifacts", machine="new", head="logits.sin()")
    bench.bar("new machine, times faster", 1 / moved["ratio"], 2, at_least=True)
    bench.bar(f"new machine, kernels built of {before}", bench.built("new"), 1 + (task == "training"))
    bench.source["head"] = "logits.relu()"
    bench.both("new batch size", 1, 2)
    bench.bar("two sizes and an unrelated edit, traces", bench.both("then an edit", 1, 2, note="b")["traced"], 0)


def in_pieces(folder, result, task):
    deep = Bench(folder, result, task, DEEP, "pieces")
    deep.both("cold")
    deep.bar("op in the head, times faster", 1 / deep.both("head", head="logits.tanh()")["ratio"], 6, at_least=True)


def deepest(folder, result, task):
    bench = Bench(folder, result, task, DEEPEST, "pieces")
    ours = bench.both("cold")
    bench.bar("cold, times faster", 1 / ours["ratio"], 8 if task == "training" else 4, at_least=True)
    regions, layers = (bench.cold(tool) for tool in ("torch with regions", "torch by layer"))
    bench.bar("cold, times faster than nested_compile_region", regions / ours["seconds"], 1.5, at_least=True)
    bench.bar("cold, over a compile of each layer", ours["seconds"] / layers, 1.5)
    bench.later("both")
    shallow = Bench(folder, result, task, SHALLOW, "pieces")
    shallow.bar(f"cold at {DEEPEST} layers, over this", ours["seconds"] / shallow.cold("pieces"), 1.25)


def without_dynamo(folder, result, task):
    bench = Bench(folder, result, task, 2, model="plain")  # transformers itself imports Dynamo
    bench.both("cold")
    bench.bar("unrelated edit, imports of Dynamo", bench.both("unrelated", note="a")["imported"], 0)


def main(folder, everything):
    result = Result()
    without_dynamo(folder, result, "inference")
    for task in ("inference", "training"):
        for rows in (whole, in_pieces, deepest):
            rows(folder, result, task)
    Bench(folder, result, "training", LAYERS, "pieces", "plain").later("sharded")
    return result
