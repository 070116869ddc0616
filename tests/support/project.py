"""Run scripts in new processes that share one store."""

import json
import os
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

from tests.support import forks

ROOT = Path(__file__).resolve().parents[2]
SECONDS = 900
FORKED = "--start-method=fork"


def torchrun(ranks):
    """Python's arguments to start that many ranks, which meet on loopback."""
    meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    return ["-m", "torch.distributed.run", "--nproc-per-node", str(ranks), *meeting]


@dataclass
class Run:
    stdout: str
    stderr: str
    returncode: int

    def checked(self):
        assert self.returncode == 0, f"{self.stdout[-2000:]}\n{self.stderr[-6000:]}"
        return self

    @property
    def reports(self):
        """What the script passed to `tests.support.inside.report`."""
        return [json.loads(line[7:]) for line in self.stdout.splitlines() if line.startswith("REPORT ")]

    @property
    def report(self):
        return self.reports[-1]


class Project:
    python = sys.executable
    forks = "LD_PRELOAD" not in os.environ and not os.path.exists("/dev/nvidiactl")  # CUDA does not survive a fork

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
        return run.checked() if check else run

    def run(self, *arguments, check=True, **settings):
        """`python ARGUMENTS`, forked where that makes no difference."""
        arguments = list(map(str, arguments))
        is_script = arguments[0].endswith(".py") or arguments[1:2] == ["tests.support.inside"] or FORKED in arguments
        if not (self.forks and is_script) or any(name.startswith(forks.READ_AT_START) for name in settings):
            return self.finish(self.start(*arguments, **settings), check)
        with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
            environment, outputs = self.environment(**settings), [stdout.name, stderr.name]
            will_compile = not self.cache.exists() or settings.get("MAGI_COMPILE_AOT") == 0
            code = forks.run(self.runs, will_compile, arguments, self.folder, environment, outputs, SECONDS)
            run = Run(stdout.read(), stderr.read(), code)
        return run.checked() if check else run

    def torchrun(self, ranks, *arguments, **settings):
        """The ranks are forked from torchrun, so that they need not import torch."""
        return self.run(*torchrun(ranks), FORKED, "--run-path", *arguments, **settings)

    def cases(self, module, *names, **settings):
        """Run the cases of tests/cases/MODULE.py in one process, and give their reports by name."""
        run = self.run("-m", "tests.support.inside", module, *names, **settings)
        return {report["case"]: report for report in run.reports}
