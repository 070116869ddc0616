"""The one place where a failure to load a variant, or to save one, becomes a warning."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from magicache.errors import Damaged, log, raise_if_fatal, warn_once
from magicache.store import Store, Variant

if TYPE_CHECKING:
    from magicache.explain.reasons import Reason


@contextlib.contextmanager
def faults_caught(store: Store, variant: Variant | None, tag: str) -> Iterator[list[Reason]]:
    """Gives a list that holds the reason afterwards. A variant that fails is discarded, so that it gets replaced."""
    faults: list[Reason] = []
    try:
        yield faults
    except Exception as error:
        raise_if_fatal(error)
        from magicache.explain.reasons import Code

        code = Code.NOT_STORED if variant is None else Code.DAMAGED if isinstance(error, Damaged) else Code.NOT_LOADED
        faults.append(code("damaged", variant=variant and variant.id[:12], error=f"{type(error).__name__}: {error}"))
        log.debug("cache fault", exc_info=True)
        warn_once(f"{tag}: {faults[0].text}", topic=f"{store.settings.dir} {code.name} {type(error)}", is_counted=True)
        store.note(faults[0]._replace(cause="damaged" if variant else "save").event("error", tag))
        if variant is not None:
            store.discard(variant)
