"""Read the numbers of each step from what a trainer printed."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from magicache.errors import MagicacheError

_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]")
_RANK = re.compile(r"\[(?:rank|default)[ :=]*(\d+)\]", re.IGNORECASE)
_SEPARATOR = r"""['"]?\s*[:=]\s*['"]?"""
_VALUE = r"(?:tensor\(\[?)?([-+]?(?:(?:nan|inf(?:inity)?)\b|[.\d](?:[\w.+-]|,(?=\d))*))"
_STEP = re.compile(rf"(?<![a-z/])(?<!per )(?<!per_)step(?:{_SEPARATOR}|\s+)(\d+(?:,\d{{3}})*)", re.IGNORECASE)
# Lightning's progress bar, which is drawn several times for a step, and Hugging Face's dict, which has no step.
_LIGHTNING_BAR = re.compile(rf"Epoch (\d+)\b.*?\s(\d+)/(\d+)\s.*?\b(?:train[_/])?loss(?:_step)?{_SEPARATOR}{_VALUE}")
_TRAINER_DICT = re.compile(r"""\{['"]loss['"]: [^{}]*['"]epoch['"]: """)
# A word that is joined to a metric's name makes it another metric, as in `z-loss` and `val/loss`. A word that only
# stands before the name may do so, as in `aux loss`, or may not, as in `lm loss`.
_NAME_START = r"(?<!\w)(?<!\w[-/.])(?:train(?:ing)?[-/. ]|(?P<qualifier>[a-z]\w*) )?"
_METRICS = {
    metric: re.compile(rf"{_NAME_START}{name}(?:{_SEPARATOR}|\s+){_VALUE}", re.IGNORECASE)
    for metric, name in (("loss", "loss"), ("grad_norm", "grad[_ ]norm"))
}


class Point(NamedTuple):
    step: int
    rank: int  # -1 where the line does not say
    repeat: int  # of a step that is printed more than once

    def __str__(self) -> str:
        return f"step {self.step}" + (f" of rank {self.rank}" if self.rank >= 0 else "")


Steps = dict[Point, dict[str, float]]


def read_steps(output: str, pattern: re.Pattern[str] | None) -> Steps:
    """Return the metrics of each step, in order of steps. Raises MagicacheError for a line that is unclear."""
    by_rank: dict[int, dict[int, list[dict[str, float]]]] = defaultdict(dict)
    for line in _ESCAPES.sub("", output).splitlines():
        prefix = _RANK.search(line)
        for found in _read_by_pattern(line, pattern) if pattern else _read_known_forms(line):
            rank_text = found.pop("rank", prefix[1] if prefix else "-1")
            of_rank = by_rank[int(_parse_number("rank", rank_text, line))]
            step_text = found.pop("step", str(len(of_rank) + 1))
            step = int(_parse_number("step", step_text.replace(",", ""), line))
            if not found:
                continue
            repeats = of_rank.setdefault(step, [])
            if not pattern and _LIGHTNING_BAR.search(line):
                repeats.clear()
            repeats.append({name: _parse_number(name, text, line) for name, text in found.items()})
    steps: Steps = {}
    for rank, of_rank in by_rank.items():
        for step, repeats in of_rank.items():
            # Ranks without a prefix print in any order, so a step's repeats are matched by size.
            repeats.sort(key=lambda values: (-len(values), *values.values()))
            steps |= {Point(step, rank, repeat): values for repeat, values in enumerate(repeats)}
    return dict(sorted(steps.items()))


def _read_by_pattern(line: str, pattern: re.Pattern[str]) -> Iterator[dict[str, str]]:
    for match in pattern.finditer(line):
        yield {name: text for name, text in match.groupdict().items() if text is not None}


def _read_known_forms(line: str) -> Iterator[dict[str, str]]:
    """Yield the step and the metrics, as text, that a line has in any of the forms that we know."""
    if bar := _LIGHTNING_BAR.search(line):
        epoch, done, per_epoch = map(int, bar.groups()[:3])
        if done:
            yield {"step": str(epoch * per_epoch + done), "loss": bar[4]}
        return
    if dicts := [text for text in _TRAINER_DICT.findall(line) if not _STEP.search(text)]:
        yield from map(_metrics_in, dicts)
        return
    steps = list(_STEP.finditer(line))  # several where ranks wrote over each other's line ends
    starts = [0, *(step.start() for step in steps[1:]), len(line)]
    for step, (start, end) in zip(steps, pairwise(starts), strict=False):
        if found := _metrics_in(line[start:end]):
            yield {"step": step[1], **found}


def _metrics_in(text: str) -> dict[str, str]:
    """Find each metric's value. A name that stands alone wins over one that follows another word."""
    found = {}
    for metric, pattern in _METRICS.items():
        matches = pattern.findall(text)
        unqualified = [value for qualifier, value in matches if not qualifier]
        if unqualified:
            found[metric] = unqualified[0]
        elif len(matches) == 1:
            found[metric] = matches[0][1]
        elif matches:
            raise MagicacheError(f"the line {text.strip()!r} has more than one {metric}; choose with --pattern")
    return found


def _parse_number(name: str, text: str, line: str) -> float:
    text = text.strip().rstrip(".")
    if re.fullmatch(r"[-+]?\d{1,3}(,\d{3})+\.\d+", text):
        text = text.replace(",", "")
    try:
        return float(int(text) if name in ("step", "rank") else text)
    except ValueError:
        raise MagicacheError(f"its {name} {text!r} is not a plain number, in the line {line.strip()!r}") from None
