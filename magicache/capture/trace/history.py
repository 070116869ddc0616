"""The blob `history`: what Dynamo had seen of a frame's arguments, from which it decides what to make dynamic."""

import pickle
from collections.abc import Iterator

from magicache.capture.trace import shapes
from magicache.capture.trace.secrets import Secrets
from magicache.fingerprint.hidden import Texts, hash_of
from magicache.fingerprint.public import HASHED_TEXT, revealed, without_secrets
from magicache.torch_compat.protocols import Frame

EMPTY = pickle.dumps([])


def blob_of(frame: Frame, secrets: Secrets) -> bytes:
    """Return the blob for a frame, with a hash in place of each string that is not public.

    Dynamo knows an argument by its source, in which a key may be a secret, also one of an earlier call.
    """

    def by_hash(text: str) -> str | None:
        return None if secrets.public.has(text) else f"text #{hash_of(text)}"

    seen = shapes.seen_by_dynamo(frame)
    return pickle.dumps([(without_secrets(source, by_hash), seen[source]) for source in sorted(seen)])


def entries_of(blob: bytes, texts: Texts) -> Iterator[tuple[str, shapes.Seen]]:
    """Yield each source and what was seen there. One whose keys are not among `texts` is left out."""
    for source, seen in pickle.loads(blob):
        keys = {hashed: texts.get(hashed) for hashed in HASHED_TEXT.findall(source)}
        if None not in keys.values():
            yield revealed(source, keys), seen
