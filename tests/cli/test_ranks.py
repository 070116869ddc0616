import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from magicache.cli.ranks import Dim, dims_of, results_by_rank, spelt

GRID = [Dim(4, 512), Dim(64, 8), Dim(8, 1)]  # stages, data and tensor parallelism


def test_the_dims_of_a_job_follow_from_the_groups_of_rank_0():
    groups = [[], [*range(8)], [*range(0, 512, 8)], [*range(0, 2048, 512)], [*range(512)], [0], [0, 3, 4], [0, 3]]
    assert dims_of(groups[:-1], 2048) == GRID
    assert dims_of([[]], 6) == [Dim(6, 1)]
    assert dims_of([[0, 4]], 8) == [Dim(2, 4), Dim(4, 1)]
    assert dims_of([[]], 1) == []


@pytest.mark.parametrize(
    ("differs_by", "most_runs"),
    [
        (lambda rank: 0, 10),
        (lambda rank: rank == 0, 25),
        (lambda rank: rank % 2, 14),
        (lambda rank: rank % 8, 14),
        (lambda rank: min(max(1000 - 16 * (rank % 512 // 8), 0), 16), 30),  # the length of an uneven shard
        (lambda rank: (rank // 512, rank % 8 * (rank >= 1536)), 32),  # the last stage has a sharded vocabulary
        (lambda rank: rank, 2048),
    ],
)
def test_few_runs_tell_all_ranks_apart(differs_by, most_runs):
    run = functools.cache(differs_by)
    assert results_by_rank(run, GRID) == {rank: differs_by(rank) for rank in range(2048)}
    assert run.cache_info().misses <= most_runs


@pytest.mark.parametrize(
    ("ranks", "text"),
    [
        ([5], "5"),
        ([0, 1], "0, 1"),
        (range(7), "0-6"),
        ([0, 4, 5, 6], "0, 4-6"),
        (range(3, 64, 4), "3, 7, ..., 63"),
        ([rank for rank in range(64) if rank % 4 < 3], "0-2, 4-6, 8-10, 12-14, 16-18, 20-22 and 30 more"),
    ],
)
def test_ranks_are_spelt_in_runs(ranks, text):
    assert spelt(ranks) == text


@settings(derandomize=True, database=None)
@given(st.sets(st.integers(0, 11), min_size=1))
def test_the_spelling_names_just_those_ranks(ranks):
    named, words = [], iter(spelt(ranks).split(", "))
    for word in words:
        if word == "...":
            named += range(2 * named[-1] - named[-2], int(next(words)) + 1, named[-1] - named[-2])
        else:
            first, _, last = word.partition("-")
            named += range(int(first), int(last or first) + 1)
    assert named == sorted(ranks)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--world-size", "8"], "needs --without-weights"), (["--without-weights", "cpu", "--world-size", "0"], "range")],
)
def test_a_world_size_that_cannot_be_built_for_is_refused(project, flags, message):
    run = project.run("-m", "magicache", "run", *flags, "--", "true", check=False)
    assert run.returncode == 2 and message in run.stderr
