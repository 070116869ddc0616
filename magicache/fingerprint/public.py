"""Tell which strings are public: those that the program's source or torch spells out. See Note [Hidden text]."""

from __future__ import annotations

import ast
import functools
import linecache
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from magicache.cpython.names import codes_in
from magicache.fingerprint.hidden import Texts
from magicache.state.owners import Owner, owner_of_file
from magicache.state.source_layout import FILES_WITH_OPTIONS

LONGEST_SHORT_TEXT = 24  # a longer string in a file of the user's may be a key, unless the traced code itself has it
_LONGEST_NUMBER = 3  # digits, as in the name of a layer. A longer number may be a PIN
SHORTEST_TO_FIND = 4  # a shorter secret is found by chance in other strings
_PIECE = 6  # a string that shares so many characters in a row with a secret counts as made from it
_QUOTED = re.compile(r"""(?="([^"\n]*)"|'([^'\n]*)')""")
_LITERAL = re.compile(r"""(?:\bb)?(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")
_NAME, _WORD = re.compile(r"\w+"), re.compile(r"[^\W\d_]+|\d+")
HASHED_TEXT = re.compile(r"text #([0-9a-f]{32})")  # as `describe` spells a string


class PublicText:
    """The text of some code, of the files that it is in, and of the script."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._codes: dict[int, types.CodeType] = {}
        self._files = {*FILES_WITH_OPTIONS}
        self.add_module(sys.modules.get("__main__"))

    def add_code(self, code: types.CodeType) -> None:
        if id(code) in self._codes:
            return
        self._codes[id(code)] = code
        self._files.add(code.co_filename)
        for inner in codes_in(code):
            self._names.update(strings_in(inner.co_consts))
            self._names.update(inner.co_names, inner.co_varnames, inner.co_cellvars, inner.co_freevars)
            self._names.update((inner.co_name, inner.co_qualname))

    def add_class(self, cls: type) -> None:
        for base in cls.__mro__:
            self._names.update((base.__name__, base.__qualname__, type.__repr__(base)))
            self.add_module(sys.modules.get(base.__module__))

    def add_module(self, module: object) -> None:
        if isinstance(path := getattr(module, "__dict__", {}).get("__file__"), str) and path.endswith(".py"):
            self._files.add(path)

    def add_names(self, names: Iterable[object]) -> None:
        self._names.update(name for name in names if type(name) is str)

    def has(self, text: str) -> bool:
        """Say whether a string is public, so that it may be stored as text."""
        is_small_number = text.isdigit() and len(text) <= _LONGEST_NUMBER
        if not text or is_small_number or text in self._names or text in self._files or text in sys.modules:
            return True
        return any(text in _source(path) and text in _spelled_in(path) for path in self._files)

    def is_in_code(self, text: str) -> bool:
        """Say whether a string is a name or a constant of the code itself, and not only somewhere in its files."""
        return text in self._names

    def has_each_word_of(self, text: str) -> bool:
        """Say whether it is put together from public words and small numbers, as `layers.3.self_attn` is."""
        return all(self._has_word(word) for word in _WORD.findall(text))

    def _has_word(self, word: str) -> bool:
        if self.has(word) or any(word.lower() in _words_in(path) for path in self._files):
            return True
        return any(word in _WORD.findall(name) for name in self._names if word in name)

    def legend(self, data: object, texts: Texts) -> dict[str, str]:
        """Return, by hash, the public strings among `texts` whose hashes are in this JSON data."""
        found = {hashed: texts.get(hashed) for hashed in set(HASHED_TEXT.findall(str(data)))}
        return {hashed: text for hashed, text in found.items() if isinstance(text, str) and self.has(text)}

    def all_texts(self) -> Texts:
        """Return the names and strings that have been collected, so that each can be found by its hash."""
        return Texts(self._names.union(*map(_spelled_in, self._files), [""]))


def without_secrets(expression: str, replace: Callable[[str], str | None]) -> str:
    """Return a Python expression with each string literal replaced, unless `replace` gives None for its text."""

    def replaced(literal: re.Match[str]) -> str:
        text = ast.literal_eval(literal[0]) if "\\" in literal[0] else literal[0][1:-1]
        return replace(text) or literal[0]

    return _LITERAL.sub(lambda found: found[0] if found[0][0] == "b" else replaced(found), expression)


def is_made_from(text: str, secrets: Iterable[str]) -> bool:
    """Say whether a string shares a piece with one of the secrets, in whatever case."""
    text = text.lower()
    for secret in map(str.lower, secrets):
        size = min(len(secret), _PIECE)
        starts = range(len(secret) - size + 1) if size >= SHORTEST_TO_FIND else ()
        if any(secret[start : start + size] in text for start in starts):
            return True
    return False


def revealed(data: Any, legend: Mapping[str, object]) -> Any:
    """Return JSON data with the text in place of each hash that the legend has."""
    if isinstance(data, str):
        return HASHED_TEXT.sub(lambda found: repr(legend[found[1]]) if found[1] in legend else found[0], data)
    if isinstance(data, dict):
        return {revealed(name, legend): revealed(item, legend) for name, item in data.items()}
    return [revealed(item, legend) for item in data] if isinstance(data, list | tuple) else data


def strings_in(values: Iterable[object]) -> Iterator[str]:
    """Yield the strings among these values, and in the tuples and sets among them. Bytes are decoded."""
    for value in values:
        if issubclass(type(value), str):
            yield str.__str__(value)  # type: ignore[arg-type]
        elif type(value) is bytes:
            yield value.decode(errors="surrogateescape")
        elif issubclass(type(value), tuple | frozenset | set):
            yield from strings_in(value)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=512)
def _source(path: str) -> str:
    return "".join(linecache.getlines(path))


@functools.lru_cache(maxsize=512)
def _spelled_in(path: str) -> frozenset[str]:
    """Return the names and the quoted strings in a source file."""
    source = _source(path)
    quoted = {double or single for double, single in _QUOTED.findall(source)}
    found = quoted.union(_NAME.findall(source))
    is_users = owner_of_file(path) is Owner.USER
    return frozenset(text for text in found if len(text) <= LONGEST_SHORT_TEXT or not is_users)


@functools.lru_cache(maxsize=512)
def _words_in(path: str) -> frozenset[str]:
    return frozenset(word.lower() for text in _spelled_in(path) for word in _WORD.findall(text) if not word.isdigit())
