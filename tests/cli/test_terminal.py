"""The verbs as real processes, on a terminal of 80 columns."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import pytest

import magicache
from magicache.explain.reasons import Code
from tests.cli.records import MESH, ids, missed
from tests.store.samples import environment

HOSTILE = "[bold]\x1b[2J" + "package.module." * 8


def on_terminal(store, *arguments, typed=b"", **variables):
    """What the screen got, and the modules that were imported."""
    screen, terminal = pty.openpty()
    process = subprocess.Popen(
        [sys.executable, "-X", "importtime", "-m", "magicache", *arguments],
        env=environment(dir=store.settings.dir) | {"COLUMNS": "80", "TERM": "xterm", "NO_COLOR": ""} | variables,
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
    )
    os.close(terminal)
    os.write(screen, typed)
    shown = b""
    with open(screen, "rb", buffering=0) as file, suppress(OSError):
        while chunk := file.read(65536):
            shown += chunk
    process.wait()
    imports = re.compile(r"import time:.*\| +([\w. ]+)\r\n")
    return imports.sub("", shown.decode()), imports.findall(shown.decode())


@pytest.fixture
def hostile(store):
    layouts = {f"blocks.{n}.w: placements": f"Replicate(), Shard(dim={n}) on {MESH}" for n in range(5)}
    missed(store, 1, Code.NEW("new"), tag=HOSTILE, factors=layouts)
    reason = Code.VALUE("value", name="global GAIN", before="2", now=HOSTILE)
    missed(store, 2, reason, tag=HOSTILE, factors=layouts, values={"GAIN": HOSTILE})


@pytest.mark.parametrize(
    "command", ["ls", "ls -v", "show *", "show * --premises --graph", "explain", "diff * *", "rm -n *"]
)
def test_it_fits_prints_stored_text_as_text_and_imports_no_torch(store, hostile, command):
    shown, imported = on_terminal(store, *command.split(), NO_COLOR="1")
    assert not re.search(r"\x1b(?!\[[01]m)", shown)  # bold is no colour
    lines = re.sub(r"\x1b\[[01]m", "", shown).splitlines()
    assert any("[bold]" in line for line in lines)
    assert max(map(len, lines)) <= 80
    assert "click" in imported and "torch" not in imported


def test_no_verb_imports_torch(store):
    shown, imported = on_terminal(store, "--help")  # which imports them all
    assert "doctor" in shown and "magicache.store.remote.direct" in imported
    assert "torch" not in imported


def test_the_version_is_the_packages(cli):
    assert cli("--version").stdout == f"magicache {magicache.__version__}\n"


def test_clear_asks_first(store, hostile, cli):
    assert "Remove everything" in on_terminal(store, "clear", typed=b"\n")[0]
    assert len(ids(cli)) == 2
    on_terminal(store, "clear", typed=b"y\n")
    assert ids(cli) == set()


def test_a_terminal_without_unicode_still_gets_the_reason(store, hostile):
    assert "global GAIN: 2 " in on_terminal(store, "explain", PYTHONIOENCODING="latin-1")[0]
