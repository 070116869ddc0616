"""The one place where a failure to load a variant, or to save one, becomes a warning."""

import contextlib
from collections.abc import Iterator

from magicache import report
from magicache.errors import Damaged, is_fatal
from magicache.premises.explain import Reason
from magicache.store import Event, Store, Variant


@contextlib.contextmanager
def faults_caught(store: Store, variant: Variant | None, tag: str) -> Iterator[list[Reason]]:
    """Gives a list that holds the reason afterwards. A variant that fails is discarded, so that it gets replaced."""
    faults: list[Reason] = []
    try:
        yield faults
    except Exception as error:
        if is_fatal(error):
            raise
        what = (
            "could not be stored" if variant is None else "is damaged" if isinstance(error, Damaged) else "did not load"
        )
        subject = "the compiled code" if variant is None else f"stored variant {variant.id[:12]}"
        faults.append(Reason("damaged", f"{subject} {what} ({type(error).__name__}: {error})"))
        report.log.debug("cache fault", exc_info=True)
        report.warn_once(f"{tag}: {faults[0].text}")
        store.note(Event("error", tag, faults[0].text, "damaged" if variant else "save"))
        if variant is not None:
            store.discard(variant)
