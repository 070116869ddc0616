"""The arguments of `compile`, checked."""

import difflib
import importlib
import pathlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from magicache.errors import ConfigError

STORED_BACKENDS = ("inductor", "aot_eager", "eager")
_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


@dataclass(frozen=True, repr=False)
class Options:
    """The keywords of `compile` that matter after decorating."""

    backend: str | Callable[..., Any]
    mode: str | None
    options: dict[str, Any]
    dynamic: bool | None
    fullgraph: bool
    dynamic_arg_dims: dict[str, tuple[int, ...]]
    aot: bool | None
    extra_key: str
    tag: str = field(compare=False)  # targets that differ only in name share their compiled code


def require(name: str, value: object, holds: bool, wanted: str) -> None:
    if not holds:
        raise ConfigError(f"magicache.compile: {name} must be {wanted}, not {value!r}")


def checked_options(
    *,
    backend: Any,
    mode: Any,
    options: Any,
    dynamic: Any,
    fullgraph: Any,
    dynamic_arg_dims: Any,
    aot: Any,
    extra_key: Any,
    model_tag: Any,
) -> Options:
    require("backend", backend, isinstance(backend, str) or callable(backend), "a backend's name or a callable")
    if isinstance(backend, str) and backend not in STORED_BACKENDS:
        _require_registered(backend)
    require("mode", mode, mode is None or isinstance(mode, str), "a string")
    require("mode", mode, backend != "inductor" or mode in (None, *_MODES), f"one of {', '.join(_MODES)}")
    is_named = isinstance(options, Mapping) and all(isinstance(name, str) for name in options)
    require("options", options, options is None or is_named, "a dict from option names to values")
    if mode is not None and options is not None:
        raise ConfigError("magicache.compile: give mode or options, not both")
    # Dropping a guard would drop a premise, so all are kept.
    options = {name: value for name, value in (options or {}).items() if name != "guard_filter_fn"}
    if backend == "inductor" and options:
        _require_inductor_options(options)
    for name, value in (("dynamic", dynamic), ("aot", aot)):
        require(name, value, value is None or isinstance(value, bool), "True, False or None")
    require("fullgraph", fullgraph, isinstance(fullgraph, bool), "True or False")
    for name, value in (("extra_key", extra_key), ("model_tag", model_tag)):
        require(name, value, value is None or isinstance(value, str), "a string")
    return Options(
        backend=backend,
        mode=None if mode == "default" else mode,
        options=options,
        dynamic=dynamic,
        fullgraph=fullgraph,
        dynamic_arg_dims=_checked_dims(dynamic_arg_dims),
        aot=aot,
        extra_key=extra_key or "",
        tag=model_tag or "",
    )


def _require_registered(backend: str) -> None:
    import torch._dynamo

    known = torch._dynamo.list_backends(exclude_tags=())
    require("backend", backend, backend in known, f"{', '.join(STORED_BACKENDS)} or another registered backend")


def _require_inductor_options(options: dict[str, Any]) -> None:
    """Importing Inductor's config takes a second, so that is done only for a name that its source lacks."""
    import torch

    source = pathlib.Path(torch.__file__).with_name("_inductor") / "config.py"
    text = source.read_text(encoding="utf-8") if source.exists() else ""
    for given in options:
        name = given.replace("-", "_")
        if not re.search(rf"^\s*{re.escape(name.rpartition('.')[2])}\s*[:=]", text, re.MULTILINE):
            known = importlib.import_module("torch._inductor").list_options()
            if name not in known:
                similar = "".join(f"; did you mean {match!r}?" for match in difflib.get_close_matches(name, known, 1))
                raise ConfigError(f"magicache.compile: options has {given!r}, which Inductor does not know{similar}")


def _checked_dims(given: Any) -> dict[str, tuple[int, ...]]:
    require("dynamic_arg_dims", given, given is None or isinstance(given, Mapping), "a dict such as {'x': 0}")
    checked = {}
    for path, dims in (given or {}).items():
        require("a key of dynamic_arg_dims", path, isinstance(path, str) and all(path.split(".")), "an argument name")
        several = tuple(dims) if isinstance(dims, list | tuple | set | range) else (dims,)
        require(f"dynamic_arg_dims[{path!r}]", dims, all(type(d) is int for d in several), "a dim or a list of dims")
        checked[path] = tuple(sorted(set(several)))
    return dict(sorted(checked.items()))
