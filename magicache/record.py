"""A frozen dataclass that takes no time to define. Each real one takes most of a millisecond, at every start."""

from __future__ import annotations

from dataclasses import MISSING, Field, field
from typing import Any, ClassVar, Self, dataclass_transform


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Record:
    """A base class whose annotated names are its fields. Defaults may be plain, or made with `dataclasses.field`."""

    __match_args__: ClassVar[tuple[str, ...]]
    _special: ClassVar[dict[str, Field[Any]]]

    def __init_subclass__(cls) -> None:
        cls.__match_args__ = tuple(cls.__annotations__)  # type: ignore[misc]
        cls._special = {name: value for name, value in vars(cls).items() if isinstance(value, Field)}

    def __init__(self, *values: object, **named: object) -> None:
        names = self.__match_args__
        rest = [named.pop(name) if name in named else self._default(name) for name in names[len(values) :]]
        if named or len(values) > len(names):
            raise TypeError(f"{type(self).__name__} takes each of {', '.join(names)} once, and nothing else")
        vars(self).update(zip(names, (*values, *rest), strict=True))

    @classmethod
    def _default(cls, name: str) -> object:
        default = vars(cls).get(name, MISSING)
        if isinstance(default, Field):
            default = default.default if default.default_factory is MISSING else default.default_factory()
        if default is MISSING:
            raise TypeError(f"{cls.__name__} needs the field {name!r}")
        return default

    def replace(self, **changes: object) -> Self:
        return type(self)(**vars(self) | changes)

    def _with(self, trait: str) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if getattr(self._special.get(name), trait, True)}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._with("compare") == other._with("compare")

    def __hash__(self) -> int:
        return hash(frozenset(self._with("compare").items()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self._with('repr').items())})"

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a {type(self).__name__} cannot be changed; use replace({name}=...)")
