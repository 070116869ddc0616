"""The examples of docs/cli.md, run in order in one shell."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.project import ROOT, SECONDS

MANUAL = (ROOT / "docs/cli.md").read_text()
ID = r"\b[0-9a-f]{8}\b"
END = "@@ exit code"


def as_pattern(expected):
    """Times, sizes, losses and IDs differ between machines, and `...` stands for anything."""
    words = []
    for word in re.findall(r"just now|[\d.]+ (?:s|k?B)\b|\S+", expected):
        if word == "...":
            words.append(".*")
        elif word == "just now":
            words.append(r"(?:just now|\d+ min ago)")
        else:
            words.append(re.sub(ID, "([0-9a-f]{8})", re.escape(word)))
            words[-1] = re.sub(r"\d+\\\.\d+", r"[\\d.]+", words[-1])
    return r"\s*".join(words)


@pytest.mark.slow
def test_the_examples_print_what_the_manual_says(project):
    project.write("train.py", re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1])
    blocks = "".join(re.findall(r"```console\n(.*?)```", MANUAL, re.DOTALL))
    examples = [example.split("\n", 1) for example in re.split(r"^\$ ", blocks, flags=re.MULTILINE)[1:]]
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    env = project.environment(PATH=path, MAGI_COMPILE_AOT="", MPLCONFIGDIR=project.folder / "matplotlib")
    real_ids = {}
    with subprocess.Popen(["bash"], cwd=project.folder, env=env, **pipes) as shell:
        for command, expected in examples:
            typed = re.sub(ID, lambda match: real_ids[match[0]], command)
            print(f"{typed}\necho {END} $?", file=shell.stdin, flush=True)
            output = ""
            while not (line := shell.stdout.readline()).startswith(END):
                assert line, output
                output += line if "font cache" not in line else ""
            match = re.fullmatch(as_pattern(expected), output.strip(), re.DOTALL)
            assert match and line == f"{END} 0\n", f"$ {typed}\n{output}"
            for shown, real in zip(re.findall(ID, expected), match.groups(), strict=True):
                assert real_ids.setdefault(shown, real) == real
        shell.communicate(timeout=SECONDS)
    assert (project.folder / "curves.png").read_bytes().startswith(b"\x89PNG")
