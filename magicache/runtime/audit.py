"""MAGICACHE_MODE=audit: compare a variant whose premises hold with what a fresh compile has just made."""

from __future__ import annotations

import dis
import itertools
import json
import os
import re
from collections.abc import Iterator

from magicache.artifacts import unpickling
from magicache.artifacts.records import ModuleGlobal, ObjectGlobal, ResumeGlobal, StoredFrame
from magicache.capture.trace.record import frame_record
from magicache.errors import CacheMissError, log
from magicache.fingerprint.depths import Depth, fingerprint
from magicache.fingerprint.values import code_digest
from magicache.runtime.job import Job
from magicache.store import Event, Store, Variant
from magicache.torch_compat.frame_hook import Answer


def audit(store: Store, variant: Variant, job: Job, answer: Answer) -> None:
    """Count a hit, or report and remove a stale variant. Either way, what runs is the fresh result."""
    found, tag = _difference(store, variant, job, answer), job.search.tag
    if not found:
        message = f"{job.frame} is as a fresh compile makes it"
        log.info("%s: audit: %s", tag, message)
        store.note(Event("hit", tag, message, "", variant.key, variant.id, store.used(variant)))
        return
    message = f"audit: stored variant {variant.public_id[:8]} of {job.frame} is stale, and was removed: {found}"
    log.error("%s: %s", tag, message)
    store.note(Event("error", tag, message, "audit", variant.key, variant.id))
    store.discard_with_graphs(variant)
    if not job.search.policy.may_compile:
        raise CacheMissError(f"{tag}: {message}")


def _difference(store: Store, stored: Variant, job: Job, answer: Answer) -> str:
    """Return the first thing in which the stored variant and the fresh compile differ, or an empty string."""
    if answer.guarded_code is None:
        return "a fresh trace leaves the frame to Python"
    frame, graphs = job.search.frame, job.graphs
    fresh = frame_record(frame, job.trace, job.watch, job.rank_reads.since(), answer, graphs, aot=True)
    if "frame" not in fresh.contents:
        return f"a fresh trace cannot be stored whole: {fresh.fallback}"
    variant = graphs[0].variant if graphs else None
    old = store.read(stored, "summary") if "summary" in stored.blobs else b"{}"
    new = graphs[0].blobs[variant.blobs["summary"]] if variant else b"{}"
    if found := _first_difference("graph", _nodes(old), _nodes(new)):
        return found
    if stored.details.graphs[:1] != fresh.details.graphs[:1]:
        return "its graph differs in an input, a subgraph, or code that the compiler runs"
    with fresh.texts:
        blobs = (store.read(stored, "frame"), fresh.contents["frame"])
        frames = [unpickling.loads(blob, frame.f_globals) for blob in blobs]
    return _first_difference("bytecode", *(_instructions(each, b"".join(blobs)) for each in frames))


def _first_difference(what: str, stored: Iterator[str], fresh: Iterator[str]) -> str:
    pairs = itertools.zip_longest(stored, fresh, fillvalue="nothing")
    return next((f"its {what} has `{old}` where a fresh compile has `{new}`" for old, new in pairs if old != new), "")


def _nodes(summary: bytes) -> Iterator[str]:
    for graph in json.loads(summary).values():
        yield from (re.sub(r" at 0x[0-9a-f]+", "", node["code"]) for node in graph["nodes"])


def _instructions(frame: StoredFrame, blobs: bytes) -> Iterator[str]:
    """Yield the frame's instructions as text that two processes can compare.

    Dynamo names its globals and locals by counters of the process, so those are spelt by what they stand for.
    A string is shown only if the `blobs` hold it as text, which they do not for a secret.
    """
    for step in dis.get_instructions(frame.code):
        match frame.globals.get(step.argval) if step.opname == "LOAD_GLOBAL" else None:
            case ResumeGlobal(code):
                yield f"{step.opname} code #{code_digest(code)}"
            case ModuleGlobal(named) | ObjectGlobal(type() as named):
                yield f"{step.opname} {named}"
            case None if step.opname == "LOAD_CONST" and type(step.argval) is str and os.fsencode(step.argval) in blobs:
                yield f"{step.opname} {step.argval!r}"
            case None if step.opcode in dis.hasconst:
                yield f"{step.opname} {fingerprint(step.argval, Depth.OUTLINE)}"
            case None:
                yield f"{step.opname} {step.argval if step.opcode in dis.hasname else step.arg}"
            case other:
                yield f"{step.opname} {type(other).__name__}"
