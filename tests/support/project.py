"""Run scripts in new processes that share one store."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SECONDS = 900


def torchrun(ranks):
    """Python's arguments to start that many ranks, which meet on loopback."""
    meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    return ["-m", "torch.distributed.run", "--nproc-per-node", str(ranks), *meeting]


@dataclass
class Run:
    stdout: str
    stderr: str
    returncode: int

    @property
    def reports(self):
        """What the script passed to `tests.support.inside.report`."""
        return [json.loads(line[7:]) for line in self.stdout.splitlines() if line.startswith("REPORT ")]

    @property
    def report(self):
        return self.reports[-1]


class Project:
    def __init__(self, folder, torch_cache):
        self.folder = folder
        self.cache = folder / "cache"
        self.torch_cache = torch_cache
        self.runs = 0

    def write(self, name, text):
        (self.folder / name).write_text(textwrap.dedent(text))

    def environment(self, new_machine=False, **settings):
        """AOT is on. On a `new_machine`, torch's cache is empty and there is no C++ compiler."""
        self.runs += 1
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("MAGICACHE_", "MAGI_"))}
        fresh = {"PATH": "/nonexistent", "TORCHINDUCTOR_CACHE_DIR": self.folder / f"inductor-{self.runs}"}
        chosen = {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(self.folder), str(ROOT), os.environ.get("PYTHONPATH")])),
            "PYTHONHASHSEED": self.runs,
            "PYTHONDONTWRITEBYTECODE": 1,
            "OMP_NUM_THREADS": 1,
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": 1,
            "TORCHINDUCTOR_CACHE_DIR": self.torch_cache,
            "TORCHINDUCTOR_COMPILE_THREADS": 1,
            "MAGICACHE_DIR": self.cache,
            "MAGI_COMPILE_AOT": 1,
            **(fresh if new_machine else {}),
            **settings,
        }
        return inherited | {name: str(value) for name, value in chosen.items()}

    def start(self, *arguments, **settings):
        """Start `python ARGUMENTS`; upper-case keywords are environment variables."""
        command = [sys.executable, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=self.folder, env=self.environment(**settings), **pipes)

    def finish(self, process, check=True):
        try:
            run = Run(*process.communicate(timeout=SECONDS), process.returncode)
        finally:
            process.kill()
        assert not check or run.returncode == 0, f"{run.stdout[-2000:]}\n{run.stderr[-6000:]}"
        return run

    def run(self, *arguments, check=True, **settings):
        return self.finish(self.start(*arguments, **settings), check)

    def torchrun(self, ranks, *arguments, **settings):
        return self.run(*torchrun(ranks), *arguments, **settings)

    def cases(self, module, *names, **settings):
        """Run the cases of tests/cases/MODULE.py in one process, and give their reports by name."""
        run = self.run("-m", "tests.support.inside", module, *names, **settings)
        return {report["case"]: report for report in run.reports}
