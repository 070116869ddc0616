"""Check the arguments of `compile`."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Mapping
from typing import Any

from magicache.config import STORED_BACKENDS, Options
from magicache.errors import ConfigError
from magicache.runtime.unsupported import MISSING_NAME

_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def require(name: str, value: object, holds: bool, wanted: str) -> None:
    """Raise a ConfigError that says what the argument `name` must be, unless the condition `holds`."""
    if not holds:
        raise ConfigError(f"magicache.compile: {name} must be {wanted}, not {value!r}")


def checked_options(
    backend: Any = "inductor",
    mode: Any = None,
    options: Any = None,
    dynamic: Any = None,
    fullgraph: Any = False,
    dynamic_arg_dims: Any = None,
    aot: Any = None,
    extra_key: Any = None,
    model_tag: Any = None,
    split_blocks: Any = None,
    name: Any = None,
    recompile_limit: Any = None,
) -> Options:
    """Return the keywords of `compile` as Options. Raise ConfigError if one of them is wrong."""
    require("backend", backend, isinstance(backend, str) or callable(backend), "a backend's name or a callable")
    require("mode", mode, mode is None or isinstance(mode, str), "a string")
    require("mode", mode, backend != "inductor" or mode in (None, *_MODES), f"one of {', '.join(_MODES)}")
    is_named = isinstance(options, Mapping) and all(isinstance(name, str) for name in options)
    require("options", options, options is None or is_named, "a dict from option names to values")
    if mode is not None and options is not None:
        raise ConfigError("magicache.compile: give mode or options, not both")
    options = dict(options or {})
    guard_filter = options.pop("guard_filter_fn", None)
    require("guard_filter_fn", guard_filter, guard_filter is None or callable(guard_filter), "a callable")
    require("recompile_limit", recompile_limit, recompile_limit is None or type(recompile_limit) is int, "an integer")
    with contextlib.suppress(*MISSING_NAME):  # if torch lacks a name for this, it checks them when it compiles
        _check_known_to_torch(backend, options)
    for keyword, value in (("dynamic", dynamic), ("aot", aot), ("split_blocks", split_blocks)):
        require(keyword, value, value is None or isinstance(value, bool), "True, False or None")
    require("fullgraph", fullgraph, isinstance(fullgraph, bool), "True or False")
    for keyword, value in (("extra_key", extra_key), ("model_tag", model_tag), ("name", name)):
        require(keyword, value, value is None or isinstance(value, str), "a string")
    mode = None if mode == "default" else mode
    dims = _checked_dims(dynamic_arg_dims)
    ours = (dims, aot, extra_key or "", model_tag or name or "", split_blocks)
    return Options(backend, mode, options, dynamic, fullgraph, *ours, name, recompile_limit, guard_filter)


def _check_known_to_torch(backend: object, options: Mapping[str, object]) -> None:
    from magicache.state import settings

    if isinstance(backend, str) and backend not in STORED_BACKENDS:
        wanted = f"{', '.join(STORED_BACKENDS)} or another registered backend"
        require("backend", backend, backend in settings.registered_backends(), wanted)
    if backend == "inductor":
        for given in options:
            if not settings.is_inductor_option(name := given.replace("-", "_")):
                similar = difflib.get_close_matches(name, settings.inductor_options(), 1)
                hint = f"; did you mean {similar[0]!r}?" if similar else ""
                raise ConfigError(f"magicache.compile: options has {given!r}, which Inductor does not know{hint}")


def _checked_dims(given: Any) -> dict[str, tuple[int, ...]]:
    require("dynamic_arg_dims", given, given is None or isinstance(given, Mapping), "a dict such as {'x': 0}")
    checked = {}
    for path, dims in (given or {}).items():
        require("a key of dynamic_arg_dims", path, isinstance(path, str) and all(path.split(".")), "an argument name")
        several = tuple(dims) if isinstance(dims, list | tuple | set | range) else (dims,)
        require(f"dynamic_arg_dims[{path!r}]", dims, all(type(d) is int for d in several), "a dim or a list of dims")
        checked[path] = tuple(sorted(set(several)))
    return dict(sorted(checked.items()))
