"""Build for a whole job on one machine, by running its command as each rank that differs from the others."""

import collections
import os
import pathlib
import tempfile
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import click

from magicache.cli import ranks
from magicache.cli.launch import Outcome, launch
from magicache.config import FAKE_JOB_VARIABLE, Settings
from magicache.errors import plain
from magicache.store import counters, open_store
from magicache.store.records import public_id_of

MAX_WORLD_SIZE = 1 << 20


class Used(NamedTuple):
    """A variant that a rank has loaded or stored."""

    tag: str
    id: str  # its public one


class _RankFailedError(Exception):
    """The command failed or was stopped, which ends the build."""


class JobBuild:
    """Runs a command as one rank at a time, on a fake process group."""

    def __init__(self, command: Sequence[str], environ: Mapping[str, str], world_size: int, settings: Settings) -> None:
        self._command, self._environ, self._world_size = command, environ, world_size
        self._store = open_store(settings)
        self._outcomes: dict[int, Outcome] = {}  # by rank, in the order in which they ran
        self._used: dict[int, frozenset[Used]] = {}
        self._groups: list[list[int]] = []  # that rank 0 is in

    def run(self) -> Outcome:
        """Build for all ranks, say which ranks each variant serves, and return the outcome of all runs together."""
        try:
            self._used_by(0)
            if not self._groups:
                _say("the command made no process group, so no other rank is run")
            else:
                self._report(ranks.results_by_rank(self._used_by, ranks.dims_of(self._groups, self._world_size)))
        except _RankFailedError:
            _say(f"the command failed as rank {[*self._outcomes][-1]}, so the build is not complete")
        outcomes = list(self._outcomes.values())
        counts = counters.total(outcome.counts for outcome in outcomes)
        events = [event for outcome in outcomes for event in outcome.events]
        seconds = sum(outcome.seconds for outcome in outcomes)
        code = outcomes[-1].code or int(outcomes[-1].signalled)
        return Outcome(code, seconds, counts, events, outcomes[-1].signalled)

    def _used_by(self, rank: int) -> frozenset[Used]:
        """Return the whole frames that a rank uses, and run it if that is not known yet."""
        if rank not in self._used:
            _say(f"running as rank {rank} of {self._world_size}")
            outcome = self._outcomes[rank] = self._launch(rank)
            if outcome.code or outcome.signalled:
                raise _RankFailedError
            events = (event for event in outcome.events if event.kind in ("hit", "miss") and event.variant)
            whole = (event for event in events if event.kind == "hit" or self._is_whole(event.key, event.variant))
            self._used[rank] = frozenset(Used(event.tag, public_id_of(event.key, event.variant)) for event in whole)
        return self._used[rank]

    def _is_whole(self, key: str, variant_id: str) -> bool:
        """Say whether a variant is stored whole. Later ranks report no use of one that is traced at each start."""
        variant = next(self._store.variants(key, lambda ids, last_uses: ([[variant_id]], [])), None)
        return variant is None or variant.kind != "jit"

    def _launch(self, rank: int) -> Outcome:
        with tempfile.TemporaryDirectory(prefix="magicache-job-") as folder:
            groups = pathlib.Path(folder, "groups")
            groups.touch()
            ours = {FAKE_JOB_VARIABLE: os.fspath(groups), "MAGI_COMPILE_AOT": "1"}
            outcome = launch(self._command, {**self._environ, **self._variables_of(rank), **ours})
            if rank == 0:
                self._groups = [[*map(int, line.split())] for line in groups.read_text().splitlines()]
        return outcome

    def _variables_of(self, rank: int) -> dict[str, str]:
        """Return what torchrun would tell a rank. If the command is torchrun, that goes on to set the local ones."""
        local = {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "GROUP_RANK": str(rank)}
        nowhere = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
        return {"RANK": str(rank), "WORLD_SIZE": str(self._world_size)} | local | nowhere

    def _report(self, used_by_rank: dict[int, frozenset[Used]]) -> None:
        served: dict[Used, list[int]] = collections.defaultdict(list)
        for rank, used in sorted(used_by_rank.items()):
            for variant in sorted(used):
                served[variant].append(rank)
        if len(self._used) < self._world_size:
            _say(f"ran ranks {ranks.spelt(self._used)}; each other rank is taken to be like those around it")
        for variant, members in served.items():
            noun = "rank" if len(members) == 1 else "ranks"
            _say(f"{variant.id[:8]} of {variant.tag} serves {noun} {ranks.spelt(members)}")


def _say(text: str) -> None:
    click.echo(f"magicache: {plain(text)}", err=True)
