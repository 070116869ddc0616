"""What the first result costs after each kind of change, beside torch.compile with its own warm cache."""

import shutil

from benchmarks import harness
from benchmarks.harness import Bar, Result

LAYERS = 12
NET = """
import torch
import torch.nn.functional as F

from benchmarks.models import keywords_for, tensor_of

NOTE = {note!r}


class Net(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.keywords = model, keywords_for(model)

    def forward(self, x):
        logits = tensor_of(self.model(x, **self.keywords))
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

    def run(self, tool, *batches, machine="first", shares=True):
        """The facts of one process. Machines that share have one remote.

        A wrong result ends the suite. torch's regions can give wrong gradients, so their row only shows the difference.
        """
        (self.folder / "net.py").write_text(NET.format(**self.source))
        shutil.rmtree(self.folder / "__pycache__", ignore_errors=True)
        places = {
            "TORCHINDUCTOR_CACHE_DIR": self.folder / f"{machine}-{self._cache_of(tool)}".replace(" ", "-"),
            "MAGICACHE_DIR": self.folder / f"{machine}-store",
            "MAGICACHE_REMOTE": self.folder / ("remote" if shares else f"{machine}-remote"),
            "MAGICACHE_TRUST": 1,
            "GLOO_SOCKET_IFNAME": "lo",
        }
        facts = harness.child("edited", tool, *self.arguments, *batches, folder=self.folder, **places)
        if facts["difference"] > harness.TOLERANCE and not harness.IS_DOUBLE and tool != "torch with regions":
            raise harness.Failed(f"{self.case}: {tool} differs from eager by {facts['difference']}")
        return facts

    def _cache_of(self, tool):
        """torch's ways to compile a block once get a cache each, as they would find each other's kernels."""
        return "ours" if tool == self.ours else tool if tool in ("torch with regions", "torch by layer") else "torchs"

    def both(self, change, *batches, theirs="torch", machine="first", **edit):
        """Our facts, with our time over torch's."""
        self.source |= edit
        torchs, ours = (self.run(tool, *batches, machine=machine) for tool in (theirs, self.ours))
        for tool, facts in (("torch.compile", torchs), (self.ours, ours)):
            shown = {name: facts[name] for name in ("seconds", "traced", "generated", "difference")}
            self.result.rows.append({"case": self.case, "tool": tool, "run": change, **shown})
        return ours | {"ratio": ours["seconds"] / torchs["seconds"]}

    def later(self, how, machine="first"):
        facts, place = self.run(how, machine=machine), " under FSDP2" if how == "sharded" else ""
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


def without_dynamo(folder, result, task):
    bench = Bench(folder, result, task, 2, model="plain")  # transformers itself imports Dynamo
    bench.both("cold")
    bench.bar("unrelated edit, imports of Dynamo", bench.both("unrelated", note="a")["imported"], 0)


def main(folder, everything):
    result = Result()
    without_dynamo(folder, result, "inference")
    for task in ("inference", "training"):
        whole(folder, result, task)
    return result
