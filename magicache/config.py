"""Settings, read from the environment as people type them, and the options of one `compile` call."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import field
from typing import Any, Literal, Self

from magicache.errors import ConfigError, log, warn_once
from magicache.policy import Policy
from magicache.record import Record

Mode = Literal["readwrite", "readonly", "refresh", "audit", "off", "eager"]

# The oldest and the newest release of torch under which whole frames are stored.
TESTED_TORCH = ((2, 11), (2, 16))
# `magicache run --without-weights` sets this to the device. It is no setting, since it makes all results meaningless.
WITHOUT_WEIGHTS_VARIABLE = "_MAGICACHE_WITHOUT_WEIGHTS"
# Set by `magicache run --warm-up`, for processes that build their recorded calls once their script has ended.
WARM_UP_VARIABLE = "_MAGICACHE_WARM_UP"
# Set for a process that stands for one rank of a job, to the file in which it lists its process groups.
FAKE_JOB_VARIABLE = "_MAGICACHE_FAKE_JOB"
STORED_BACKENDS = ("inductor", "aot_eager", "eager")

_YES = ("1", "true", "yes", "on", "y", "t", "enable", "enabled")
_NO = ("0", "false", "no", "off", "n", "f", "disable", "disabled")
_MIN_KEY_BYTES = 16
_URL = re.compile(r"[a-zA-Z][\w+.-]+://")
_PREFIXES = ("MAGICACHE_", "MAGICCACHE_", "MAGI_CACHE_", "MAGIC_CACHE_")  # ours, and its likely misspellings
_KUBERNETES_SERVICE_VARIABLE = r"_(SERVICE_(HOST|PORT.*)|PORT(_\d+_(TCP|UDP|SCTP).*)?)$"
# URL scheme -> our extra for it; and extra -> its packages, the client first
_REMOTES = {"redis": "redis", "rediss": "redis", "s3": "s3", "gs": "s3", "az": "s3", "file": ""}
_PACKAGES = {"redis": "redis", "s3": "obstore boto3 'google-auth[requests]'"}


def _default_dir() -> str:
    import platformdirs

    with contextlib.suppress(RuntimeError, KeyError):  # a container's user may have no home
        if os.path.isabs(path := platformdirs.user_cache_dir("magicache", appauthor=False)):
            return path
    return os.path.join(os.environ.get("TMPDIR") or "/tmp", f"magicache-{os.geteuid()}")


class Settings(Record):
    """Every setting; docs/settings.md describes them."""

    aot: bool = False
    dir: str = field(default_factory=_default_dir)
    mode: Mode = "readwrite"
    on_miss: Literal["compile", "error", "strict", "eager", "background"] = "compile"
    cpu: str = ""
    direct_load: bool = True
    split_blocks: bool = False
    record_calls: bool = True
    max_size: int = 10 * 10**9
    lock_timeout: float = 600.0
    background_timeout: float = 3600.0
    trust: bool = False
    signing_keys: tuple[bytes, ...] = field(default=(), repr=False)  # the first signs, all verify
    remote: str = field(default="", repr=False)  # may hold a password
    remote_mode: Literal["", "readwrite", "readonly"] = ""  # if it is not given, it follows `mode`
    remote_timeout: float = 2.0
    lease_time: float = 30.0
    instance_credentials: bool = False

    @classmethod
    def from_environment(cls, environ: Mapping[str, str] | None = None) -> Self:
        """Read the settings, and apply MAGICACHE_LOG. Raises ConfigError for a value that makes no sense."""
        given = _given(os.environ if environ is None else environ)
        if "MAGICACHE_SIGNING_KEY" in given and "MAGICACHE_SIGNING_KEY_FILE" in given:
            raise ConfigError("MAGICACHE_SIGNING_KEY and MAGICACHE_SIGNING_KEY_FILE are both set; set only one")
        values = {_SETTINGS[name][0]: _read(name, text) for name, text in given.items()}
        if "log" in values:
            log.setLevel(values.pop("log"))
        settings = cls(**values)
        policy = Policy.of(settings)
        if policy.compiles_elsewhere and (policy.audits or not (policy.may_write and policy.may_reuse)):
            why = f"which has to store and then load; MAGICACHE_MODE={settings.mode} prevents that"
            raise ConfigError(f"{policy.on_miss}, {why}")
        if settings.remote and policy.is_cached:
            _check_remote(settings)
        return settings


class Options(Record):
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
    split_blocks: bool | None = None
    name: str | None = None
    recompile_limit: int | None = None
    guard_filter: Callable[..., Any] | None = None  # `guard_filter_fn`, which torch takes among the options


def is_tested(torch_version: str) -> bool:
    """Say whether whole frames are stored under this release of torch."""
    release = tuple(map(int, re.findall(r"\d+", torch_version)[:2]))
    return TESTED_TORCH[0] <= release <= TESTED_TORCH[1]


def variables() -> dict[str, str]:
    """Return the name of each variable, and the field of Settings that it sets."""
    return {name: field_name for name, (field_name, _) in _SETTINGS.items()}


def review(environ: Mapping[str, str]) -> dict[str, Any]:
    """Return each variable that is set, with its value or with the ConfigError that it causes."""
    found = {}
    for name, text in _given(environ).items():
        try:
            found[name] = _read(name, text)
        except ConfigError as error:
            found[name] = error
    return found


def _given(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the text of each setting that is set, and warn of variables that only look like settings."""
    given = {}
    for name in environ:
        if name in _SETTINGS:
            text = environ[name].strip()
            if len(text) >= 2 and text[0] == text[-1] and text[0] in "'\"":  # env files keep their quotes
                text = text[1:-1].strip()
            if text:
                given[name] = text
        elif name.upper().startswith(_PREFIXES) and not re.search(_KUBERNETES_SERVICE_VARIABLE, name):
            _warn_unknown(name)
    return given


def _warn_unknown(name: str) -> None:
    import difflib

    by_ending = {known.removeprefix("MAGICACHE_").removeprefix("MAGI_COMPILE_"): known for known in _SETTINGS}
    ending = name.upper().partition("CACHE_")[2]
    close = difflib.get_close_matches(ending, by_ending, n=1)
    hint = f"; did you mean {by_ending[close[0]]}?" if close else ""
    warn_once(f"{name} is not a setting and has no effect{hint}")


def _read(name: str, text: str) -> Any:
    try:
        return _SETTINGS[name][1](text)
    except ValueError as accepted:
        secret = name == "MAGICACHE_REMOTE" or name.startswith("MAGICACHE_SIGNING_KEY") or _URL.match(text)
        shown = name if secret else f"{name}={text!r}"
        raise ConfigError(f"{shown} is not valid: expected {accepted}") from None


def _check_remote(settings: Settings) -> None:
    import importlib.util

    if not (settings.signing_keys or settings.trust):
        raise ConfigError(
            "MAGICACHE_REMOTE holds code that this process would run: set MAGICACHE_SIGNING_KEY, "
            "or MAGICACHE_TRUST=1 if you trust everyone who can write to it"
        )
    extra = _REMOTES[settings.remote.partition(":")[0]]
    if extra and importlib.util.find_spec(_PACKAGES[extra].split()[0]) is None:
        raise ConfigError(f"MAGICACHE_REMOTE needs the extra `{extra}`: pip install {_PACKAGES[extra]}")


# Each parser raises a ValueError that says what it accepts.


def _flag(text: str) -> bool:
    if text.lower() not in _YES + _NO:
        raise ValueError("1, true, yes or on; or 0, false, no or off")
    return text.lower() in _YES


def _one_of(*choices: str, **aliases: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        word = re.sub(r"[-_ ]", "", text.lower())
        word = aliases.get(word, word)
        if word not in choices:
            raise ValueError("one of " + ", ".join(choices))
        return word

    return parse


def _level(text: str) -> str:
    return _one_of("debug", "info", "warning", "error", "critical", warn="warning", off="critical")(text).upper()


def _cpu(text: str) -> str:
    if not (match := re.fullmatch(r"native|(?:x86[-_]64[-_ ]?)?v([23])", text.lower())):
        raise ValueError("native, x86-64-v2 or x86-64-v3")
    return f"x86-64-v{match[1]}" if match[1] else ""


def _path(text: str) -> str:
    path = os.path.expanduser(os.path.expandvars(text))
    if not os.path.exists(path):
        names = re.findall(r"\$[{(]?(\w+)", text)
        if unset := [name for name in names if not os.environ.get(name) or f"$({name})" in path]:
            raise ValueError(f"a path whose variables are set, and {unset[0]} is not")
        if path.startswith("~"):
            raise ValueError("a path without ~, as that home folder is not known")
    return os.path.abspath(path)


def _folder(text: str) -> str:
    if _URL.match(os.path.expandvars(text)):
        raise ValueError("a folder on this machine, not a URL; a shared store goes into MAGICACHE_REMOTE")
    return _path(text)


def parse_size(text: str) -> int:
    """Return the number of bytes in a size such as `10GB`, `10 GiB`, `1.5g` or `4096`."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?(?:b|bytes?)?", text.lower().replace("_", ""))
    if match:
        base = 1024 if match[3] else 1000
        exponent = " kmgt".index(match[2] or " ")
        size = int(float(match[1]) * base**exponent)
        if size > 0:
            return size
    raise ValueError("a size above zero, such as 10GB, 1.5 GiB or 500MB")


def parse_duration(text: str) -> float:
    """Return the number of seconds in a time such as `30`, `1.5s`, `500 ms`, `10min`, `2h` or `7 days`."""
    units = {"ms": 0.001, "": 1, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
    units |= {"h": 3600, "hr": 3600, "hour": 3600, "d": 86400, "day": 86400, "w": 604800, "week": 604800}
    match = re.fullmatch(r"(\d{1,9}(?:\.\d*)?|\.\d+)\s*([a-z]*)", text.lower())
    if match:
        unit = units.get(match[2]) or units.get(match[2].removesuffix("s"))
        if unit and float(match[1]) > 0:
            return float(match[1]) * unit
    raise ValueError("a time above zero, such as 30s, 500ms or 10min")


def _keys(text: str) -> tuple[bytes, ...]:
    keys = tuple(os.fsencode(key) for key in re.split(r"[,\s]+", text) if key)
    if not keys or min(map(len, keys)) < _MIN_KEY_BYTES:
        raise ValueError(
            f"keys of at least {_MIN_KEY_BYTES} characters, separated by commas or white space "
            "(`openssl rand -hex 32` makes one)"
        )
    return keys


def _key_file(text: str) -> tuple[bytes, ...]:
    """Read the keys in a file. Refuse what a shell or an editor would have taken off, since it makes another key."""
    longest = 1 << 16
    try:
        with open(_path(text), encoding="utf-8") as file:
            content = file.read(longest + 1)
    except OSError as error:
        raise ValueError(f"a file that can be read ({error.strerror})") from None
    except UnicodeError:
        raise ValueError("a text file in UTF-8, and this one is not; save it again as UTF-8") from None
    if len(content) > longest:
        raise ValueError(f"a file of at most {longest:,} characters")
    quotes = "\"'`\u2018\u2019\u201c\u201d"
    words: list[str] = []
    for number, line in enumerate(content.splitlines(), 1):
        line = line.replace("\ufeff", " ")  # files from Windows that were joined have a byte order mark each
        line = re.split(r"(?:^|\s)#", line)[0]
        for word in re.findall(r"[^,\s]+", line):
            if re.match(r"MAGICACHE_|[A-Za-z_][\w.-]*(=+[^=]|:$)", word):  # base64 has `=` only at its end
                raise ValueError(f"keys alone, and line {number} has a name before its key; remove the name")
            if word != word.strip(quotes):
                raise ValueError(f"keys alone, and line {number} has quotes around its key; remove them")
            if not word.isprintable():
                raise ValueError(f"keys alone, and line {number} has an invisible character; save it again as UTF-8")
            words.append(word)
    return _keys(" ".join(words))


def _remote(text: str) -> str:
    from urllib.parse import quote, urlsplit

    if text.startswith(("/", "~", "$")):
        return "file://" + quote(_path(text))
    scheme, _, rest = text.partition("://")
    scheme = {"valkey": "redis", "valkeys": "rediss", "gcs": "gs"}.get(scheme.lower(), scheme.lower())
    if scheme not in _REMOTES or not rest:
        raise ValueError("a URL that starts with " + ", ".join(f"{known}://" for known in _REMOTES))
    if scheme == "file":
        if not rest.startswith(("/", "~")):
            raise ValueError("an absolute path after file://, such as file:///mnt/cache")
        return "file://" + _path(rest)
    try:
        url = urlsplit(f"{scheme}://{rest}")
        valid = bool(url.hostname) and url.port != 0 and "@" not in url.path + url.query + url.fragment
    except ValueError:  # its message may quote the password
        valid = False
    if not valid:
        raise ValueError("a URL with a host or bucket, a numeric port if any, and a percent-encoded password if any")
    if scheme.startswith("redis") and not re.fullmatch(r"/?\d*", url.path):
        raise ValueError("a database number after the host, such as redis://host:6379/0")
    return f"{scheme}://{rest}"


# variable -> (field of Settings, parser)
_SETTINGS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "MAGI_COMPILE_AOT": ("aot", _flag),
    "MAGICACHE_DIR": ("dir", _folder),
    "MAGICACHE_MODE": (
        "mode",
        _one_of("readwrite", "readonly", "refresh", "off", "eager", "audit", rw="readwrite", ro="readonly"),
    ),
    "MAGICACHE_ON_MISS": ("on_miss", _one_of("compile", "error", "strict", "eager", "background")),
    "MAGICACHE_CPU": ("cpu", _cpu),
    "MAGICACHE_DIRECT_LOAD": ("direct_load", _flag),
    "MAGICACHE_SPLIT_BLOCKS": ("split_blocks", _flag),
    "MAGICACHE_RECORD_CALLS": ("record_calls", _flag),
    "MAGICACHE_MAX_SIZE": ("max_size", parse_size),
    "MAGICACHE_BACKGROUND_TIMEOUT": ("background_timeout", parse_duration),
    "MAGICACHE_LOCK_TIMEOUT": ("lock_timeout", parse_duration),
    "MAGICACHE_LOG": ("log", _level),
    "MAGICACHE_TRUST": ("trust", _flag),
    "MAGICACHE_SIGNING_KEY": ("signing_keys", _keys),
    "MAGICACHE_SIGNING_KEY_FILE": ("signing_keys", _key_file),
    "MAGICACHE_REMOTE": ("remote", _remote),
    "MAGICACHE_REMOTE_MODE": ("remote_mode", _one_of("readwrite", "readonly", rw="readwrite", ro="readonly")),
    "MAGICACHE_REMOTE_TIMEOUT": ("remote_timeout", parse_duration),
    "MAGICACHE_LEASE_TIME": ("lease_time", parse_duration),
    "MAGICACHE_INSTANCE_CREDENTIALS": ("instance_credentials", _flag),
}
