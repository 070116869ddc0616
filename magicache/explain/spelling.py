"""Spell Dynamo's expressions and our fingerprints as a user would."""

import re
from typing import Any

from magicache.store.records import spelt_tensor

_DIGEST = re.compile(r" ?#[0-9a-f]{32}")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"L\['_magicache_target'\]\.__self__", "self"),
        (r"L\['_magicache_target'\]", "the compiled function"),
        (r"L\['_magicache_self'\]", "self"),
        (r"L\['(\w+)'\]", r"\1"),
        (r"(?:key_of\(.*?, |recall\()'[0-9a-f]{32}'\)", "<a hidden string>"),
        (r"^G\['(\w+)'\]$", r"global \1"),
        (r"[GB]\['(\w+)'\]", r"\1"),
        (r"module\('([\w.]+)'\)", r"\1"),
        (r"getattr\(torch\.ops, '(\w+)'\)", r"torch.ops.\1"),
        (r"resolve\('([\w.]+)', '([\w.]+)'\)", r"\1.\2"),
        (r"^(?:[\w.]+\.)?environ(?:\._data)?(?:\[|\.get\()b?'([^']+)'[])]$", r"environment variable \1"),
        (r"GIVEN\[(?:'([^']+)'|\"([^\"]+)\")\]|added_rule\('([^']+)'\)", r"\1\2\3"),
        (r"operator\('([\w:]+)'\)", r"custom op \1"),
        (r"device_kernels\('([\w:]+)'\)", r"the kernels of \1"),
        (r"imported\('([\w.]+)'[^()]*\)", r"\1"),
        (r"^file\((.*)\)$", r"the file \1"),
        (r"^print_options\(\)$", "how torch or numpy prints arrays"),
        (r"^locale_settings\(\)$", "the locale"),
        (r"^warning_errors\(\)$", "which warnings are errors"),
        (r"^call_again\(([^,]+?)(?:, (.*))?\)$", r"\1(\2)"),
        (r"\.__dict__\['([^']+)'\]", r".\1"),
        (r"\.(?:_modules|_parameters|_buffers)\['([^']+)'\]", r".\1"),
        (r"^list\(inspect\.get_annotations\((.*)\)\.items\(\)\)$", r"\1's annotations"),
        (r"\.__closure__\[(\d+)\]\.cell_contents", r".<closure variable \1>"),
        (r"\.__defaults__\[(\d+)\]", r".<default argument \1>"),
        (r"\.__kwdefaults__\['(\w+)'\]", r".<default of \1>"),
        (r"list\(dict\.keys\(([^()]+)\)\)", r"list(\1)"),
        (r"\.(size|stride)\(\)\[", r".\1["),
        (r"^type\(([^()]+)\)(?:\.__mro__\[\d+\])?\.(?!__)", r"\1."),  # a class attribute, read through the object
        (r"^type\((.*)\)$", r"\1's type"),
        (r"^self\.(\d+)\b", r"self[\1]"),
        (r"^self\.", ""),
    )
]
# The calls that repeat a read of untraced code. They nest, so the innermost is spelt first.
_LOOKUPS = [
    (
        re.compile(rf"\b{function}\(((?:(?!(?:attribute|item|definition|outcome)\()[^(),]|\([^()]*\))*?){rest}"),
        replacement,
    )
    for function, rest, replacement in (
        ("attribute", r", '(\w+)'\)", r"\1.\2"),
        ("item", r", ((?:[^()]|\([^()]*\))*)\)", r"\1[\2]"),
        ("definition", r"\)\.parts\[\d+\]", r"\1.<code in it>"),
        ("definition", r"\)(?!\.parts)", r"\1"),
        ("outcome", r"(?:, ((?:[^()]|\([^()]*\))*))?\)", r"\1(\2)"),
    )
]


def readable(expression: str) -> str:
    """Spell a source as a user would: `L['self']._modules['norm']._parameters['weight']` becomes `norm.weight`."""
    before = ""
    while expression != before:
        before = expression
        for pattern, replacement in _LOOKUPS:
            expression = pattern.sub(replacement, expression)
    for pattern, replacement in _REWRITES:
        expression = pattern.sub(replacement, expression)
    return expression


def short_name(qualified: str) -> str:
    return qualified.replace("<locals>.", "").removeprefix("__main__.")


def without_digests(value: object) -> str:
    return _DIGEST.sub("", str(value))


def with_short_digests(value: object) -> str:
    return re.sub(r"\b([0-9a-f]{8})[0-9a-f]{24,32}\b", r"\1", str(value))


def extent(size: int | None) -> str:
    """Spell one size, where None stands for a dynamic one."""
    return "dynamic" if size is None else str(size)


def dims(sizes: list[int | None]) -> str:
    return f"[{', '.join(map(extent, sizes))}]"


def split_layout(layout: str) -> tuple[str, str]:
    """Split the text of a layout into the tensor's placements and its mesh."""
    placements, _, mesh = layout.partition(" on ")
    return placements.replace("(dim=", "("), mesh


def signature(tensor: dict[str, Any]) -> str:
    """Spell a tensor's dtype, sizes and device, as in `float32[dynamic, 4] on cuda:0`."""
    text = spelt_tensor(tensor)
    return text if tensor.get("device") in (None, "cpu") else f"{text} on {tensor['device']}"
