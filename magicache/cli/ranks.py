"""Find the ranks of a job that need different code, by trying as few of them as will tell.

Note [Which ranks differ]
Only a rank's own run shows all that it depends on, such as its pipeline stage. But a job is a grid, and ranks differ
along its dims. So a few places of each dim are tried, and where two differ, the place between them is tried too:

    rank   0  1  2  3  4  5  6  7
    tried  A  A        A     A  B    # 4 and 7 differ, so 5 and 6 are tried; 2 and 3 are taken to be as 1 and 4 are

A rank that was judged wrongly finds no variant whose premises hold, and compiles in the job.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

_SHORT_DIM = 16  # so many places can all be tried
_MOST_RUNS_SHOWN = 6
Result = TypeVar("Result", bound=Hashable)


class Dim(NamedTuple):
    """One dim of a job's grid of ranks."""

    size: int
    step: int


def dims_of(groups: Iterable[list[int]], world_size: int) -> list[Dim]:
    """Return the dims of a job, the outermost first, given the process groups that rank 0 is in."""
    steps = {1, world_size}
    for ranks in groups:
        if len(ranks) > 1 and ranks == list(range(0, ranks[1] * len(ranks), ranks[1] or 1)):
            steps |= {ranks[1], ranks[1] * len(ranks)}
    kept = [1]
    for step in sorted(steps):
        if step > kept[-1] and step % kept[-1] == 0 and world_size % step == 0:
            kept.append(step)
    return [Dim(outer // inner, inner) for inner, outer in itertools.pairwise(kept)][::-1]


def results_by_rank(run: Callable[[int], Result], dims: list[Dim], first: int = 0) -> dict[int, Result]:
    """Return what `run` gives, or is taken to give, for each rank of a grid. See Note [Which ranks differ].

    `run` is asked about one rank several times, so it should keep its answers.
    """
    if not dims:
        return {first: run(first)}
    dim, *inner = dims
    results: dict[int, Result] = {}
    slabs: dict[Result, tuple[int, dict[int, Result]]] = {}  # the first rank that gave a result, and all inside it
    for place, result in enumerate(_along(dim, lambda place: run(first + place * dim.step))):
        start = first + place * dim.step
        if result not in slabs:
            slabs[result] = (start, results_by_rank(run, inner, start))
        origin, slab = slabs[result]
        results |= {rank - origin + start: found for rank, found in slab.items()}
    return results


def _along(dim: Dim, run: Callable[[int], Result]) -> list[Result]:
    """Return the result for each place of a dim."""
    known = {place: run(place) for place in sorted({0, 1, dim.size // 2, dim.size - 1})}
    while gaps := [(a, b) for a, b in itertools.pairwise(sorted(known)) if b - a > 1 and known[a] != known[b]]:
        for start, end in gaps:
            known[(start + end) // 2] = run((start + end) // 2)
    stretches = [result for result, _ in itertools.groupby(known[place] for place in sorted(known))]
    do_results_alternate = len(set(stretches)) < len(stretches)
    if do_results_alternate and dim.size <= _SHORT_DIM:
        return [*map(run, range(dim.size))]
    results = [known[0]]
    for place in range(1, dim.size):
        results.append(known.get(place, results[-1]))
    return results


def spelt(ranks: Iterable[int]) -> str:
    """Spell ranks in runs, as in "0-6, 8" or "3, 7, ..., 63"."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        last = runs[-1] if runs else []
        if len(last) == 1 or (last and rank - last[-1] == last[1] - last[0]):
            last.append(rank)
        elif len(last) == 2 and rank == last[1] + 1:
            runs.append([last.pop(), rank])
        else:
            runs.append([rank])
    more = sum(map(len, runs[_MOST_RUNS_SHOWN:]))
    return ", ".join(map(_spelt_run, runs[:_MOST_RUNS_SHOWN])) + (f" and {more:,} more" if more else "")


def _spelt_run(run: list[int]) -> str:
    if len(run) > 2 and run[1] == run[0] + 1:
        return f"{run[0]}-{run[-1]}"
    return ", ".join(map(str, run if len(run) <= 4 else [run[0], run[1], "...", run[-1]]))
