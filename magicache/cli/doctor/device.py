"""Store a small model on a device, load it in another process, and compare both with eager."""

import json
import os
import subprocess
import sys
import tempfile
from typing import Any

from magicache.cli.doctor.checks import Result
from magicache.errors import MagicacheError

_TOLERANCE = 1e-3  # of the largest value


def check_device(device: str) -> Result:
    with tempfile.TemporaryDirectory(prefix="magicache-doctor-") as folder:
        return judge(device, _run(device, folder, "compiling"), _run(device, folder, "loading"))


def judge(device: str, cold: dict[str, Any], warm: dict[str, Any]) -> Result:
    """Give the check's result from the reports that `api/selftest.py` made in the cold and the warm process."""
    if not cold["difference"] <= _TOLERANCE:
        return "fail", f"on {device}, torch's own compiled code differs from eager by {cold['difference']:.1e}"
    if not warm["difference"] <= _TOLERANCE:
        advice = "set MAGICACHE_DIRECT_LOAD=off"
        return "fail", f"on {device}, a loaded model differs from eager by {warm['difference']:.1e}; {advice}"
    if not warm["stats"]["hits"] or warm["stats"]["errors"]:
        return "fail", f"on {device}, the second process did not load the stored model: {warm['log']}"
    if warm["imported"]:
        return "warn", f"on {device}, the model loaded, but not directly: it imported {', '.join(warm['imported'])}"
    return "ok", f"a training step on {device} was stored, loaded directly, and is within {_TOLERANCE:g} of eager"


def _run(device: str, folder: str, step: str) -> dict[str, Any]:
    """Run the self-test with empty torch and Triton caches and the store in `folder`, and return its report."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MAGICACHE_")}
    environment |= {
        "MAGICACHE_DIR": os.path.join(folder, "store"),
        "MAGICACHE_LOG": "info",
        "TORCHINDUCTOR_CACHE_DIR": os.path.join(folder, step),
        "TRITON_CACHE_DIR": os.path.join(folder, step, "triton"),
    }
    command = [sys.executable, "-m", "magicache.api.selftest", device]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
    if done.returncode:
        errors = [line for line in lines if "Error" in line.partition(":")[0]]
        raise MagicacheError(f"{step} a small model on {device} failed: {(errors or lines)[-1]}")
    return json.loads(done.stdout.splitlines()[-1]) | {"log": lines[-1]}
