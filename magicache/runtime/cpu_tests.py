"""Answer Inductor's tests of the CPU from the store, or build them while Dynamo traces.

Note [Tests of the CPU]
Before its first C++ kernel, Inductor builds and loads a program for each set of vector instructions that the CPU has.
Each takes seconds, and they run in turn. A test that passed is stored like a kernel, so another machine skips it.

Where the store has no answer, the first compile of a model starts all those builds at once, before Dynamo traces. They
use Inductor's own commands and leave their results where it looks, so Inductor still loads each and decides.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator

from magicache.artifacts import kernel_records
from magicache.capture.graph import inductor_hooks
from magicache.errors import log, raise_if_fatal
from magicache.fingerprint.values import digest
from magicache.keys import cpu
from magicache.state.settings import staying_unset
from magicache.store import Store
from magicache.torch_compat.compiler import inductor

_SECONDS = 300


class _Build:
    """A run of the C++ compiler. Its result gets its name only when it is complete, as other processes may look."""

    def __init__(self, command: list[str], path: str) -> None:
        self._path, self._temporary = path, f"{path}.{os.urandom(8).hex()}"
        command[command.index(path)] = self._temporary
        nothing = subprocess.DEVNULL
        self._process = subprocess.Popen(command, stdin=nothing, stdout=nothing, stderr=nothing, process_group=0)

    def wait(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS)

    def close(self) -> None:
        """Keep the result if there is one. Otherwise stop the compiler, and the programs that it has started."""
        with contextlib.suppress(OSError):
            if (status := self._process.poll()) is None:
                os.killpg(self._process.pid, signal.SIGTERM)
                self._process.wait()
            if status == 0:
                os.replace(self._temporary, self._path)
            else:
                os.remove(self._temporary)


_builds: dict[str, _Build] = {}  # by the key of the test
os.register_at_fork(after_in_child=_builds.clear)


def key_of(instructions: object, code: str) -> str:
    """Return the key under which the store says that a test has passed."""
    return digest(code, kernel_records.toolchain(inductor.cpp_command(instructions)), cpu.native())


@contextlib.contextmanager
def building_ahead(store: Store, level: str) -> Iterator[None]:
    """During the block, build the tests that Inductor has yet to run and that the store cannot answer.

    `level` is that of MAGICACHE_CPU. A build that is still running after the block is stopped, as nothing needed it.
    """
    with contextlib.ExitStack() as stack:
        try:
            with staying_unset(), inductor_hooks.building_for(level):
                for key, (command, path) in _missing_builds(store).items():
                    _builds[key] = _Build(command, path)
                    stack.callback(_close, key)
        except Exception as error:
            raise_if_fatal(error)
            log.debug("the tests of the CPU are not built ahead", exc_info=True)
        yield


def _missing_builds(store: Store) -> dict[str, tuple[list[str], str]]:
    """Return the command and the path of each test that nobody has built, by its key."""
    tests = {key_of(*test): test for test in inductor.tests_to_come()}
    unanswered = tests.keys() - store.fetch([*tests]).keys() - _builds.keys()
    builds = {key: inductor.build_of_test(*tests[key]) for key in unanswered}
    return {key: (command, path) for key, (command, path) in builds.items() if not os.path.exists(path)}


def _close(key: str) -> None:
    if build := _builds.pop(key, None):
        build.close()


def wait_for_build(key: str) -> None:
    """Wait for the build of this test, if one was started."""
    if build := _builds.get(key):
        build.wait()
        _close(key)
