"""Read the numbers of each step from what a trainer printed."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from magicache.errors import MagicacheError

_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]")
_RANK = re.compile(r"\[(?:rank|default)[ :=]*(\d+)\]", re.IGNORECASE)
_SEPARATOR = r"""['"]?\s*[:=]\s*['"]?"""
_VALUE = r"(?:tensor\(\[?)?([-+]?(?:nan|inf|[.\d](?:[\w.+-]|,(?=\d))*))"
_STEP = re.compile(rf"(?<![a-z/])(?<!per )(?<!per_)step(?:{_SEPARATOR}|\s+)(\d+(?:,\d{{3}})*)", re.IGNORECASE)
# Lightning's progress bar, which is drawn several times for a step, and Hugging Face's dict, which has no step.
_BAR = re.compile(rf"Epoch (\d+)\b.*?\s(\d+)/(\d+)\s.*?\b(?:train[_/])?loss(?:_step)?{_SEPARATOR}{_VALUE}")
_DICT = re.compile(r"""\{['"]loss['"]: .*['"]epoch['"]: """)
_METRICS = {
    "loss": re.compile(rf"\bloss(?:{_SEPARATOR}|\s+){_VALUE}", re.IGNORECASE),
    "grad_norm": re.compile(rf"\bgrad[_ ]norm(?:{_SEPARATOR}|\s+){_VALUE}", re.IGNORECASE),
}


class Point(NamedTuple):
    step: int
    rank: int  # -1 where the line does not say
    repeat: int  # of a step that is printed more than once

    def __str__(self) -> str:
        return f"step {self.step}" + (f" of rank {self.rank}" if self.rank >= 0 else "")


Steps = dict[Point, dict[str, float]]


def read_steps(output: str, pattern: re.Pattern[str] | None) -> Steps:
    """In order of steps. Raises MagicacheError for a value that is not a number."""
    seen: dict[tuple[int, int], list[dict[str, float]]] = defaultdict(list)
    for line in _ESCAPES.sub("", output).splitlines():
        prefix = _RANK.search(line)
        for found in _by_pattern(line, pattern) if pattern else _by_default(line):
            rank = int(_number("rank", found.pop("rank", prefix[1] if prefix else "-1"), line))
            if "step" in found:
                step = int(_number("step", found.pop("step").replace(",", ""), line))
            else:
                step = 1 + sum(other == rank for _, other in seen)
            if found and not pattern and _BAR.search(line):
                seen[step, rank].clear()
            if found:
                seen[step, rank].append({name: _number(name, text, line) for name, text in found.items()})
    # Ranks without a prefix print in any order, so a step's repeats are matched by size.
    return {
        Point(step, rank, repeat): values
        for (step, rank), repeats in sorted(seen.items())
        for repeat, values in enumerate(sorted(repeats, key=lambda values: (-len(values), *values.values())))
    }


def _by_pattern(line: str, pattern: re.Pattern[str]) -> Iterator[dict[str, str]]:
    for match in pattern.finditer(line):
        yield {name: text for name, text in match.groupdict().items() if text is not None}


def _by_default(line: str) -> Iterator[dict[str, str]]:
    if bar := _BAR.search(line):
        yield {"step": str(int(bar[1]) * int(bar[3]) + int(bar[2])), "loss": bar[4]} if int(bar[2]) else {}
        return
    if (logged := _DICT.search(line)) and not _STEP.search(logged[0]):
        yield {name: match[1] for name, metric in _METRICS.items() if (match := metric.search(logged[0]))}
        return
    steps = list(_STEP.finditer(line))  # several where ranks wrote over each other's line ends
    for position, step in enumerate(steps):
        end = steps[position + 1].start() if position + 1 < len(steps) else len(line)
        part = line[step.start() if position else 0 : end]
        found = {name: match[1] for name, metric in _METRICS.items() if (match := metric.search(part))}
        if found:
            yield {"step": step[1], **found}


def _number(name: str, text: str, line: str) -> float:
    text = text.strip().rstrip(".")
    if re.fullmatch(r"[-+]?\d{1,3}(,\d{3})+\.\d+", text):
        text = text.replace(",", "")
    try:
        return float(int(text) if name in ("step", "rank") else text)
    except ValueError:
        raise MagicacheError(f"its {name} {text!r} is not a plain number, in the line {line.strip()!r}") from None
