import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest
from click.testing import CliRunner

from magicache.cli import main
from magicache.config import Settings
from magicache.store import Store
from tests.store.samples import environment, files, put, record_path


@pytest.fixture
def store(tmp_path):
    return Store(Settings(dir=str(tmp_path / "store")))


def ls(store, *options, **settings):
    cleared = dict.fromkeys(os.environ)
    return CliRunner().invoke(main, ["ls", *options], env=cleared | environment(dir=store.settings.dir, **settings))


def test_a_row_counts_frames_and_the_bytes_of_everything(store):
    put(store, 1, contents={"kernel": b"shared"}, compile_seconds=2.0)
    put(store, 2, kind="jit", contents={}, compile_seconds=3.0)
    put(store, 3, kind="graph", contents={"kernel": b"shared", "own": b"own"}, compile_seconds=1.0)
    put(store, 4, kind="skip", contents={})
    [row] = json.loads(ls(store, "--json").stdout)
    stored = files(store.settings.dir, "variants", "blobs")
    assert row == {
        "tag": "model",
        "variants": 2,
        "mode": "AOT+JIT",
        "size": sum(path.stat().st_size for path in stored),
        "compile_seconds": 5.0,
        "last_used": max(path.stat().st_mtime for path in stored),
    }


def test_the_table_has_the_latest_first_and_prints_stored_text_as_text(store):
    os.utime(record_path(store, put(store, 1, tag="old")), (1, 1))
    put(store, 2, tag="[red]new\x1b[2J", compile_seconds=12.34)
    heading, first, second = ls(store).stdout.splitlines()
    assert heading.split()[:3] == ["TAG", "VARIANTS", "MODE"]
    assert first.split() == ["[red]new\\x1b[2J", "1", "AOT", "3.2", "kB", "12.3", "s", "just", "now"]
    assert second.startswith("old ") and second.endswith(" d ago")


def test_an_empty_store_says_where_it_looked(store):
    assert store.settings.dir in ls(store).stdout
    assert json.loads(ls(store, "--json").stdout) == []
    assert not os.path.exists(store.settings.dir)


def test_a_damaged_record_is_told_and_left_in_place(store):
    put(store, 1)
    (path := record_path(store, put(store, 2))).write_bytes(b"damaged")
    result = ls(store, "--json")
    assert json.loads(result.stdout)[0]["variants"] == 1
    assert "1 unusable" in result.stderr
    assert path.exists()


def test_a_wrong_setting_or_an_untrusted_store_is_one_line(store):
    put(store)
    os.chmod(store.settings.dir, 0o777)
    for result, code, cause in [
        (ls(store, max_size="big"), 2, "MAGICACHE_MAX_SIZE"),
        (ls(store), 1, "MAGICACHE_TRUST"),
    ]:
        assert (result.exit_code, result.stderr.count("\n")) == (code, 1)
        assert cause in result.stderr


def test_a_terminal_gets_80_columns_and_torch_is_not_imported(store):
    put(store, tag="[bold]" + "package.module." * 8)
    reader, terminal = pty.openpty()
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "magicache", "ls"],
        env=environment(dir=store.settings.dir) | {"COLUMNS": "80", "TERM": "dumb"},
        stdout=terminal,
        stderr=subprocess.PIPE,
        text=True,
        check=True,
    )
    os.close(terminal)
    shown = b""
    with open(reader, "rb", buffering=0) as screen, suppress(OSError):
        while chunk := screen.read(4096):
            shown += chunk
    assert "[bold]package" in shown.decode() and "just now" in shown.decode()
    assert max(map(len, shown.decode().splitlines())) <= 80
    assert "torch" not in [line.split()[-1] for line in result.stderr.splitlines()]
