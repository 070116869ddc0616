"""Store a distributed program, change it again and again, and judge each run by a fresh torch.compile on that rank.

    python -m tests.distributed.fuzz [CHANGES] [SEED] [BACKEND]     # one process plays every rank of every job
    torchrun --nproc-per-node 2 tests/distributed/fuzz.py [CHANGES] [SEED]     # on gloo

A run is judged by its local values, global shapes, placements and gradients, and by the collectives of a played rank.
All ranks and world sizes of a program use one store, so each may load whatever any other has stored. Before the first
change and after the last, every rank of the job has its turn. A process would cost seconds, so a new one is played by
resetting Dynamo and DTensor's caches.
"""

import collections
import contextlib
import dataclasses
import datetime
import functools
import json
import logging
import math
import os
import random
import sys
import tempfile
import time
import warnings

import torch
import torch.distributed as dist
from torch.distributed.tensor import _redistribute, debug

import magicache
from tests.distributed import played, programs

CHANGES_OF_A_PROGRAM = 8
IS_PLAYED = "RANK" not in os.environ


def forget_what_a_new_process_lacks():
    torch.compiler.reset()
    debug._clear_sharding_prop_cache()
    _redistribute._gen_transform_infos.cache_clear()
    _redistribute.clear_redistribute_planner_cache()


def outcome_of(program, compile_):
    """What the rank sees and the collectives that it issues, or only that it fails."""
    forget_what_a_new_process_lacks()
    with played.playing(program.rank, math.prod(program.mesh)) if IS_PLAYED else contextlib.nullcontext():
        try:
            return repr((programs.run(program, compile_), played.issued))
        except Exception:
            logging.debug("the program fails", exc_info=True)
            return "fails"


@functools.lru_cache(CHANGES_OF_A_PROGRAM + 1)
def fresh_outcome_of(program):
    return outcome_of(program, functools.partial(torch.compile, backend=program.backend))


def judge(program, name, was_stored=False):
    """A verdict in capitals is a failure."""
    before = magicache.stats()
    cached = functools.partial(magicache.compile, backend=program.backend, aot=program.aot, extra_key=name)
    outcome = outcome_of(program, cached)
    counts = {counter: count - before[counter] for counter, count in magicache.stats().items()}
    has_loaded = counts["hits"] or counts["graph_hits"]
    if outcome != (fresh := fresh_outcome_of(program)):
        print(f"got    {outcome[:600]}\nwanted {fresh[:600]}")
        return "STALE" if has_loaded else "DIFFERS"
    if counts["errors"]:
        return "FAULT"
    if outcome == "fails":
        return "fails as torch does"
    if counts["fallbacks"]:
        return "not stored whole"
    if counts["graph_misses"] or (program.aot and counts["misses"]):
        return "LOST HIT" if was_stored else "missed"
    return "hit rightly" if has_loaded else "not compiled"


def walk(seed, changes, backend):
    """The verdict on one program, on each change to it, and on going back to one of those."""
    rng, name = random.Random(seed), f"program {seed}"
    program = programs.first_program(rng, IS_PLAYED)
    program = dataclasses.replace(program, backend=backend or program.backend)
    stored = []
    for step in range(changes + 1):
        kind, program = programs.changed(rng, program, IS_PLAYED) if step else ("first", program)
        verdict = judge(program, name, was_stored=program in stored)
        stored += [program] if verdict == "missed" else []
        yield kind, program, verdict
        if IS_PLAYED and step in (0, changes) and verdict != "fails as torch does":
            others = [rank for rank in range(math.prod(program.mesh)) if rank != program.rank]
            for rank in rng.sample(others, len(others)):
                other = dataclasses.replace(program, rank=rank)
                yield "other ranks", other, judge(other, name, was_stored=other in stored)
    # Real ranks must all go back to the same program, and each may have stored others.
    if stored and IS_PLAYED:
        program = rng.choice(stored)
        yield "back", program, judge(program, name, was_stored=True)


def main(count=1000, seed=0, backend=""):
    count, began = int(count), time.monotonic()
    verdicts = collections.defaultdict(collections.Counter)
    for done in range(0, count, CHANGES_OF_A_PROGRAM):
        own_seed = f"{seed}/{done}"
        for kind, program, verdict in walk(own_seed, min(CHANGES_OF_A_PROGRAM, count - done), backend):
            verdicts[kind if kind in ("first", "back", "other ranks") else "changes"][verdict] += 1
            if verdict.isupper():
                print(verdict, own_seed, f"after a change of {kind}:", program, flush=True)
        print(f"{verdicts['changes'].total()} of {count} changes: {dict(verdicts['changes'])}", flush=True)
    print(f"\nREPORT {json.dumps(verdicts | {'seconds': round(time.monotonic() - began)})}", flush=True)
    return any(verdict.isupper() for counted in verdicts.values() for verdict in counted)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    if IS_PLAYED:
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(MAGICACHE_DIR=f"{folder}/store", TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor")
            # torch's own key for a graph lacks much of what changes here, so the judge must not use its caches.
            torch._functorch.config.enable_autograd_cache = torch._inductor.config.fx_graph_cache = False
            sys.exit(main(*sys.argv[1:]))
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    has_failed = main(*sys.argv[1:])
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(0.2)  # as in examples/train.py
    if has_failed:
        sys.exit(1)
