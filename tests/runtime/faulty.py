"""Fail each system call or request of one compiled call in turn, or interrupt it at each line.

`python faulty.py SCENE` forks a process for each, and reports what went wrong. See test_faults.py for the scenes.
"""

import builtins
import contextlib
import errno
import gc
import itertools
import os
import shutil
import signal
import sys
import threading
import traceback
from pathlib import Path

import torch

import magicache
from magicache.config import Settings
from magicache.errors import log
from magicache.store import Store, open_store
from magicache.store.remote.shared_folder import FolderBackend
from tests.store.faults import WRITING_CALLS, interpose
from tests.support.inside import report, traced

LOCAL, REMOTE = Path(os.environ["MAGICACHE_DIR"]), Path(os.environ["MAGICACHE_REMOTE"])
CALLS = (*WRITING_CALLS, "stat", "lstat", "fstat", "listdir", "scandir")
REQUESTS = ("get", "put", "ids", "swap", "delete")
LOCKING = ("runtime/call.py", "store/core.py", "store/locks.py", "remote/lease.py", "remote/tier.py")
NOT_REACHED = 3


def step(x):
    return x * 2


def call(function=step):
    """Whether it was traced."""
    before = traced()
    assert magicache.compile(function, backend="eager")(torch.ones(1)).item() == 2
    return traced() > before


def flush():
    open_store(Settings.from_environment()).flush()


def in_child(action, *arguments):
    """Its exit status."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        signal.alarm(60)
        os._exit(action(*arguments) or 0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def path_of(file):
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/self/fd/{file}") if isinstance(file, int) else str(file)
    return ""


def with_fault(of_requests, number, for_good, must_hit):
    seen = itertools.count()

    def hook(name, arguments):
        is_ours = of_requests or path_of(arguments[0]).startswith(str(LOCAL))
        if is_ours and ((at := next(seen)) == number or (for_good and at > number)):
            raise ConnectionResetError if of_requests else OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    def failing(real):
        return lambda *arguments, **keywords: hook("", arguments) or real(*arguments, **keywords)

    for name in REQUESTS if of_requests else ():
        setattr(FolderBackend, name, failing(getattr(FolderBackend, name)))
    if not of_requests:
        interpose(hook, CALLS)
        builtins.open = failing(builtins.open)
    was_traced = call()
    flush()
    assert not (must_hit and was_traced), "a fault that passed at once cost the hit"
    return NOT_REACHED if next(seen) <= number else 0


def with_interrupt(number):
    lines, kept = set(), []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(LOCKING):
            return None
        if event == "line" and (place := (frame.f_code, frame.f_lineno)) not in lines:
            lines.add(place)
            if len(lines) > number:
                raise KeyboardInterrupt
        return trace

    def lock(self, key, *arguments):
        kept.append(key)
        sys.settrace(trace)
        sys._getframe(1).f_trace = trace
        return usual(self, key, *arguments)

    usual, Store.lock = Store.lock, lock
    try:
        call()
    except BaseException as error:
        kept.append(error)  # as a notebook keeps the traceback
    sys.settrace(None)
    flush()
    other = Store(Settings.from_environment().replace(lock_timeout=0.5))
    thread = threading.Thread(target=lambda: usual(other, kept[0], "step").__enter__())
    thread.start()
    thread.join()
    assert not magicache.stats()["timeouts"], f"the lock is still held after {kept[-1].__traceback__}"
    return NOT_REACHED if len(lines) <= number else 0


def next_process(must_hit):
    from magicache.store.inventory import take_inventory

    local = open_store(Settings.from_environment()).local
    inventory = take_inventory(local)
    assert not inventory.unreadable
    for entry in inventory.entries:
        for blob in entry.variant.blobs.values():
            local.check_blob(blob)
    assert not (call() and must_hit), "the next process missed"


def main(action, tier, stride=1):
    log.disabled = True
    if tier == "local":
        del os.environ["MAGICACHE_REMOTE"]
    call(lambda x: x + 1)  # so that no child has to import the compiler
    flush()
    for folder in (LOCAL, REMOTE):
        shutil.rmtree(folder, ignore_errors=True)
    REMOTE.mkdir()
    gc.freeze()
    in_child(lambda: call() and flush())
    filled = {folder: shutil.copytree(folder, f"{folder}-filled") for folder in (LOCAL, REMOTE)}
    failures, count = [], 0
    for for_good in (False,) if action == "interrupt" else (False, True):
        for number in itertools.count(0, int(stride)):
            for folder in filled:
                shutil.rmtree(folder, ignore_errors=True)
            if action == "load":
                shutil.copytree(filled[folder := REMOTE if tier == "remote" else LOCAL], folder)
            if action == "interrupt":
                status = in_child(with_interrupt, number)
            else:
                status = in_child(with_fault, tier == "remote", number, for_good, action == "load" and not for_good)
                status = status or in_child(next_process, action == "load" or not for_good)
            if status == NOT_REACHED:
                break
            count += 1
            failures += [[number, for_good]] if status else []
    report(count=count, failures=failures)


if __name__ == "__main__":
    main(*sys.argv[1:])
