"""Check what the cache needs in order to work. Each check returns `ok`, `warn` or `fail`, and a message."""

import importlib.metadata
import os
import platform
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from urllib.parse import unquote

from magicache.cli import display
from magicache.config import TESTED_TORCH, Settings, is_tested
from magicache.errors import MagicacheError
from magicache.policy import Policy
from magicache.store import locks, mounts
from magicache.store.folder import Folder
from magicache.store.local import Local
from magicache.store.remote.threads import in_thread

Result = tuple[str, str]
_REMOTE_WAIT = 5  # times MAGICACHE_REMOTE_TIMEOUT


def _check_torch(settings: Settings) -> Result:
    try:
        version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return "warn", "not installed for this Python, so only the command line works here"
    about = f"{version} on Python {platform.python_version()}"
    if is_tested(version):
        return "ok", f"{about} is supported"
    tested = " to ".join(f"{major}.{minor}" for major, minor in TESTED_TORCH)
    return "warn", f"{about} is not among the tested releases, {tested}, so frames are traced at each start (JIT)"


def _check_compiler(settings: Settings) -> Result:
    name = os.environ.get("CXX") or ("clang++" if platform.system() == "Darwin" else "g++")
    if found := shutil.which(name):
        return "ok", found
    return "warn", f"{name} was not found: hits need none, but Inductor does to compile for the CPU"


def _check_file_system(settings: Settings) -> Result:
    free = shutil.disk_usage(_nearest_existing(settings.dir)).free
    about = f"{mounts.file_system(settings.dir) or 'of unknown type'}, {display.size(free)} free"
    if mounts.is_network(settings.dir):
        return "warn", f"{about}; every hit reads the network, so prefer a local folder with this one as the remote"
    if mounts.file_system(settings.dir) in ("tmpfs", "ramfs"):
        return "warn", f"{about}; it lies in memory, and is lost when the machine or container stops"
    if free < min(settings.max_size, 10**9):
        return "warn", f"{about}; what does not fit is not stored"
    return "ok", about


def _check_permissions(settings: Settings) -> Result:
    local = Local(settings)
    local.check_trust()
    existing = _nearest_existing(local.folder.top)
    if not os.path.isdir(existing):
        return "fail", f"{existing} is not a folder; set MAGICACHE_DIR to one"
    if not os.access(existing, os.R_OK | os.X_OK):
        return "fail", f"you may not read {existing}"
    trust = "entries are signed" if settings.signing_keys else "nobody else can write there"
    trust = "all who can write there are trusted" if settings.trust and not settings.signing_keys else trust
    if local.folder.root != settings.dir:
        trust = f"others can write {settings.dir}, so the store is in {local.folder.root}"
    if not Policy.of(settings).may_write:
        return "ok", f"readable; {trust}"
    if not os.access(existing, os.W_OK):
        fix = "is a variable in MAGICACHE_DIR unset?" if existing == "/" else "MAGICACHE_MODE=readonly does not try"
        return "warn", f"you may not write {existing}, so nothing new is stored; {fix}"
    return "ok", f"writable; {trust}" if os.path.isdir(settings.dir) else "the folder will be made by the first compile"


def _check_locking(settings: Settings) -> Result:
    """Take a lock on the store's file system, and see that a second taker has to wait."""
    existing = _nearest_existing(settings.dir)
    if not Policy.of(settings).may_write or not (os.path.isdir(existing) and os.access(existing, os.W_OK)):
        return "ok", "not needed, as nothing is written"
    with tempfile.TemporaryDirectory(prefix=".magicache-doctor-", dir=existing) as scratch:
        folder, key = Folder(scratch, shared=False), "0" * 32
        try:
            with _lock(folder, key, 1):
                excludes = in_thread(_is_locked_out, folder, key).result()
        except OSError as error:
            return "warn", f"locks fail ({error}), so processes that start together each compile"
    if excludes:
        return "ok", f"{'lease files' if mounts.is_network(existing) else 'flock'}: one process compiles, others wait"
    return "warn", "a lock does not keep others out, so processes that start together each compile"


def _lock(folder: Folder, key: str, timeout: float) -> locks.Hold:
    return locks.Hold(lambda hold: locks.acquire(hold, folder, key, "doctor", timeout), nullcontext)


def _is_locked_out(folder: Folder, key: str) -> bool:
    try:
        with _lock(folder, key, 0):
            return False
    except TimeoutError:
        return True


def _check_remote(settings: Settings) -> Result:
    if not settings.remote:
        return "ok", "none is set"
    from magicache.store.remote.direct import DirectRemote

    remote = DirectRemote(settings)

    def probe() -> Result:
        if settings.remote.startswith("file://") and not os.path.isdir(unquote(settings.remote[len("file://") :])):
            return "warn", f"{remote.name} does not exist yet; is its volume mounted?"
        began = time.monotonic()
        try:
            remote.probe(writing=False)
        except MagicacheError as error:
            return "fail", str(error)
        seconds = time.monotonic() - began
        about = f"{remote.name} answers in {seconds * 1000:.0f} ms"
        if writing := Policy.of(settings).may_upload:
            try:
                remote.probe(writing=True)
            except MagicacheError as error:
                return "warn", f"{about}, but takes no writes ({error}); MAGICACHE_REMOTE_MODE=readonly does not try"
        if seconds > settings.remote_timeout / 2:
            return "warn", f"{about}, which soon spends MAGICACHE_REMOTE_TIMEOUT; raise it"
        return "ok", about + (", and takes writes and leases" if writing else "")

    limit = _REMOTE_WAIT * settings.remote_timeout
    with suppress(TimeoutError):
        return in_thread(probe).result(limit)
    return "fail", f"{remote.name} gave no answer in {limit:g} s"


def _nearest_existing(path: str) -> str:
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return path


CHECKS: dict[str, Callable[[Settings], Result]] = {
    "torch": _check_torch,
    "C++ compiler": _check_compiler,
    "file system": _check_file_system,
    "permissions": _check_permissions,
    "locking": _check_locking,
    "remote": _check_remote,
}
