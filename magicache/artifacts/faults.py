"""The one place where a failure to load a variant, or to save one, becomes a warning.

Note [Kinds of fault]
What a failed load costs the variant depends on what the error proves:

    Damaged      its bytes are gone or fail their checksum    removed, and the compile replaces it
    OSError      the system or the remote refused just now    kept, and tried again
    any other    it does not load in this process             kept for others, and not tried again here
"""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from magicache.errors import log, raise_if_fatal, warn_once
from magicache.store import Store, Variant
from magicache.store.format import is_damage

if TYPE_CHECKING:
    from magicache.explain.reasons import Reason

_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC, errno.EAGAIN)


@contextlib.contextmanager
def faults_caught(store: Store, variant: Variant | None, tag: str) -> Iterator[list[Reason]]:
    """Turn an error in the block into a warning, and yield a list that holds its reason afterwards.

    `variant` is the one that is being loaded, or None for a save. See Note [Kinds of fault].
    """
    faults: list[Reason] = []
    try:
        yield faults
    except Exception as error:
        raise_if_fatal(error)
        from magicache.explain.reasons import Code

        if variant is None:
            code = Code.NOT_STORED
        elif is_damage(error):
            code = Code.DAMAGED
        else:
            code = Code.NOT_LOADED
        short_id = variant and variant.public_id[:8]
        faults.append(code("damaged", variant=short_id, error=f"{type(error).__name__}: {error}"))
        log.debug("cache fault", exc_info=True)
        warn_once(f"{tag}: {faults[0].text}", topic=f"{store.settings.dir} {code.name} {type(error)}", is_counted=True)
        store.note(faults[0]._replace(cause="damaged" if variant else "save").event("error", tag))
        if variant and is_damage(error):
            store.discard(variant)
        elif variant and not may_pass(error):
            store.reject(variant)


def may_pass(error: BaseException | None) -> bool:
    """Say whether the system refused something just now, so that another try may succeed.

    A library that cannot be opened gives an ImportError, with the system's error only in its words.
    """
    while error is not None:
        if isinstance(error, OSError) or any(os.strerror(code) in str(error) for code in _SHORTAGES):
            return True
        error = error.__cause__
    return False
